"""Activations in plain PyTorch, as models write them, and how to compare a module with its twin."""

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS = 5


class Written(nn.Module):
    """A formula in `x`, with a parameter `a` for each channel and a shared one `b`."""

    def __init__(self, source):
        super().__init__()
        self.source = source
        self.a = nn.Parameter(torch.linspace(0.5, 2, CHANNELS))
        self.b = nn.Parameter(torch.tensor([0.75]))

    def forward(self, x):
        return eval(self.source, {"torch": torch, "F": F, "x": x, "a": self.a, "b": self.b})


class Snake(nn.Module):
    def __init__(self, channels=CHANNELS):
        super().__init__()
        self.alpha = nn.Parameter(torch.linspace(0.5, 2, channels))
        self.register_buffer("floor", torch.tensor(1e-9))
        self.logscale = False

    def forward(self, x):
        alpha = self.alpha.exp() if self.logscale else self.alpha
        return x + torch.sin(alpha * x) ** 2 / (alpha + self.floor)


def results(module, x):
    """The output, the input afterwards, and the gradient of x and of each parameter."""
    leaf = x.detach().requires_grad_()
    y = module(given := leaf.clone())
    upstream = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)
    inputs = [leaf, *[each for each in module.parameters() if each.requires_grad]]
    return y, given, *torch.autograd.grad(y, inputs, upstream, allow_unused=True)


def assert_same(fused, original, x, **tolerances):
    found, expected = results(fused, x), results(original, x)
    if x.dtype is torch.float32:
        tolerances = {"rtol": 2e-5, "atol": 2e-5} | tolerances
    torch.testing.assert_close(found, expected, **tolerances)


def ran_a_kernel(y):
    nodes = [y.grad_fn]
    while nodes:
        if type(node := nodes.pop()).__name__ == "ActivateBackward":
            return True
        nodes += [each for each, _ in getattr(node, "next_functions", ())]
    return False


def is_fused(module, x):
    return ran_a_kernel(module(x.detach().requires_grad_().clone()))
