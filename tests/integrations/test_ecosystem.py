"""The modules inside other libraries' constructors, averages and mixed precision."""

import copy
import pickle

import pytest
import timm
import torch
from support import zoo
from support.zoo import activations, as_if_trained, logits, patched
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import fourier_act as fa

NAMES = [name for name in fa.ELEMENTWISE_ACTIVATIONS if name != "maxout"]


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_efficientnet", "test_convnext"])
@pytest.mark.parametrize("as_in_the_manual", [True, False])
def test_an_instance_is_timms_act_layer_and_its_initialisation_spares_it(name, as_in_the_manual):
    curve = as_if_trained(fa.FourierActivation())
    learned = curve.coefficients.detach().clone()
    size = {"img_size": 32} if name == "test_vit" else {}
    # Where the activation is part of a norm layer, timm insists on a class or a function.
    act_layer = (lambda **_: curve) if as_in_the_manual or name == "test_efficientnet" else curve
    model = timm.create_model(name, act_layer=act_layer, **size)
    assert len(activations(model)) > 5
    assert set(activations(model).values()) == {curve}
    assert torch.equal(curve.coefficients, learned)
    model(zoo.IMAGES).square().sum().backward()
    assert curve.coefficients.grad.isfinite().all()


@pytest.mark.parametrize("name", NAMES)
def test_each_instance_and_class_serves_as_act_layer(name):
    act = fa.get_activation(name)
    assert act() is act(inplace=True) is act
    made = type(act)(inplace=True, device="meta", dtype=torch.float64)
    assert repr(made) == repr(act)
    assert all(each.is_meta and each.dtype == torch.float64 for each in made.parameters())


@pytest.mark.parametrize("activation", ["fourier", "raf", "prelu"])
def test_transformers_initialisation_spares_the_curve(activation):
    model, _ = patched("gpt2", activation)
    learned = copy.deepcopy(fa.activation_parameters(model))
    model.init_weights()
    model.apply(model._init_weights)
    assert_close(fa.activation_parameters(model), learned, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [fa.FourierActivation, fa.RationalActivation, fa.PReLU])
def test_sharing_survives_copies_and_the_meta_device(kind):
    with torch.device("meta"):
        model = zoo.vit(act_layer=kind())
    model.to_empty(device="cpu")
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each.blocks[0].mlp.act is each.blocks[1].mlp.act
        assert_close(fa.activation_parameters(each), list(kind().parameters()), rtol=0, atol=0)


def torchs_average(model, **options):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), **options)
    average.update_parameters(model)  # The first call copies.
    average.update = average.update_parameters
    return average


AVERAGES = {
    "V3": lambda model: ModelEmaV3(model, 0.9),
    "V3, one by one": lambda model: ModelEmaV3(model, 0.9, foreach=False),
    "V3, no buffers": lambda model: ModelEmaV3(model, 0.9, exclude_buffers=True),
    "V2": lambda model: ModelEmaV2(model, 0.9),
    "torch": torchs_average,
    "torch, with buffers": lambda model: torchs_average(model, use_buffers=True),
}


@pytest.mark.parametrize("make", AVERAGES.values(), ids=AVERAGES)
@pytest.mark.parametrize("kind", [fa.FourierActivation, fa.RationalActivation])
def test_a_moving_average_updates_a_shared_curve_once(kind, make):
    model = zoo.vit(depth=12, act_layer=kind())
    average, start = make(model), nn.utils.parameters_to_vector(kind().parameters())
    with torch.no_grad():
        for parameter in fa.activation_parameters(model):
            parameter += 1
    for share in (0.1, 0.19):
        average.update(model)
        found = nn.utils.parameters_to_vector(fa.activation_parameters(average))
        assert_close(found, start + share)


def movement(model, x, autocast=None):
    """Of the coefficients, in steps that are far below their spacing in bfloat16."""
    coefficients = fa.activation_parameters(model)
    assert {each.dtype for each in coefficients} == {torch.float32}
    start = nn.utils.parameters_to_vector(coefficients).detach()
    optimizer = torch.optim.AdamW(coefficients, 1e-5)
    scaler = torch.amp.GradScaler("cpu", 256.0, enabled=autocast is torch.float16)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = model(x, labels=x).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return nn.utils.parameters_to_vector(coefficients).detach() - start


def reloaded(model, folder, dtype):
    model.save_pretrained(folder)
    return fa.from_pretrained(type(model), folder, dtype=dtype)


def patched_after_loading(model, folder, activation):
    zoo.build("gpt2")[0].save_pretrained(folder)
    loaded = type(model).from_pretrained(folder, dtype=torch.bfloat16)
    fa.patch(loaded, activation)
    loaded.transformer.h[0].mlp.act.load_state_dict(model.transformer.h[0].mlp.act.state_dict())
    return loaded


@pytest.mark.parametrize("activation", ["fourier", "raf"])
def test_every_coefficient_moves_as_in_float32(tmp_path, activation):
    model, x = patched("gpt2", activation)
    expected = movement(copy.deepcopy(model), x)
    assert (expected.abs() > 2e-5).all()
    narrow = [
        copy.deepcopy(model).to(torch.bfloat16),
        reloaded(model, tmp_path / "wide", torch.bfloat16),
        reloaded(copy.deepcopy(model).bfloat16(), tmp_path / "narrow", "auto"),
        patched_after_loading(model, tmp_path / "plain", activation),
    ]
    for each in narrow:
        assert logits(each, x).dtype == torch.bfloat16
        assert_close(
            fa.activation_parameters(each), fa.activation_parameters(model), rtol=0, atol=0
        )
        assert_close(movement(each, x), expected, rtol=0.05, atol=0)
    for dtype in (torch.bfloat16, torch.float16):
        assert_close(movement(copy.deepcopy(model), x, dtype), expected, rtol=0.05, atol=0)


def test_grad_scaler_sees_an_overflow_in_the_coefficients_and_skips_the_step():
    model, x = patched("llama")
    (coefficients,) = fa.activation_parameters(model)
    start, optimizer = coefficients.detach().clone(), torch.optim.SGD([coefficients], 0.1)
    scaler = torch.amp.GradScaler("cpu", 2.0**40)
    with torch.autocast("cpu", torch.float16):
        loss = model(x, labels=x).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    assert torch.equal(coefficients, start)
