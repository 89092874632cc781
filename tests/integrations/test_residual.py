"""A residual patch changes no output, learns at once, and is stored with its sharing."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import census, zoo
from support.zoo import as_if_trained, build, logits, patched
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.testing import assert_close

import fourier_act as fa

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
KINDS = {"shared": {}, "per block": {"share": False}, "per channel": {"fourier_per_channel": True}}


def series_of(model):
    named = model.named_parameters()
    return [each for name, each in named if name.endswith("coefficients") and each.requires_grad]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_outputs_stay_and_every_series_learns(name, kind):
    model, x = build(name)
    if name == "resnet":  # Each block's last norm starts at zero, and lets no gradient through.
        for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
            nn.init.ones_(norm.weight)
    for mixture in model.modules():  # In transformers 4, each expert is a place and needs a token.
        if isinstance(getattr(mixture, "experts", None), nn.ModuleList):
            mixture.top_k = len(mixture.experts)
    expected = logits(model, x)
    places = len(fa.patch(model, "fourier", residual=True, **KINDS[kind]).replaced)
    found = logits(model, x)
    assert_close(found, expected, rtol=0, atol=1e-5 * expected.abs().max().item())
    assert len(series := fa.activation_parameters(model)) == (1 if kind == "shared" else places)
    assert all(each.dim() == 1 + (kind == "per channel") for each in series)
    assert all(each.any() for each in torch.autograd.grad(found.sin().sum(), series))


class Bases(nn.Sequential):
    def __init__(self):
        activations = nn.ReLU(), nn.ReLU(), nn.SiLU(), nn.PReLU(), nn.Softshrink()
        pairs = ((nn.Linear(4, 4), activation) for activation in activations)
        super().__init__(*(layer for pair in pairs for layer in pair), nn.Linear(4, 4))


def test_one_series_sits_on_each_places_own_base():
    original = Bases()
    model = copy.deepcopy(original)
    slope = model[7].weight
    report = fa.patch(model, "fourier", residual=True)
    assert "base=fa.SiLU()), shared" in report.replaced[2].outcome
    assert model[1] is model[3] is not model[5]
    assert model[7].base.weight is slope
    (coefficients,) = series_of(model)
    nn.init.normal_(coefficients)
    expected = X
    for layer in original:
        is_linear = isinstance(layer, nn.Linear)
        series = 0 if is_linear else fa.functional.fourier(expected, coefficients, model[1].omega)
        expected = layer(expected) + series
    assert_close(model(X), expected)


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"residual": True}, 1),
        ({"fourier_harmonics": 9}, 1),
        ({"fourier_trainable": False}, 0),
        ({"share": False}, 5),
        ({"fourier_per_channel": True}, 5),
        ({"fourier_learn_omega": True}, 1),
    ],
    ids=str,
)
def test_patching_again_keeps_the_bases_and_what_was_learned(keys, count):
    fa.patch(model := Bases(), "fourier", residual=True)
    expected = as_if_trained(model)(X)
    report = fa.patch(model, "fourier", **keys)
    assert bool(report.replaced) == ("residual" not in keys)
    assert_close(model(X), expected)
    assert len(series_of(model)) == count
    assert not fa.patch(model, "fourier", **keys).replaced


def test_a_learned_activation_can_be_the_base_and_a_key_can_name_one():
    fa.patch(model := Bases(), "fourier")
    expected = as_if_trained(model)(X)
    fa.patch(model, "fourier", share=False, residual=True)
    assert_close(model(X), expected)
    fa.patch(model := Bases(), "fourier", fourier_base="mish")
    assert_close(model[9](X), F.mish(X))


@pytest.mark.parametrize("activation", [None, "raf", fa.FourierActivation()])
def test_only_a_fourier_series_is_residual(activation):
    with pytest.raises(ValueError, match='needs the activation "fourier"'):
        fa.patch(Bases(), activation, residual=True)


@pytest.mark.parametrize(("share", "count"), [(True, 1), (False, 5)])
def test_a_learned_series_goes_on_another_models_own_bases(share, count):
    curve = as_if_trained(fa.FourierActivation(omega=0.7, base="gelu"))
    model = copy.deepcopy(original := Bases())
    fa.patch(model, curve, share, residual=True)
    expected = X
    for layer in original:
        series = fa.functional.fourier(expected, curve.coefficients, 0.7)
        expected = layer(expected) + (0 if isinstance(layer, nn.Linear) else series)
    assert_close(model(X), expected)
    assert len(series_of(model)) == count
    assert (series_of(model)[0] is curve.coefficients) == share
    expected = as_if_trained(model)(X)
    assert not fa.patch(model, curve, share, residual=True).replaced
    assert_close(model(X), expected)


def test_a_given_series_must_have_the_places_channels():
    with pytest.raises(ValueError, match="the curve has 3 channels, and 1 has 4"):
        fa.patch(Bases(), fa.FourierActivation(channels=3, base="relu"), residual=True)


def on_two_bases(**options):
    model, x = build("llama")
    model.model.layers[1].mlp.act_fn = nn.ReLU()
    fa.patch(model, "fourier", residual=True, **options)
    return as_if_trained(model), x


def on_its_own_base(**options):
    """Apertus's activation has parameters and buffers."""
    model = census.build("transformers", "apertus")[0].float()
    fa.patch(model, "fourier", residual=True, **options)
    return as_if_trained(model), census.TOKENS


