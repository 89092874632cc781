"""Tiles of rows and `recompute`: the same results, from less memory."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.backends import forgetting_calls, kernel_calls
from support.blocks import (
    BLOCKS,
    HIDDEN,
    WIDE,
    Frozen,
    LoRA,
    Packed,
    assert_follows_layers,
    kept_tensors,
    make,
    projection_names,
    results,
    tokens,
    with_lora,
)
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fourier_act as fa
from fourier_act.ops.blocks import tiles

each_block = pytest.mark.parametrize("kind", [*BLOCKS, Packed])
each_layers = pytest.mark.parametrize("layers", ["plain", "lora", "frozen", "frozen lora"])
SHAPE = (3, 7)  # tiles of 8, 8 and 5 rows


@pytest.fixture
def small_tiles(monkeypatch):
    for name in ("FOR_SPEED", "FOR_MEMORY_ON_CPU", "FOR_MEMORY_ELSEWHERE"):
        monkeypatch.setattr(tiles, name, (1, 8))
    monkeypatch.setattr(tiles, "FEWEST_ROWS", 8)
    monkeypatch.setattr(tiles, "LARGEST_UNTILED", 0)
    with forgetting_calls():
        yield


def with_layers(layers, kind, *arguments, lora_dropout=0.0, **options):
    factory = Frozen if "frozen" in layers else None
    block = make(kind, *arguments, proj_factory=factory, recompute=True, **options)
    return with_lora(block, lora_dropout=lora_dropout) if "lora" in layers else block


def assert_same_as_keeping(block, x, function=None, **tolerances):
    keeping = copy.deepcopy(block)
    keeping.recompute = False
    found, expected = (
        results(block if function is None else function, x, block),
        results(keeping, x, keeping),
    )
    torch.testing.assert_close(found, expected, **tolerances)


class Largest(TorchDispatchMode):
    """The most elements that any operator's result has had."""

    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@each_block
@pytest.mark.parametrize("activation", ["fourier", "eelu", "abs_relu"])
@pytest.mark.parametrize("layers", ["plain", "lora", "frozen lora"])
def test_tiles_give_the_results_and_the_masks_of_the_whole(
    backend, small_tiles, kind, activation, layers
):
    block = with_layers(layers, kind, activation, backend.device, dropout=0.25)
    assert_same_as_keeping(block, tokens(backend.device, SHAPE))


@each_block
def test_tiles_give_the_masks_of_loras_dropout(backend, small_tiles, kind):
    block = with_layers("lora", kind, "silu", backend.device, lora_dropout=0.5)
    assert_same_as_keeping(block, tokens(backend.device, SHAPE))


@each_block
def test_float32_is_tiled_by_default_and_keeps_as_much(small_tiles, kind):
    block = make(kind, "mpelu", dropout=0.25, dtype=torch.float32)
    x = tokens(shape=SHAPE, dtype=torch.float32)
    assert_follows_layers(block, x)
    with kernel_calls() as calls, torch.no_grad():
        block(x)
    assert [len(call.x) for call in calls[:3]] == [8, 8, 5]
    kept = [each for each in kept_tensors(block, x) if each.shape[:-1] in ((8,), (5,))]
    assert sum(map(torch.numel, kept)) == 21 * WIDE * (1 if kind is fa.FeedForward else 2)


@each_block
@each_layers
@pytest.mark.parametrize("training", [False, True])
def test_it_keeps_only_its_input_and_holds_only_a_tile(small_tiles, kind, layers, training):
    block = with_layers(layers, kind, "fourier", dropout=0.25, lora_dropout=0.5)
    x = tokens(shape=(10, 8))
    parameters = {each.data_ptr() for each in block.parameters()}
    kept = {
        each.untyped_storage().data_ptr() for each in kept_tensors(block, x) if each.numel() > 1
    }
    assert kept - parameters == {x.data_ptr()}
    with Largest() as largest, torch.set_grad_enabled(training):
        output = block(x)
        if training:
            output.sum().backward()
    assert largest.elements == x.numel() < 80 * WIDE


@each_block
@pytest.mark.parametrize("layers", ["lora", "frozen lora"])
def test_loras_dropout_is_replayed(small_tiles, kind, layers):
    block = with_layers(layers, kind, "fourier", lora_dropout=0.5)
    x = tokens(shape=SHAPE)

    def reseeded(x):
        torch.manual_seed(3)
        return block(x)

    assert torch.autograd.gradcheck(reseeded, x, fast_mode=True)


