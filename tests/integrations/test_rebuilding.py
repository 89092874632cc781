"""In a method that is no plain MLP, whatever would keep an activation's output rebuilds it."""

import copy
from contextlib import nullcontext

import pytest
import torch
from support.blocks import kept_tensors
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fourier_act as fa


class Unit(nn.Module):
    def __init__(self, activation, reader):
        super().__init__()
        self.first, self.activation, self.reader = nn.Conv2d(3, 6, 3), activation, reader

    def forward(self, x):
        return self.reader(self.activation(self.first(x.flip(-1))))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 1, 1))

    def forward(self, x):
        return x * (self.weight * x.mean((2, 3), keepdim=True)).sigmoid()


READERS = {
    "convolution": lambda: nn.Conv2d(6, 2, 3, stride=2),
    "transposed": lambda: nn.ConvTranspose2d(6, 2, 2),
    "linear": lambda: nn.Linear(5, 2),
    "norm": lambda: nn.GroupNorm(2, 6),
    "gate": Gate,
}
ACTIVATIONS = {
    "gelu": lambda: nn.GELU("tanh"),
    "in place": lambda: nn.SiLU(inplace=True),
    "hardswish": lambda: nn.Hardswish(inplace=True),
    "curve": fa.FourierActivation,
    "noise": fa.EELU,
}
X = torch.randn(2, 3, 7, 7, generator=torch.Generator().manual_seed(0))
HIDDEN = 2 * 6 * 5 * 5


def twins(activation="gelu", reader="convolution"):
    model = Unit(ACTIVATIONS[activation](), READERS[reader]())
    patched = copy.deepcopy(model)
    assert "rebuilt in backward" in str(fa.patch(patched))
    return model, patched


def outcome(model, call=None, x=X, second=False):
    torch.manual_seed(0)
    inputs = [x.clone().requires_grad_(), *model.parameters()]
    y = (call or model)(inputs[0])
    slopes = torch.autograd.grad(y.float().sin().sum(), inputs, create_graph=second)
    if not second:
        return [y, *slopes]
    total = sum(each.square().sum() for each in slopes)
    return torch.autograd.grad(total, inputs, materialize_grads=True)


def hidden_tensors(model):
    return sum(each.numel() == HIDDEN for each in kept_tensors(model, X))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("reader", READERS)
def test_one_tensor_fewer_is_kept_and_the_bits_are_the_same(activation, reader):
    model, patched = twins(activation, reader)
    assert (hidden_tensors(model), hidden_tensors(patched)) == (2, 1)
    for x in (X, X.contiguous(memory_format=torch.channels_last)):
        assert_close(outcome(patched, x=x), outcome(model, x=x), rtol=0, atol=0)


@pytest.mark.parametrize("activation", ["gelu", "curve"])
def test_second_derivatives(activation):
    model, patched = twins(activation)
    assert_close(outcome(patched, second=True), outcome(model, second=True))


def contiguous_copies():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t)


@pytest.mark.parametrize("activation", ["gelu", "in place", "curve"])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("context", [nullcontext, contiguous_copies, lambda: torch.autocast("cpu")])
def test_under_hooks_autocast_and_a_checkpoint(activation, checkpointed, context):
    def run(model):
        def call(x):
            with context():
                return checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)

        return outcome(model, call, X.contiguous(memory_format=torch.channels_last))

    assert_close(*map(run, twins(activation)))


def test_autocasts_cast_of_a_float32_output_is_rebuilt_too():
    model, patched = twins()
    for each in (model, patched):
        each.first.register_forward_hook(lambda *call: call[2].float())
    with torch.autocast("cpu"):
        assert (hidden_tensors(model), hidden_tensors(patched)) == (2, 1)
        assert_close(outcome(patched), outcome(model), rtol=0, atol=0)


def test_a_weight_that_is_changed_in_place_is_still_an_error():
    _, patched = twins()
    total = patched(X).sum()
    with torch.no_grad():
        patched.reader.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