def on_bloom(**options):
    return patched("bloom", residual=True, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [on_two_bases, on_its_own_base, on_bloom])
def test_a_folder_brings_back_the_bases_the_series_and_their_sharing(tmp_path, make, kind):
    model, x = make(**KINDS[kind])
    model.save_pretrained(tmp_path)
    loaded = fa.from_pretrained(type(model), tmp_path)
    assert_close(logits(loaded, x), logits(model, x))
    assert_close(series_of(loaded), series_of(model), rtol=0, atol=0)
    assert len(series_of(loaded)) == (1 if kind == "shared" else 2)


@pytest.mark.parametrize("order", ["patched first", "patched after", "frozen"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_brings_them_back_too(tmp_path, kind, order):
    def base():
        model, _ = build("llama")
        model.model.layers[1].mlp.act_fn = transformers.activations.ACT2FN["laplace"]
        return model

    model, x, lora = base(), zoo.TOKENS, peft.LoraConfig(init_lora_weights=False)
    if order == "patched after":
        model = peft.get_peft_model(model, lora)
    fa.patch(model, "fourier", residual=True, **KINDS[kind])
    for each in fa.activation_parameters(model) if order == "frozen" else ():
        each.requires_grad_(False)
    if order != "patched after":
        model = peft.get_peft_model(model, lora)
    as_if_trained(model).save_pretrained(tmp_path)
    count = 0 if order == "frozen" else 1 if kind == "shared" else 2
    loaded = fa.load_adapter(base(), tmp_path, is_trainable=True)
    assert len(series_of(loaded)) == len(series_of(model)) == count
    assert_close(logits(loaded, x), logits(model, x))
    merged = loaded.merge_and_unload()
    assert len(fa.activation_parameters(merged)) == (1 if kind == "shared" else 2)
    assert_close(logits(merged, x), logits(model, x), rtol=1e-4, atol=1e-4)


def test_a_place_that_is_patched_later_starts_at_zero():
    fa.patch(model := Bases(), "fourier", residual=True, targets=["1", "3"])
    expected = as_if_trained(model)(X)
    fa.patch(model, "fourier", residual=True)
    assert_close(model(X), expected)
    assert len(series_of(model)) == 2


def test_a_base_that_the_model_shares_stays_shared():
    model = Bases()
    model[9] = model[7]
    fa.patch(model, "fourier", share=False, residual=True)
    assert model[7].base is model[9].base
    assert len(series_of(model)) == 5


@pytest.mark.parametrize("residual", [False, True])
def test_targets_leave_the_curve_that_they_shared_with_others(residual):
    fa.patch(model := Bases(), "fourier", residual=residual)
    fa.patch(model, "fourier", share=False, residual=residual, targets=["3", "5"])
    assert len(series_of(model)) == 3


@pytest.mark.parametrize("wrapped", [1, 2])
def test_a_folder_of_layers_in_checkpoint_wrappers(tmp_path, wrapped):
    model, x = on_two_bases()
    layers = list(model.model.layers)[:wrapped]
    apply_activation_checkpointing(model, check_fn=lambda layer: layer in layers)
    model.save_pretrained(tmp_path)
    assert_close(logits(fa.from_pretrained(type(model), tmp_path), x), logits(model, x))


def test_a_base_with_float32_parameters_takes_16_bit_input():
    curve = fa.FourierActivation(base=nn.PReLU())  # as under FSDP's mixed precision
    assert_close(curve(X.bfloat16()), F.leaky_relu(X.bfloat16(), 0.25))
