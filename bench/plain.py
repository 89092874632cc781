"""The peers: each activation and block as a PyTorch user would write it.

Where there is a choice, the form is the faster one. None guards against overflow or NaN.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Formula(nn.Module):
    """A function of x, and of copies of another module's parameters, which it takes by name."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        like: nn.Module | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.function = function
        for name, parameter in like.named_parameters() if like is not None else ():
            # Channels are adjacent in memory, so that the peers' loops vectorise.
            values = parameter.detach().to(dtype, copy=True)
            values = values.t().contiguous().t() if name == "coefficients" else values
            self.register_parameter(name.rpartition(".")[2], nn.Parameter(values))

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, **self._parameters)


def fourier(x: Tensor, coefficients: Tensor) -> Tensor:
    a0, *rest = coefficients.unbind(-1)
    harmonics = len(rest) // 2
    y = a0
    for k in range(harmonics):
        angle = (k + 1) * x if k else x
        y = y + rest[k] * torch.cos(angle) + rest[harmonics + k] * torch.sin(angle)
    return y


def _horner(x: Tensor, coefficients: Tensor) -> Tensor:
    *lower, y = coefficients.unbind()
    for coefficient in reversed(lower):
        y = y * x + coefficient
    return y


def _raf(x: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
    size = x.abs()
    return _horner(x, numerator) / (1 + size * _horner(size, denominator.abs()))


def _softexp(x: Tensor, alpha: Tensor) -> Tensor:
    rising = torch.expm1(alpha * x) / alpha + alpha
    return torch.where(alpha > 0, rising, -torch.log1p(-alpha * (x + alpha)) / alpha)


def _mpelu(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return torch.where(x > 0, x, alpha * torch.expm1(beta * x))


def _pelu(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return torch.where(x > 0, alpha / beta * x, alpha * torch.expm1(x / beta))


def _pdelu(x: Tensor, alpha: Tensor) -> Tensor:
    return torch.where(x > 0, x, alpha * (F.relu(1 + 0.1 * x) ** 10 - 1))


def _ripple(x: Tensor, rate: Tensor, divisor: Tensor) -> Tensor:
    return x + (divisor + 1e-9).reciprocal() * torch.sin(rate * x).square()


def _snake(x: Tensor, alpha: Tensor) -> Tensor:
    return _ripple(x, alpha, alpha)


def _xielu(x: Tensor, alpha_p: Tensor, alpha_n: Tensor) -> Tensor:
    p, n = F.softplus(alpha_p), 0.5 + F.softplus(alpha_n)
    return 0.5 * x + torch.where(x > 0, p * x * x, n * (torch.expm1(x.clamp(max=-1e-6)) - x))


def _maxout(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.unflatten(F.linear(x, weight, bias), -1, (2, -1)).amax(-2)


class _Elastic(Formula):
    alpha: Tensor
    beta: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        sigma = 0.1 * torch.rand((), device=x.device)
        k = (1 + sigma * torch.randn_like(x)).clamp(0, 2)
        return torch.where(x > 0, k * x, self.alpha * torch.expm1(self.beta * x))


BUILT_IN: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "softsign": nn.Softsign,
    "identity": nn.Identity,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "leaky_relu": nn.LeakyReLU,
    "relu6": nn.ReLU6,
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "brelu": lambda: nn.Hardtanh(0, 1),
    "dis_relu": lambda: nn.Threshold(-0.05, -0.05),
    "elu": nn.ELU,
    "selu": nn.SELU,
    "celu": nn.CELU,
    "swish": nn.SiLU,
}

# Constants are at their defaults, and a factor of 1 is left out.
FORMULAS: dict[str, Callable[..., Tensor]] = {
    "arctan": lambda x: x.atan(),
    "elliott": lambda x: 0.5 * F.softsign(x) + 0.5,
    "prelu": lambda x, weight: F.prelu(x.flatten(0, -2), weight).view_as(x),
    "abs_relu": lambda x: F.relu(x - x.mean(-1, keepdim=True)),
    "nl_relu": lambda x: torch.log1p(F.relu(x)),
    "vrelu": lambda x: x.abs(),
    "hexpo": lambda x: torch.where(x > 0, -torch.expm1(-x), torch.expm1(x)),
    "ptanh": lambda x: F.leaky_relu(x.tanh(), 0.25),
    "lisht": lambda x: x * x.tanh(),
    "pelu": _pelu,
    "mpelu": _mpelu,
    "felu": lambda x, alpha: torch.where(x > 0, x, alpha * torch.expm1(x)),
    "eelu": _mpelu,
    "pdelu": _pdelu,
    "preu": lambda x, alpha, beta: alpha * torch.where(x > 0, x, x * torch.exp(beta * x)),
    "softexp": _softexp,
    "elish": lambda x: F.elu(x) * x.sigmoid(),
    "hardelish": lambda x: F.elu(x) * F.hardtanh(0.5 * x + 0.5, 0, 1),
    "swish_trainable": lambda x, beta: x * torch.sigmoid(beta * x),
    "relu2": lambda x: F.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "snake": _snake,
    "snake_beta": lambda x, alpha, beta: _ripple(x, alpha.exp(), beta.exp()),
    "star_relu": lambda x, scale, bias: scale * F.relu(x).square() + bias,
    "xielu": _xielu,
    "dyt": lambda x, alpha, weight, bias: weight * torch.tanh(alpha * x) + bias,
    "sine": lambda x: x.sin(),
    "maxout": _maxout,
    "raf": _raf,
    "fourier": fourier,
}


def channels_first(name: str, x: Tensor, **parameters: Tensor) -> Tensor:
    """The named formula on (batch, channels, time)."""
    return FORMULAS[name](x, **{key: values[:, None] for key, values in parameters.items()})


def grouped_raf(x: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
    groups = x.unflatten(-1, (len(numerator), -1))
    return _raf(groups, numerator.t()[..., None], denominator.t()[..., None]).flatten(-2)


def twin(name: str, ours: nn.Module, dtype: torch.dtype) -> nn.Module:
    """The named activation with the parameters of ours, in `dtype` as in a model cast to it."""
    if name in BUILT_IN:
        return BUILT_IN[name]()
    return (_Elastic if name == "eelu" else Formula)(FORMULAS[name], ours, dtype)


class Block(nn.Module):
    def __init__(self, fc1: nn.Module, act: nn.Module, fc2: nn.Module, dropout: float) -> None:
        super().__init__()
        self.fc1, self.act, self.drop, self.fc2 = fc1, act, nn.Dropout(dropout), fc2

    def forward(self, x: Tensor) -> Any:
        return self.fc2(self.drop(self.act(self.fc1(x))))


class Gated(nn.Module):
    def __init__(
        self, gate: nn.Module, up: nn.Module, act: nn.Module, down: nn.Module, dropout: float
    ) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate, up, down
        self.act_fn, self.drop = act, nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Any:
        return self.drop(self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)))
