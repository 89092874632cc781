"""A value that all channels share gets the same gradient at any number of threads."""

import pytest
import torch

import fourier_act as fa

CHANNELS = 55_099


def learned_omega(x):
    module = fa.FourierActivation(channels=CHANNELS, learn_omega=True)
    return module(x), module.omega


def omega_of_the_function(x):
    omega = torch.tensor(0.9, requires_grad=True)
    return fa.functional.fourier(x, torch.ones(CHANNELS, 5), omega), omega


def shared_beside_per_channel(x):
    beta = torch.tensor(0.9, requires_grad=True)
    return fa.functional.mpelu(x, torch.ones(CHANNELS), beta), beta


@pytest.mark.parametrize("call", [learned_omega, omega_of_the_function, shared_beside_per_channel])
def test_at_any_number_of_threads(call):
    def gradients(threads):
        torch.set_num_threads(threads)
        return [torch.autograd.grad(*call(x), x)[0].item() for x in samples]

    samples, before = torch.randn(6, 2, CHANNELS), torch.get_num_threads()
    try:
        assert gradients(1) == gradients(2) == gradients(3)
    finally:
        torch.set_num_threads(before)


def test_every_channel_counts():
    x = -torch.rand(1, CHANNELS)
    y, beta = shared_beside_per_channel(x)
    (found,) = torch.autograd.grad(y.sum(), beta)
    torch.testing.assert_close(found, (x.double() * (0.9 * x.double()).exp()).sum().float())
