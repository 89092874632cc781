"""A hook that compresses what backward keeps may hand it back in another dtype."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import fourier_act as fa
from fourier_act.modules.mlp import apply_dropout as dropout


def stored_as(dtype):
    return saved_tensors_hooks(lambda tensor: tensor.to(dtype), lambda tensor: tensor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("gated", [False, True])
def test_the_gradients_are_those_of_the_saved_values(dtype, gated):
    act = fa.FourierActivation(init=[0.5, -0.75, 0.25, 1.0, -0.5])
    x = torch.randn(4, 50).bfloat16().float().requires_grad_()

    def gradients():
        with fa.use_backend("cpu"):
            y = fa.functional.gated(x, x, act) if gated else act(x)
        return torch.autograd.grad(y, (x, act.coefficients), torch.ones_like(y))

    expected = gradients()
    with stored_as(dtype):
        torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("noisy", [fa.EELU(), lambda x: dropout(x, 0.5)])
def test_a_rounded_seed_is_refused(noisy):
    with stored_as(torch.bfloat16):
        y = noisy(torch.randn(50, requires_grad=True))
    with pytest.raises(TypeError, match="must keep the seed"):
        y.sum().backward()
