"""PyTorch's operators stand in for a few kernels, and must not be told apart from them."""

import pytest
import torch
from support.backends import kernel_calls

import fourier_act as fa
from fourier_act.modules.builtin import BUILTIN

KINKS = [-3.0, -0.05, -0.0, 0.0, 1.0, 3.0, 6.0]


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y, x, torch.full_like(y, 1.5))


@pytest.mark.parametrize("name", BUILTIN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_default_gives_the_kernels_results(name, dtype):
    x = torch.cat([4 * torch.randn(200), torch.tensor([65504, -65504])]).to(dtype)
    x = torch.cat([x, torch.tensor(KINKS, dtype=dtype)])
    for function in (fa.get_activation(name), getattr(fa.functional, name)):
        with fa.use_backend("cpu"):
            expected = value_and_gradient(function, x)
        torch.testing.assert_close(value_and_gradient(function, x), expected)
        assert function(torch.tensor(torch.nan, dtype=dtype)).isnan()
        with pytest.raises(TypeError, match="x must be"):
            function(torch.arange(3))


@pytest.mark.parametrize(
    ("kind", "constant"), [(fa.LeakyReLU, 0.3), (fa.BReLU, 2.5), (fa.DisReLU, 0.7)]
)
def test_constants_reach_the_operator(kind, constant):
    x = 3 * torch.randn(100)
    with fa.use_backend("cpu"):
        expected = kind(constant)(x)
    assert torch.equal(kind(constant)(x), expected)
    assert torch.equal(getattr(fa.functional, kind.definition.name)(x, constant), expected)


def test_which_one_runs():
    def node(function, dtype=torch.float32):
        return function(torch.randn(4, dtype=dtype, requires_grad=True)).grad_fn.__class__.__name__

    relu = fa.ReLU()
    assert node(relu) == node(fa.functional.relu) == "ReluBackward0"
    assert node(relu, torch.bfloat16) == "ActivateFlatBackward"
    assert node(lambda x: fa.functional.gated(x, x, relu)) == "ActivateBackward"
    with fa.use_backend("cpu"):
        assert node(relu) == node(fa.functional.relu) == "ActivateFlatBackward"


@pytest.mark.parametrize("name", BUILTIN)
@pytest.mark.parametrize("training", [True, False])
def test_compiled_training_on_a_cpu_runs_the_kernels(name, training):
    torch.compiler.reset()
    compiled = torch.compile(fa.get_activation(name), backend="eager", fullgraph=True)
    x = torch.randn(4, requires_grad=training)
    with kernel_calls() as calls:
        compiled(x)
    assert len(calls) == (training and name not in ("identity", "hardswish"))
