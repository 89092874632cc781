"""The study's model is timm's, around any activation."""

import sys

import pytest
import torch
from support.paths import ROOT
from timm.models.vision_transformer import VisionTransformer

import fourier_act as fa
from fourier_act.curves.curve import Curve
from fourier_act.study.model import vision_transformer
from fourier_act.study.recipes import PRESETS
from fourier_act.study.settings import ActivationChoice

sys.path.append(str(ROOT))  # bench is not installed

from bench import checks
from bench.suites import study

SMALL = PRESETS["vit-100k"]


def build(name, recipe=SMALL, classes=10, frozen=False, seed=0):
    start = Curve.of(fa.FourierActivation().coefficients, 1.0) if name == "fourier" else None
    choice = ActivationChoice(name=name, start=start, frozen=frozen)
    return vision_transformer(recipe, classes, choice, seed)


@pytest.mark.parametrize(
    ("preset", "classes", "heads", "count"),
    [
        ("vit-100k", 10, 4, 105_098),
        ("vit-3m", 1000, 6, 3_048_232),
        ("vit-22m", 1000, 6, 22_050_664),
        ("vit-304m", 1000, 16, 304_326_632),
    ],
)
def test_the_published_parameter_counts(preset, classes, heads, count, monkeypatch):
    gelu, start = ActivationChoice(name="gelu"), Curve.of(fa.FourierActivation().coefficients, 1.0)
    learnable = ActivationChoice(name="fourier", start=start)
    frozen = ActivationChoice(name="fourier", start=start, frozen=True)
    monkeypatch.setattr(torch.nn.init, "trunc_normal_", lambda *_, **__: None)  # slow on meta
    for choice, extra in ((gelu, 0), (learnable, 5), (frozen, 0)):
        with torch.device("meta"):
            model = vision_transformer(PRESETS[preset], classes, choice)
        assert sum(parameter.numel() for parameter in model.parameters()) == count + extra
        assert model.blocks[0].attn.num_heads == heads


def test_the_logits_and_gradients_are_those_of_timms_model():
    ours = build("gelu").double().eval()
    for parameter in ours.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    stock = VisionTransformer(28, 4, 1, 10, embed_dim=64, depth=2, num_heads=4).double()
    stock.load_state_dict(ours.state_dict())
    images, found = torch.randn(3, 1, 28, 28, dtype=torch.float64), []
    for model in (ours, stock):
        logits = model(images)
        logits.sin().sum().backward()
        found.append({"logits": logits} | {name: p.grad for name, p in model.named_parameters()})
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-10)


def test_dropout_is_in_the_recipes_three_places():
    model = build("fourier")
    rates = {name: m.p for name, m in model.named_modules() if isinstance(m, torch.nn.Dropout)}
    places = [f"blocks.{i}.{place}" for i in (0, 1) for place in ("attn.proj_drop", "mlp.drop")]
    assert {name: p for name, p in rates.items() if p} == dict.fromkeys(["pos_drop", *places], 0.1)
    dropped = model.pos_drop(torch.ones(100_000))
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.005)
    assert dropped.max() == pytest.approx(1 / 0.9, rel=1e-4)
    assert model.eval().pos_drop(torch.ones(100)).all()


def test_a_seed_gives_every_activation_the_same_starting_weights():
    start = build("gelu", seed=3).state_dict()
    for name, tensor in start.items():
        if "norm" not in name:
            expected = 0 if name.endswith("bias") else 0.02
            assert tensor.square().mean().sqrt() == pytest.approx(expected, rel=0.2), name
    for other in ("fourier", "maxout", "swiglu"):
        state = build(other, seed=3).state_dict()
        same = [name for name in start if other != "swiglu" or "mlp" not in name]
        assert all(torch.equal(start[name], state[name]) for name in same)
    assert not torch.equal(start["head.weight"], build("gelu", seed=4).head.weight)


@pytest.mark.parametrize("name", fa.ALL_ACTIVATIONS)
def test_every_activation_trains(name):
    model = build(name, PRESETS["digits"])
    model(torch.randn(2, 1, 8, 8)).square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
    if name in fa.GLU_VARIANTS:
        assert sum(p.numel() for p in model.parameters()) == pytest.approx(102_218, rel=0.01)
    else:
        assert (model.blocks[0].mlp.act is model.blocks[1].mlp.act) == (name == "fourier")


@pytest.mark.parametrize("name", ["fourier", "prelu", "raf", "maxout"])
def test_a_frozen_activation_has_nothing_to_train(name):
    assert fa.activation_parameters(build(name))
    assert not any(p.requires_grad for p in fa.activation_parameters(build(name, frozen=True)))


def test_the_benchmark_compares_like_with_like():
    checks.check(study.build(dropout=0.0, batch=2))
    waiting, whole = (each.samples["both"] for each in study.epochs(steps=2, batch=2))
    assert all(0 < part < total for part, total in zip(waiting, whole, strict=True))
