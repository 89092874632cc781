"""The blocks under torch.compile, torch.export and torch.fx."""

import pytest
import torch
from support.blocks import (
    BLOCKS,
    HIDDEN,
    activation_name,
    assert_follows_layers,
    count_kept_wide,
    expected_kept,
    make,
    projection_names,
    results,
    tokens,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import fourier_act as fa

each_block = pytest.mark.parametrize("kind", BLOCKS)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize(
    ("kind", "activation"), [(fa.FeedForward, "fourier"), (fa.GatedFFN, "abs_relu")]
)
def test_one_graph_serves_every_batch_size_and_keeps_as_little(kind, activation):
    block = make(kind, activation, dropout=0.25)
    function = compiled(block, dynamic=True)
    assert_follows_layers(block, tokens(), function)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_follows_layers(block, tokens(shape=(3, 7)), function)
    assert count_kept_wide(function, tokens()) == expected_kept(block)


def test_on_each_backend(backend):
    block = make(fa.GatedFFN, "mpelu", backend.device, dropout=0.25)
    assert_follows_layers(block, tokens(backend.device), compiled(block))


def test_a_new_dropout_rate_takes_effect():
    block = make(fa.FeedForward, dropout=0.25)
    function = compiled(block)
    for rate in (0.25, 0.5):
        block.drop.p = rate
        assert_follows_layers(block, tokens(), function)


@each_block
def test_training_then_evaluation(kind):
    block, x = make(kind, "eelu", dropout=0.25), tokens()
    function = compiled(block)
    torch.testing.assert_close(results(function, x, block), results(block, x, block))
    block.eval()
    with torch.no_grad():
        torch.testing.assert_close(function(x), block(x))


@each_block
def test_autocast(kind):
    block, x = make(kind, dropout=0.25, dtype=torch.float32), tokens(dtype=torch.float32)
    autocast = torch.autocast("cpu", torch.bfloat16)
    function = autocast(compiled(block))
    # Autocast casts a leaf once for both projections, but only outside the compiler.
    eager = autocast(lambda x: block(x.clone()))
    torch.testing.assert_close(results(function, x, block), results(eager, x, block))
    assert count_kept_wide(function, x) == expected_kept(block)


@each_block
def test_hooked_and_frozen_layers(kind):
    block = make(kind, "fourier", dropout=0.25)
    first, *_, last = (getattr(block, name) for name in projection_names(block))
    first.weight.requires_grad_(False)
    for layer in (last, getattr(block, activation_name(block))):
        layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_follows_layers(block, tokens(), compiled(block))


def test_tied_projections():
    block = fa.GatedFFN(HIDDEN, HIDDEN, bias=True, dtype=torch.float64)
    block.up_proj = block.down_proj = block.gate_proj
    assert_follows_layers(block, tokens(), compiled(block))


@each_block
def test_checkpointing_inside_the_graph(kind):
    block = make(kind, dropout=0.5)
    function = compiled(lambda x: checkpoint(block, x, use_reentrant=False))
    assert_follows_layers(block, tokens(), function)


def test_inductor_draws_a_mask_for_each_block_and_call():
    block = make(fa.FeedForward, "identity", bias=False, dropout=0.5)
    function, x = compiled(lambda x: torch.stack([block(x), block(x)]), "inductor"), tokens()
    outputs = function(x)
    assert not torch.equal(outputs[0], outputs[1])
    assert not torch.equal(function(x), outputs)
    # The block is linear in x, so this holds only if backward rebuilt both masks.
    (grad,) = torch.autograd.grad(outputs.sum(), x)
    torch.testing.assert_close((grad * x).sum(), outputs.sum())
    assert count_kept_wide(function, x) <= 2


@each_block
@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_standard_operators(kind, strict):
    block = make(kind, "fourier", dropout=0.25).eval()
    batch = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(block, (tokens(),), dynamic_shapes=batch, strict=strict)
    targets = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert not any("fourier_act" in target for target in targets)
    assert targets.count("aten.linear.default") == len(projection_names(block))
    x = tokens(shape=(7, 5))
    torch.testing.assert_close(program.module()(x), block(x))


@each_block
def test_fx_sees_each_layer(kind):
    block, x = make(kind, nn.GELU(), dropout=0.25), tokens()
    traced = torch.fx.symbolic_trace(block)
    called = {node.target for node in traced.graph.nodes if node.op == "call_module"}
    assert called == {name for name, _ in block.named_children()}
    torch.testing.assert_close(traced.eval()(x), block.eval()(x))
