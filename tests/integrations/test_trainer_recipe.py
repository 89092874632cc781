"""The example that trains LoRA and a residual curve under transformers' Trainer."""

import copy
import runpy

import pytest
import torch
from support import zoo
from support.paths import ROOT
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fourier_act as fa


def test_the_curve_has_its_own_rate_and_does_not_clip_the_adapters(tmp_path):
    fine_tune = runpy.run_path(str(ROOT / "examples/lora_with_curve.py"))["fine_tune"]
    base, raw, steps = zoo.build("llama")[0], {}, []

    def note(optimizer, *_):
        """Beside each group's rate, its gradients as backward gave them and as they are now."""
        steps.append(
            [
                (
                    group["lr"],
                    *(torch.cat([of(p).flatten() for p in group["params"]]) for of in views),
                )
                for group in optimizer.param_groups
            ]
        )

    def watch(module, *_):
        for each in module.parameters():
            if each.requires_grad and each not in raw:
                raw[each] = None
                each.register_hook(lambda grad, each=each: raw.update({each: grad.clone()}))

    views = raw.get, lambda parameter: parameter.grad
    base.lm_head.weight.data *= 10  # for gradients that need clipping
    model = copy.deepcopy(base)
    model.model.embed_tokens.register_forward_pre_hook(lambda *_: watch(model))
    rows = [{"input_ids": row, "labels": row} for row in zoo.TOKENS]
    options = {"max_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    with register_optimizer_step_pre_hook(note):
        tuned = fine_tune(model, rows, output_dir=str(tmp_path), **options)

    assert [rate for rate, *_ in steps[0]] == pytest.approx([3e-4, 1e-3])
    for _, before, after in steps[0] + steps[1]:
        torch.testing.assert_close(after, before / before.norm().clamp(min=1))
    assert steps[0][1][1].norm() > 1  # So clipping them together would have shown.
    loaded = fa.load_adapter(base, tmp_path)
    (curve,) = fa.activation_parameters(loaded)
    assert curve.all()
    torch.testing.assert_close(loaded.eval()(zoo.TOKENS).logits, tuned.eval()(zoo.TOKENS).logits)
