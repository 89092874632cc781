"""Tiles of rows and `recompute`: the same results, from less memory."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.backends import kernel_calls
from support.blocks import (
    BLOCKS,
    HIDDEN,
    WIDE,
    LoRA,
    Packed,
    assert_follows_layers,
    kept_tensors,
    make,
    projection_names,
    results,
    tokens,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fourier_act as fa
from fourier_act.ops.blocks import tiles

each_block = pytest.mark.parametrize("kind", [*BLOCKS, Packed])
SHAPE = (3, 7)  # tiles of 8, 8 and 5 rows


@pytest.fixture
def small_tiles(monkeypatch):
    for name in ("FOR_SPEED", "FOR_MEMORY_ON_CPU", "FOR_MEMORY_ELSEWHERE"):
        monkeypatch.setattr(tiles, name, (1, 8))
    monkeypatch.setattr(tiles, "FEWEST_ROWS", 8)
    monkeypatch.setattr(tiles, "LARGEST_UNTILED", 0)


def with_lora(block, dropout=0.0):
    for name in projection_names(block):
        setattr(block, name, LoRA(getattr(block, name), dropout))
    return block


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
@pytest.mark.parametrize("lora", [False, True])
def test_tiles_give_the_results_and_the_masks_of_the_whole(
    backend, small_tiles, kind, activation, lora
):
    block = make(kind, activation, backend.device, dropout=0.25, recompute=True)
    assert_same_as_keeping(with_lora(block) if lora else block, tokens(backend.device, SHAPE))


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
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_it_keeps_only_its_input_and_holds_only_a_tile(small_tiles, kind, lora, training):
    block, x = make(kind, "fourier", dropout=0.25, recompute=True), tokens(shape=(10, 8))
    block = with_lora(block, 0.5) if lora else block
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
def test_the_dropout_of_called_projections_is_replayed(small_tiles, kind):
    block = with_lora(make(kind, "fourier", recompute=True), dropout=0.5)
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
    class Called(nn.Linear):
        rowwise = True

    dtype = torch.float32 if autocast else torch.bfloat16
    block = make(kind, dtype=dtype, proj_factory=Called if called else None, recompute=True)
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
@pytest.mark.parametrize("lora", [False, True])
def test_foreign_layers_frozen_input_and_changes_in_place(small_tiles, kind, lora):
    block = make(kind, nn.Softplus(), recompute=True)
    block.drop = nn.AlphaDropout(0.0)
    block = with_lora(block) if lora else block
    assert_same_as_keeping(block, tokens(shape=SHAPE).detach(), lambda x: block(x).add_(0))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "lora"), [*((kind, False) for kind in (*BLOCKS, Packed)), (fa.GatedFFN, True)]
)
def test_compiled_for_any_size(backend, small_tiles, kind, lora):
    torch.compiler.reset()
    block = make(kind, "mpelu", dropout=0.25, recompute=True)
    block = with_lora(block) if lora else block
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_as_keeping(block, tokens(shape=SHAPE), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        x = tokens(shape=(5, 9))
        assert_same_as_keeping(block, x, compiled)
        assert max(map(torch.numel, kept_tensors(compiled, x))) == x.numel()
        with kernel_calls() as calls:
            results(compiled, x, block)
    assert lora or max(len(call.x) for call in calls if call.op.functor == "mpelu") == 8


def test_pefts_lora_is_tiled(small_tiles):
    peft = pytest.importorskip("peft")
    block, x = make(fa.GatedFFN, recompute=True), tokens(shape=(10, 8))
    config = peft.LoraConfig(r=2, target_modules=projection_names(block), init_lora_weights=False)
    peft.inject_adapter_in_model(config, block)
    assert_same_as_keeping(block, x)
    with Largest() as largest:
        block(x).sum().backward()
    assert largest.elements == x.numel()


@pytest.mark.parametrize("shape", [(2, 2), SHAPE])
def test_backward_has_the_parameters_that_forward_had(small_tiles, shape):
    block, x = with_lora(make(fa.GatedFFN, recompute=True)), tokens(shape=shape)
    others = {name: torch.randn_like(p).requires_grad_() for name, p in block.named_parameters()}
    found = []
    for block.recompute in (True, False):
        total = torch.func.functional_call(block, others, x).square().sum()
        found.append(torch.autograd.grad(total, [x, *others.values()]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("change", [nn.Module.eval, lambda block: block.requires_grad_(False)])
def test_a_change_of_the_layers_before_backward_is_refused(change):
    block = with_lora(make(fa.GatedFFN, recompute=True), dropout=0.5)
    total = block(tokens()).sum()
    change(block)
    with pytest.raises(RuntimeError, match="Call backward first"):
        total.backward()


@pytest.mark.parametrize("lora", [False, True])
def test_inside_selective_checkpointing(small_tiles, lora):
    def contexts():
        saved = [torch.ops.fourier_act.forward.default, torch.ops.aten.mm.default]
        return create_selective_checkpoint_contexts(saved)

    block = make(fa.GatedFFN, dropout=0.25, recompute=True)
    block, x = with_lora(block) if lora else block, tokens(shape=SHAPE)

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
