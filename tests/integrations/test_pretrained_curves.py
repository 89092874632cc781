"""Residual curves in four models from the Hugging Face hub. Run with `pytest -m download`."""

import copy
import sys

import pytest
from support.paths import ROOT

import fourier_act as fa

sys.path.append(str(ROOT))  # bench is not installed

from bench import pretrained

KINDS = {"shared": {}, "per block": {"share": False}, "per channel": {"fourier_per_channel": True}}


@pytest.mark.download
@pytest.mark.parametrize("name", pretrained.SOURCES)
def test_a_residual_patch_keeps_the_logits(name):
    source = pretrained.SOURCES[name]
    task = pretrained.load(source).requires_grad_(False)
    x, _ = pretrained.examples(source, task, 1, 32)
    expected = task.logits(x)
    for kind, options in KINDS.items():
        twin = copy.deepcopy(task)
        report = fa.patch(twin.model, "fourier", residual=True, **options)
        places = len(twin.model.get_submodule(source.blocks)) if source.blocks else 17
        assert len(report.replaced) == places
        assert len(fa.activation_parameters(twin)) == (1 if kind == "shared" else places)
        found = twin.logits(x)
        assert found.requires_grad
        change = (found.detach() - expected).abs().max() / expected.abs().max()
        print(f"{name}, {kind}: {change:.1e} of the largest logit")
        assert change <= 1e-5