@each_block
@pytest.mark.parametrize("recompute", [False, True])
def test_second_derivatives_through_tiles(small_tiles, kind, recompute):
    block = make(kind, "fourier", dropout=0.25, dtype=torch.float32, recompute=recompute)
    x = tokens(shape=SHAPE, dtype=torch.float32)

    def second(block, x):
        torch.manual_seed(1)
        inputs = [x, *block.parameters()]
        first = torch.autograd.grad(block(x).square().mean(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    whole = copy.deepcopy(block).double()
    whole.recompute = False
    expected = [each.float() for each in second(whole, x.double())]
    torch.testing.assert_close(list(second(block, x)), expected, rtol=1e-4, atol=1e-5)


@each_block
@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_each_gradient_comes_once_and_is_added_in_float32(small_tiles, kind, called, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    block = make(kind, nn.SiLU() if called else "silu", dtype=dtype, recompute=True)
    arrivals = []
    for parameter in block.parameters():
        parameter.register_hook(arrivals.append)
    # In bfloat16, a sum of 400 equal tiles would stop growing at about 256.
    tile = tokens(shape=(1, 8), dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        one, many = results(block, tile, block), block(tile.repeat(400, 1, 1))
    arrivals.clear()
    upstream = torch.linspace(-1, 2, tile.numel()).view(tile.shape).bfloat16()
    many.backward(upstream.expand_as(many))
    assert len(arrivals) == len(list(block.parameters()))
    for parameter, part in zip(block.parameters(), one[2:], strict=True):
        assert (parameter.grad / 400 - part).norm() < 0.01 * part.norm()


class TokenShift(nn.Linear):
    def forward(self, x):
        return super().forward(x + x.cumsum(-2))


class WholeTensorScale(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.abs().max())


@each_block
def test_layers_that_look_at_other_rows_are_not_tiled(small_tiles, kind):
    x = tokens(shape=SHAPE)
    for factory in (WholeTensorScale, TokenShift):
        assert_same_as_keeping(make(kind, proj_factory=factory, recompute=True), x)
    by_position = fa.MPELU(SHAPE[1], axis=1, dtype=torch.float64)
    nn.init.normal_(by_position.alpha)
    block = make(kind, by_position, recompute=True)
    assert_same_as_keeping(block, x)
    assert_same_as_keeping(with_lora(block), x)
    block, shapes = make(kind, recompute=True), set()
    last = getattr(block, projection_names(block)[-1])
    last.register_forward_pre_hook(lambda module, inputs: shapes.add(inputs[0].shape))
    assert_same_as_keeping(block, x)
    assert shapes == {(*SHAPE, WIDE)}


@each_block
@each_layers
def test_foreign_layers_frozen_input_and_changes_in_place(small_tiles, kind, layers):
    block = with_layers(layers, kind, nn.Sequential(nn.Softplus(), nn.Mish()))
    block.drop = nn.AlphaDropout(0.0)
    if layers == "frozen":
        getattr(block, projection_names(block)[-1]).bias.requires_grad_()
    assert_same_as_keeping(block, tokens(shape=SHAPE).detach(), lambda x: block(x).add_(0))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        *((kind, "plain") for kind in (*BLOCKS, Packed)),
        *((fa.GatedFFN, layers) for layers in ("lora", "frozen lora")),
    ],
)
def test_compiled_for_any_size(backend, small_tiles, kind, layers):
    torch.compiler.reset()
    block = with_layers(layers, kind, "mpelu", dropout=0.25)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_as_keeping(block, tokens(shape=SHAPE), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        x = tokens(shape=(5, 9))
        assert_same_as_keeping(block, x, compiled)
        assert max(map(torch.numel, kept_tensors(compiled, x))) == x.numel()
        with kernel_calls() as calls:
            results(compiled, x, block)
    rows = [len(call.x) for call in calls if call.op.functor == "mpelu"]
    assert "frozen" in layers or max(rows) == 8


@each_layers
@pytest.mark.parametrize("shape", [(2, 2), SHAPE])
def test_backward_has_the_parameters_that_forward_had(small_tiles, layers, shape):
    block, x = with_layers(layers, fa.GatedFFN), tokens(shape=shape)
    others = {
        name: torch.randn_like(parameter).requires_grad_(parameter.requires_grad)
        for name, parameter in block.named_parameters()
    }
    trained = [each for each in (x, *others.values()) if each.requires_grad]
    found = []
    for block.recompute in (True, False):
        total = torch.func.functional_call(block, others, x).square().sum()
        found.append(torch.autograd.grad(total, trained))
    torch.testing.assert_close(*found)


def switch_adapter(block):
    with_lora(block, "other")
    for name in projection_names(block):
        getattr(block, name).set_adapter("other")
    for name, parameter in block.named_parameters():
        parameter.requires_grad_("lora" in name)


LATER_CHANGES = {
    "mode": nn.Module.eval,
    "scale": lambda block: block.up_proj.scale_layer(0.5),  # as diffusers does around a forward
    "adapter": switch_adapter,
    "hook": lambda block: block.up_proj.base_layer.register_forward_hook(lambda *call: -call[2]),
    "weight": lambda block: setattr(
        block.up_proj.base_layer, "weight", nn.Parameter(-block.up_proj.weight, False)
    ),
    "activation": lambda block: setattr(block.act_fn, "approximate", "tanh"),
}


@pytest.mark.parametrize("layers", ["lora", "frozen lora"])
@pytest.mark.parametrize("activation", ["gelu", nn.GELU()], ids=["ours", "foreign"])
@pytest.mark.parametrize("change", LATER_CHANGES.values(), ids=LATER_CHANGES)
def test_no_change_before_backward_reaches_the_gradients(small_tiles, layers, activation, change):
    block = with_layers(layers, fa.GatedFFN, copy.deepcopy(activation), lora_dropout=0.5)
    x = tokens(shape=SHAPE)
    expected = results(block, x, block)[1:]
    trained = [each for each in (x, *block.parameters()) if each.requires_grad]
    torch.manual_seed(1)
    output = block(x)
    change(block)
    upstream = torch.linspace(-1, 2, output.numel()).view(output.shape).double()
    torch.testing.assert_close(list(torch.autograd.grad(output, trained, upstream)), expected)


@pytest.mark.parametrize("layers", ["lora", "frozen lora"])
@pytest.mark.parametrize("name", ["lora_A.default", "lora_B.default", "base_layer"])
@pytest.mark.parametrize("shape", [(2, 2), SHAPE])
def test_a_weight_that_is_changed_in_place_is_an_error(small_tiles, layers, name, shape):
    block = with_layers(layers, fa.GatedFFN)
    total = block(tokens(shape=shape)).sum()
    with torch.no_grad():
        block.up_proj.get_submodule(name).weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def hooked(layer):
    layer.handle = layer.register_forward_hook(lambda *call: 2 * call[2])
    return layer


@each_block
@pytest.mark.parametrize("change", [hooked, nn.utils.spectral_norm, spectral_norm, LoRA])
@pytest.mark.parametrize("place", [0, -1])
def test_any_other_layer_is_called_once(small_tiles, kind, change, place):
    block, x = make(kind, recompute=True), tokens(shape=SHAPE)
    name, found = projection_names(block)[place], []
    for recompute in (True, False):
        torch.manual_seed(0)
        twin = copy.deepcopy(block)
        twin.recompute = recompute
        setattr(twin, name, layer := change(getattr(twin, name)))
        with mock.patch.object(layer, "forward", wraps=layer.forward) as calls:
            output = twin(x)
            if change is hooked:
                layer.handle.remove()
            trained = [each for each in (x, *twin.parameters()) if each.requires_grad]
            found.append(torch.autograd.grad(output.square().sum(), trained))
        assert calls.call_count == 1
    torch.testing.assert_close(*found)


@each_layers
def test_inside_selective_checkpointing(small_tiles, layers):
    def contexts():
        saved = [torch.ops.fourier_act.forward.default, torch.ops.aten.mm.default]
        return create_selective_checkpoint_contexts(saved)

    block, x = with_layers(layers, fa.GatedFFN, dropout=0.25), tokens(shape=SHAPE)

    def model(x):
        return block(x).sin()

    found = results(partial(checkpoint, model, use_reentrant=False, context_fn=contexts), x, block)
    torch.testing.assert_close(found, results(model, x, block))


def test_torch_func_and_the_meta_device(small_tiles):
    block, x = with_lora(make(fa.GatedFFN, recompute=True)), tokens(shape=SHAPE)
    (expected,) = torch.autograd.grad(block(x).sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: block(x).sum())(x), expected)
    assert block.to("meta")(x.to("meta")).shape == x.shape


@settings(max_examples=200)
@given(st.integers(1, 10**6), st.integers(1, 2**16), st.booleans())
def test_tiles_are_even_and_bounded(rows, width, recompute):
    tile = tiles.tile_rows(torch.empty(()).expand(rows, HIDDEN), width, recompute)
    size, least = tiles.FOR_MEMORY_ON_CPU if recompute else tiles.FOR_SPEED
    most = max(size // (4 * width), least)
    assert tile % 8 == 0
    assert (most // 2 <= tile < most + 8) if tile else (rows <= most or not recompute)


def test_recompute_must_be_a_flag():
    with pytest.raises(TypeError, match="recompute must be True or False"):
        fa.FeedForward(4, 8, recompute="yes")
