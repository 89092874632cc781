"""Four models from the Hugging Face hub. Run with `pytest -m download`."""

import copy
import sys

import pytest
import torch
from support import zoo
from support.paths import ROOT

import fourier_act as fa

sys.path.append(str(ROOT))  # bench is not installed

from bench import checks, finetune, memory, pretrained
from bench.suites import patched


@pytest.fixture(scope="module", params=pretrained.SOURCES)
def real(request):
    source = pretrained.SOURCES[request.param]
    task = pretrained.load(source)
    return source, task, pretrained.examples(source, task, 1, 16)


@pytest.mark.download
def test_a_plain_patch_keeps_the_logits(real):
    source, task, (x, _) = real
    twin = copy.deepcopy(task)
    report = fa.patch(twin.model)
    blocks = twin.model.get_submodule(source.blocks) if source.blocks else []
    assert len(report.replaced) == len(blocks)
    with torch.no_grad():
        found, expected = twin.logits(x), task.logits(x)
    assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.download
@pytest.mark.parametrize("activation", ["raf", "fourier"])
def test_a_step_on_the_new_curve_lowers_the_loss(real, activation):
    source, task, batch = real
    twin, fall = copy.deepcopy(task).requires_grad_(False), 1e-3
    if source.blocks is None:
        # Batch norms use the batch's statistics, as in fine-tuning. The loss is then so rough in a
        # periodic curve that its slope holds only for a step which float32 cannot take.
        twin, batch, fall = twin.double().train(), (batch[0].double(), batch[1]), 1e-8
    fa.patch(twin.model, activation)
    curve = fa.activation_parameters(twin)
    loss = twin(*batch)
    loss.backward()
    assert all(each.grad.isfinite().all() and each.grad.all() for each in curve)
    slope = torch.nn.utils.get_total_norm([each.grad for each in curve])
    torch.optim.SGD(curve, fall * loss.item() / slope.item() ** 2).step()
    with torch.no_grad():
        assert twin(*batch) < loss


def test_the_benchmarks_contenders_share_weights_and_the_patched_one_keeps_less():
    task = pretrained.Task(zoo.build("llama")[0]).eval()
    case = patched.build(task, "model.layers", (zoo.TOKENS, zoo.TOKENS))
    before, _, after, _ = case.contenders
    case.contenders = [before, after]
    checks.check(case)
    assert list(map(id, before.parameters)) == list(map(id, after.parameters))
    kept = [memory.kept_for_backward(case, each)[0] for each in (before, after)]
    assert kept[0] - kept[1] == 2 * 2 * zoo.TOKENS.numel() * zoo.WIDE * 4


def test_fine_tuning_reports_the_held_out_loss():
    task = pretrained.Task(zoo.patched("llama", "raf")[0])
    words = zoo.TOKENS.repeat(finetune.HELD_OUT, 1)
    expected = task(words[: finetune.HELD_OUT], words[: finetune.HELD_OUT]).item()
    start, end = finetune.fine_tune(task, words, words, steps=2, rate=1e-3)
    assert start == pytest.approx(expected)
    assert end < start
