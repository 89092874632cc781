"""Four models from the Hugging Face hub. Run with `pytest -m download`."""

import copy
import sys

import pytest
import torch
from support import zoo
from support.blocks import kept_tensors
from support.paths import ROOT

import fourier_act as fa

sys.path.append(str(ROOT))  # bench is not installed

from bench import models, pretrained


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


def test_the_benchmarks_forms_share_weights_and_results_and_the_patched_one_keeps_less():
    task = pretrained.Task(zoo.build("llama")[0]).eval()
    forms = [models.in_form(form, task) for form in (models.UNPATCHED, models.PATCHED)]
    logits = [each.logits(zoo.TOKENS) for each in forms]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(each.sin().mean(), [*task.parameters()]) for each in logits]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    kept = [sum(t.nbytes for t in kept_tensors(each.logits, zoo.TOKENS)) for each in forms]
    assert kept[0] - kept[1] == 2 * 2 * zoo.TOKENS.numel() * zoo.WIDE * 4
