"""Maxout's module and function."""

import pytest
import torch
from torch import nn

import fourier_act as fa


@pytest.mark.parametrize("pieces", [1, 2, 5])
@pytest.mark.parametrize("shape", [(4,), (2, 3, 4), (0, 4)], ids=str)
def test_it_is_the_largest_of_its_affine_maps(backend, pieces, shape):
    module = fa.Maxout(4, pieces, device=backend.device)
    x = torch.randn(shape, device=backend.device, requires_grad=True)
    weight, bias = module.proj.weight, module.proj.bias
    maps = [x @ w.T + b for w, b in zip(weight.chunk(pieces), bias.chunk(pieces), strict=True)]
    expected, grad = torch.stack(maps).amax(0), torch.randn_like(x)
    gradients = torch.autograd.grad(expected, (x, weight, bias), grad)
    for y in (module(x), fa.functional.maxout(x, weight, bias, pieces)):
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(torch.autograd.grad(y, (x, weight, bias), grad), gradients)


def test_the_function_may_change_the_width():
    weight = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
    assert fa.functional.maxout(torch.tensor([3.0, 7.0]), weight).tolist() == [7]


def test_its_projection_is_an_ordinary_linear():
    module = fa.Maxout(4)
    with torch.autocast("cpu", torch.bfloat16):
        assert module(torch.randn(2, 4)).dtype == torch.bfloat16
    assert module.bfloat16().proj.weight.dtype == torch.bfloat16
    assert list(module.state_dict()) == ["proj.weight", "proj.bias"]


def test_its_parameters_count_as_an_activations():
    module = fa.Maxout(4, 3)
    model = nn.Sequential(nn.Linear(4, 4), module, module, fa.PReLU())
    assert [p.numel() for p in fa.activation_parameters(model)] == [48, 12, 1]


@pytest.mark.parametrize(
    "trace",
    [lambda model: torch.compile(model, backend="eager", fullgraph=True), torch.fx.symbolic_trace],
    ids=["compile", "fx"],
)
def test_module_and_function_trace(trace):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.maxout = fa.Maxout(4)

        def forward(self, x):
            return fa.functional.maxout(self.maxout(x), self.maxout.proj.weight)

    model, x = Both(), torch.randn(3, 4)
    torch.testing.assert_close(trace(model)(x), model(x))


X, WEIGHT = torch.zeros(2, 4), torch.zeros(8, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fa.Maxout(0), ValueError, "dim must be at least 1"),
        (lambda: fa.Maxout(4, 0), ValueError, "pieces must be at least 1"),
        (lambda: fa.Maxout(4, 2.0), TypeError, "pieces must be an integer"),
        (lambda: fa.Maxout(3)(X), ValueError, "x must have 3 channels"),
        (lambda: fa.Maxout(1)(X[0, 0]), ValueError, "x must have 1 channels"),
        (lambda: fa.Maxout(4)(X.long()), TypeError, "x must be float"),
        (lambda: fa.functional.maxout(X, WEIGHT, pieces=3), ValueError, "weight must have shape"),
        (lambda: fa.functional.maxout(X, WEIGHT, X[0]), ValueError, r"bias must have shape \(8,"),
        (lambda: fa.functional.maxout(X, WEIGHT.to("meta")), ValueError, "weight must be on"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
