"""A block runs the products of PEFT's LoRA itself, and calls any variant that it does not know."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.tuners import lora
from support.blocks import (
    BLOCKS,
    HIDDEN,
    WIDE,
    Frozen,
    Packed,
    assert_follows_layers,
    kept_tensors,
    layer_by_layer,
    make,
    projection_names,
    results,
    tokens,
    with_lora,
)
from torch import nn
from torch.testing import assert_close

import fourier_act as fa

each_block = pytest.mark.parametrize("kind", [*BLOCKS, Packed])


def calls_of_peft(block, x):
    """How many LoRA layers run their own forward, which starts with this check."""
    with mock.patch.object(lora.Linear, "_check_forward_args") as check:
        block(x)
    return check.call_count


def assert_owned(block, x):
    assert calls_of_peft(block, x) == 0
    assert_follows_layers(block, x)


def layers_of(block):
    return [each for each in block.modules() if isinstance(each, lora.LoraLayer)]


@each_block
def test_on_each_backend(backend, kind):
    block = with_lora(make(kind, "fourier", backend.device, dropout=0.25))
    assert_owned(block, tokens(backend.device))


@settings(max_examples=60)
@given(st.data(), st.sampled_from([*BLOCKS, Packed]), st.booleans(), st.booleans())
def test_any_adapters_on_any_layers(data, kind, bias, recompute):
    block, x = make(kind, "prelu", bias=bias, recompute=recompute), tokens()
    names = projection_names(block)
    for adapter in "abc":
        targets = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
        ranks = {name: data.draw(st.integers(1, 4)) for name in targets}
        options = {"rank_pattern": ranks, "use_rslora": data.draw(st.booleans())}
        with_lora(block, adapter, target_modules=targets, **options)
    active = data.draw(st.lists(st.sampled_from("abc"), unique=True))
    for layer in layers_of(block):
        layer.set_adapter(active)
    for name, parameter in block.named_parameters():
        if parameter.requires_grad or "lora" not in name:
            parameter.requires_grad_(data.draw(st.booleans()))
    assert_owned(block, x)


CHANGES = {
    "disabled": lambda layer: layer.enable_adapters(False),
    "merged": lambda layer: layer.merge(),
    "scaled": lambda layer: layer.scale_layer(0.5),
    "deleted": lambda layer: layer.delete_adapter("default"),
    "new weight": lambda layer: setattr(
        layer.lora_A.default, "weight", nn.Parameter(-layer.lora_A.default.weight)
    ),
}


@each_block
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_takes_effect(kind, change):
    block, x = make(kind), tokens()
    block(x)
    assert_owned(with_lora(block), x)
    for layer in layers_of(block):
        change(layer)
        if layer.merged:
            layer.requires_grad_(False)
    assert_owned(block, x)


def test_disabling_a_merged_adapter_unmerges_it():
    block, x = make(fa.GatedFFN), tokens()
    expected = block(x)
    for layer in layers_of(with_lora(block)):
        layer.merge()
        layer.enable_adapters(False)
    assert_close(block(x), expected)


@each_block
@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_a_variant_is_called(kind, options):
    block, x = with_lora(make(kind), **options), tokens()
    assert calls_of_peft(block, x) == len(projection_names(block))
    assert_follows_layers(block, x)


@each_block
@pytest.mark.parametrize(
    "part", ["", "base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"]
)
def test_a_hook_on_any_part_runs(kind, part):
    block, x = with_lora(make(kind)), tokens()
    before = block(x)
    for layer in layers_of(block):
        layer.get_submodule(part).register_forward_hook(lambda *call: 2 * call[2])
    assert_follows_layers(block, x)
    assert not torch.allclose(block(x), before)


def test_a_forward_replaced_on_pefts_class_is_called(monkeypatch):
    forward = lora.Linear.forward
    monkeypatch.setattr(lora.Linear, "forward", lambda self, x: 2 * forward(self, x))
    assert_follows_layers(with_lora(make(fa.GatedFFN)), tokens())


@each_block
def test_over_a_base_that_has_to_be_called(kind):
    assert_owned(with_lora(make(kind, proj_factory=Frozen)), tokens())


def test_over_conv1d():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    block = make(fa.FeedForward, proj_factory=lambda inputs, outputs, bias: conv1d(outputs, inputs))
    assert_owned(with_lora(block), tokens())


@pytest.mark.parametrize("factory", [None, Frozen])
def test_each_term_drops_its_own_share_of_the_input(backend, factory):
    block = make(fa.FeedForward, "identity", backend.device, bias=False, proj_factory=factory)
    for adapter in "ab":
        with_lora(
            block, adapter, target_modules=["fc1"], r=HIDDEN, lora_alpha=HIDDEN, lora_dropout=0.25
        )
    first = block.fc1
    first.set_adapter(["a", "b"])
    nn.init.zeros_(first.base_layer.weight)
    block.fc2 = nn.Identity()
    for adapter, size in (("a", 1), ("b", 2)):
        nn.init.eye_(first.lora_A[adapter].weight)
        nn.init.eye_(first.lora_B[adapter].weight).data.mul_(size)
    x = torch.full((500, HIDDEN), 0.75, dtype=torch.float64, device=backend.device)
    kept = block(x)[:, :HIDDEN].round().long().flatten()  # a bit for each term
    shares = kept.bincount().cpu() / len(kept)
    assert_close(shares, torch.tensor([1, 3, 3, 9]) / 16, rtol=0, atol=0.03)
    assert_owned(block.eval(), x)


@each_block
@pytest.mark.parametrize("recompute", [False, True])
def test_gradcheck_and_gradgradcheck_with_dropout(kind, recompute):
    block = make(kind, "fourier", dropout=0.25, recompute=recompute)
    named = with_lora(block, lora_dropout=0.25).named_parameters()
    trained = {name: parameter for name, parameter in named if parameter.requires_grad}

    def function(x, *parameters):
        torch.manual_seed(3)
        return torch.func.functional_call(block, dict(zip(trained, parameters, strict=True)), x)

    inputs = [tokens(shape=(3,)), *trained.values()]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@each_block
def test_it_keeps_no_more_than_a_block_without_adapters(kind):
    block, x = with_lora(make(kind), lora_dropout=0.1), tokens(shape=(7,))
    kept = sum(each.numel() for each in kept_tensors(block, x) if each.shape[:1] == (7,))
    assert kept == 7 * (HIDDEN + WIDE * (1 if kind is fa.FeedForward else 2))


def with_float32_adapters(kind, activation, dtype, targets=slice(None)):
    block = kind(32, 96, activation, bias=False)
    with_lora(block, r=8, lora_alpha=12, target_modules=projection_names(block)[targets])
    block.to(dtype)
    for layer in layers_of(block):
        for matrix in (layer.lora_A.default, layer.lora_B.default):
            matrix.float().reset_parameters()
    return block, torch.randn(64, 32).to(dtype).requires_grad_()


@each_block
@pytest.mark.parametrize(
    ("activation", "autocast"),
    [("silu", False), ("gelu", False), ("fourier", False), ("silu", True), ("relu", True)],
)
@pytest.mark.parametrize("targets", [slice(None), slice(1), slice(-1, None)], ids=str)
def test_over_bfloat16_the_error_is_at_most_twice_pefts(kind, activation, targets, autocast):
    def run(block, function, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = function(x)
        trained = [each for each in (x, *block.parameters()) if each.requires_grad]
        return [output, *torch.autograd.grad(output, trained, upstream.to(output.dtype))]

    errors = []
    for _ in range(12):  # The error of a curve's five gradients varies much from draw to draw.
        block, x = with_float32_adapters(kind, activation, torch.bfloat16, targets)
        exact, upstream = copy.deepcopy(block).double(), torch.randn_like(x)
        assert calls_of_peft(block, x) == 0
        found, theirs = run(block, block, x), run(block, partial(layer_by_layer, block), x)
        assert [each.dtype for each in found] == [each.dtype for each in theirs]
        assert torch.float32 in [each.dtype for each in found]
        triples = zip(found, theirs, run(exact, exact, x.double()), strict=True)
        errors.append([[(a - truth).norm(), (b - truth).norm()] for a, b, truth in triples])
    ours, pefts = torch.tensor(errors).norm(dim=0).unbind(-1)
    assert (ours <= 2 * pefts).all()


def test_over_float16_with_no_autocast_the_terms_stay_in_float32():
    block, x = with_float32_adapters(fa.GatedFFN, "silu", torch.float16)
    for layer in layers_of(block):  # as early in training
        layer.lora_B.default.weight.data.mul_(1e-7)
    assert all(each.count_nonzero() == each.numel() for each in results(block, x, block)[2:])
    with torch.autocast("cpu", torch.float16):
        assert calls_of_peft(block, x) == 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled(backend, compiler):
    torch.compiler.reset()
    block, x = with_lora(make(fa.GatedFFN)), tokens()
    compiled = torch.compile(block, fullgraph=True, backend=compiler)
    assert_follows_layers(block, x, compiled)
    block.up_proj.scale_layer(0.5)
    assert_follows_layers(block, x, compiled)
