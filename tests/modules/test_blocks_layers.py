"""A block never bypasses a layer that is not plain, and still fuses the rest."""

import pytest
import torch
from support.blocks import (
    BLOCKS,
    HIDDEN,
    WIDE,
    LoRA,
    Packed,
    activation_name,
    assert_follows_layers,
    count_kept_wide,
    expected_kept,
    layer_by_layer,
    make,
    projection_names,
    results,
    tokens,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, prune

import fourier_act as fa
from fourier_act.modules.mlp import feed_forward
from fourier_act.modules.projections import of_weight

each_block = pytest.mark.parametrize("kind", BLOCKS)
HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


class BitLinear(nn.Linear):
    def forward(self, x):
        ternary = self.weight + ((4 * self.weight).round().clamp(-1, 1) - self.weight).detach()
        return F.linear(x, ternary, self.bias)


class Doubling(torch.Tensor):
    """Like a quantised weight, it gives F.linear a meaning of its own."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(keywords or {}))
        return 2 * result if function is F.linear else result


def subclassed(linear):
    return BitLinear(linear.in_features, linear.out_features, dtype=torch.float64)


def with_subclassed_weight(linear):
    weight = linear.weight.detach().as_subclass(Doubling).requires_grad_()
    linear._parameters["weight"] = weight
    return linear


def with_own_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)
    return module


def with_output_hook(module):
    module.register_forward_hook(lambda module, inputs, output: 2 * output)
    return module


def with_own_call(module):
    class Wrapped(type(module)):
        def __call__(self, x):
            return 2 * super().__call__(x)

    module.__class__ = Wrapped
    return module


def with_overridden_forward(module):
    class Overridden(type(module)):
        def forward(self, x):
            return 2 * super().forward(x)

    module.__class__ = Overridden
    return module


def pruned(linear):
    return prune.l1_unstructured(linear, "weight", 0.5)


ANY_LAYER = [with_own_forward, with_output_hook, with_own_call, with_overridden_forward]
PROJECTIONS = [subclassed, LoRA, with_subclassed_weight, parametrizations.weight_norm, pruned]


@each_block
@pytest.mark.parametrize("change", PROJECTIONS + ANY_LAYER)
def test_a_projection_that_is_not_plain_is_called(kind, change):
    for name in projection_names(make(kind)):
        block, x = make(kind, "fourier", dropout=0.25), tokens()
        block(x)
        setattr(block, name, change(getattr(block, name)))
        assert_follows_layers(block, x)
        is_last = name == projection_names(block)[-1]
        assert count_kept_wide(block, x) == expected_kept(block) + is_last


@each_block
def test_proj_factory(backend, kind):
    block = make(kind, "fourier", backend.device, proj_factory=BitLinear, dropout=0.25)
    assert all(type(getattr(block, name)) is BitLinear for name in projection_names(block))
    assert_follows_layers(block, tokens(backend.device))


@each_block
def test_conv1d_is_plain(kind):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    block = make(kind, proj_factory=lambda inputs, outputs, bias: conv1d(outputs, inputs))
    for parameter in block.parameters():
        nn.init.normal_(parameter)
    x = tokens()
    assert_follows_layers(block, x)
    assert count_kept_wide(block, x) == expected_kept(block)
    assert all(grad.is_contiguous() for grad in results(block, x, block))


@each_block
@pytest.mark.parametrize("change", [*ANY_LAYER, lambda _: nn.Softmax(-1), lambda _: nn.ReLU(True)])
def test_an_activation_that_is_not_plain_is_called(kind, change):
    block = make(kind, "fourier", dropout=0.25)
    name = activation_name(block)
    setattr(block, name, change(getattr(block, name)))
    assert_follows_layers(block, tokens())


@each_block
def test_gate_and_dropout_stay_fused_after_a_foreign_activation(backend, kind):
    block, x = make(kind, nn.GELU(), backend.device, dropout=0.25), tokens(backend.device)
    assert_follows_layers(block, x)
    assert count_kept_wide(block, x) == expected_kept(block) + 1


@each_block
def test_a_parametrized_curve_is_used(kind):
    curve = fa.FourierActivation(dtype=torch.float64)
    nn.utils.parametrize.register_parametrization(curve, "coefficients", nn.Tanh())
    assert_follows_layers(make(kind, curve), tokens())


@each_block
@pytest.mark.parametrize("hook", HOOKS)
def test_each_hook_runs_once(kind, hook):
    for name, _ in make(kind).named_children():
        block, calls = make(kind, dropout=0.25), []
        getattr(getattr(block, name), f"register_{hook}")(lambda *_, c=calls: c.append(1))
        block(tokens()).sum().backward()
        assert len(calls) == 1, name


@each_block
@pytest.mark.parametrize("hook", HOOKS)
def test_global_hooks_see_every_layer(kind, hook):
    block, x, seen = make(kind), tokens(), []
    with getattr(every_module, f"register_module_{hook}")(lambda module, *_: seen.append(module)):
        block(x).sum().backward()
    assert sorted(map(id, seen)) == sorted(map(id, block.modules()))
    assert count_kept_wide(block, x) == expected_kept(block)


@each_block
def test_a_forward_replaced_on_the_class_is_called(kind, monkeypatch):
    forward = nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 2 * forward(self, x))
    assert_follows_layers(make(kind), tokens())


@each_block
def test_dropout_follows_its_module(kind):
    block, x = make(kind, dropout=0.5), tokens()
    undropped = block.eval()(x)
    block.drop.train()  # Monte Carlo dropout
    assert not torch.equal(block(x), undropped)
    block.drop.p = 0.0
    assert torch.equal(block(x), undropped)
    block.drop.p = 0.9
    assert_follows_layers(block, x)
    block.drop.p = 2.0
    with pytest.raises(ValueError, match="dropout must be from 0 to 1"):
        block(x)
    for other in (nn.AlphaDropout(0.5), nn.Identity()):
        block.drop = other
        assert_follows_layers(block, x)


def test_gate_and_up_of_different_dtypes_are_promoted():
    block = make(fa.GatedFFN)
    block.gate_proj.register_forward_hook(lambda module, inputs, output: output.float())
    assert_follows_layers(block, tokens())


@each_block
def test_tied_projections(kind):
    block = kind(HIDDEN, HIDDEN, bias=True, dtype=torch.float64)
    first, *others = projection_names(block)
    for name in others:
        setattr(block, name, getattr(block, first))
    assert_follows_layers(block, tokens())


@each_block
def test_jagged_input(kind):
    block, parts = make(kind), [tokens(shape=(2,)), tokens(shape=(3,))]
    output = block(torch.nested.nested_tensor(parts, layout=torch.jagged))
    torch.testing.assert_close(output.values(), layer_by_layer(block, torch.cat(parts)))


@pytest.mark.parametrize("activation", [fa.SiLU(), F.silu], ids=["ours", "foreign"])
def test_convolutions_keep_channels_last_and_their_mask(activation):
    first, last = nn.Conv2d(HIDDEN, WIDE, 1), nn.Conv2d(WIDE, HIDDEN, 1)
    x = torch.randn(2, HIDDEN, 3, 4).contiguous(memory_format=torch.channels_last)
    outputs = []
    for grad_mode in (True, False):
        torch.manual_seed(1)
        with torch.set_grad_enabled(grad_mode):
            outputs.append(feed_forward(x, first, activation, last, 0.5))
    assert torch.equal(*outputs)
    assert outputs[0].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(feed_forward(x, first, activation, last), last(F.silu(first(x))))


@pytest.mark.parametrize("activation", ["fourier", "mpelu", "abs_relu", nn.Tanh()], ids=str)
@pytest.mark.parametrize("change", [None, "gate_up_proj", "down_proj"])
def test_a_packed_block(backend, activation, change):
    block = make(Packed, activation, backend.device, dropout=0.25)
    if change:
        setattr(block, change, LoRA(getattr(block, change)))
    assert_follows_layers(block, tokens(backend.device))


def test_a_weight_that_is_no_module_is_plain():
    block, x = make(fa.FeedForward), tokens()
    first, last = (of_weight(layer.weight, layer.bias) for layer in (block.fc1, block.fc2))

    def function(x):
        return feed_forward(x, first, block.act, last)

    assert_follows_layers(block, x, function)
    assert count_kept_wide(function, x) == 1
    torch.testing.assert_close(first(x), block.fc1(x))


@each_block
def test_with_lora_on_every_projection_the_activation_is_not_kept(kind):
    block = make(kind)
    for name in projection_names(block):
        setattr(block, name, LoRA(getattr(block, name)))
    assert count_kept_wide(block, tokens()) == expected_kept(block) + 1  # the last adapter's input
