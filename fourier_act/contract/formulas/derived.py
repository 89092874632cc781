"""A definition's value and derivatives as the kernels compute them, in operators for Inductor.

Autograd of the plain formula would not do. It leaks NaN from a branch that is not taken, and on a
CPU Inductor's erfc and tanh are slow, and its expm1 cancels. These are not differentiable.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from fourier_act.catalogue import primitives
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.catalogue.primitives import polynomial
from fourier_act.contract.op import Op

_SERIES_BOUND = 0.25
# Of the normal tail over e^(-x^2 / 2) t, in t = 1 / (1 + 0.3 abs x).
_TAIL = (0.119667672, 0.117188446, 0.134232283, -0.00420798594, 0.208844975, -0.0757255331)


def _expm1(x: Tensor) -> Tensor:
    terms = 12 if x.dtype == torch.float64 else 5
    series = x * polynomial(x, [1 / math.factorial(n + 1) for n in range(terms)])
    return torch.where(x.abs() < _SERIES_BOUND, series, x.exp() - 1)


def _sigmoid(x: Tensor) -> Tensor:
    return ((-x).exp() + 1).reciprocal()


def _sigmoid_slope(x: Tensor) -> Tensor:
    """Far below 0 the exponential overflows, and the second factor is 1."""
    return _sigmoid(x) * torch.where(x < -40, 1, (-x).exp() * _sigmoid(x))


def _tanh(x: Tensor) -> Tensor:
    less_one = _expm1(-2 * x.abs())
    negative = less_one * (less_one + 2).reciprocal()
    return torch.where(x > 0, -negative, negative)


def _tanh_slope(x: Tensor) -> Tensor:
    doubled = -2 * x.abs()
    return 4 * doubled.exp() * (_expm1(doubled) + 2).reciprocal().square()


def _bell(x: Tensor) -> Tensor:
    return (-0.5 * x * x).exp()


def _normal_cdf(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        return torch.as_tensor(primitives.normal_cdf(x))
    t = (0.3 * x.abs() + 1).reciprocal()
    tail = _bell(x) * t * polynomial(t, _TAIL)
    return torch.where(x > 0, 1 - tail, tail)


_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "abs": torch.abs,
    "reciprocal": torch.reciprocal,
    "square": lambda x: x * x,
    "where": torch.where,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "by_precision": lambda single, double: double if double.dtype == torch.float64 else single,
}
_COSTLY: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name) for name in ("atan", "cos", "exp", "log", "log1p", "sin", "sqrt")
    },
    "expm1": _expm1,
    "low_exp": torch.exp,
    "low_expm1": _expm1,
    "sigmoid": _sigmoid,
    "sigmoid_slope": _sigmoid_slope,
    "tanh": _tanh,
    "tanh_slope": _tanh_slope,
    "normal_cdf": _normal_cdf,
    "normal_pdf": lambda x: _bell(x) * (2 * math.pi) ** -0.5,
}


@cache
def _code(functor: str, derivatives: bool) -> CodeType:
    from fourier_act.codegen.derive import derive  # It loads SymPy, which takes a while.

    program = derive(FUNCTORS[functor])[derivatives]
    lines = [f"{name} = {step}" for name, step in program.steps]
    lines.append(f"results = [{', '.join(program.results)}]")
    return compile("\n".join(lines), f"<{functor}>", "exec")


def _run(code: CodeType, op: Op, x: Tensor, columns: Sequence[Tensor]) -> list[Tensor]:
    """Numbers stay numbers outside of calls: Inductor stores any comparison of two tensors."""

    def tensor(operand: Any) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        return x.new_full((), operand, dtype=torch.bool if type(operand) is bool else x.dtype)

    def on_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *operands: function(*map(tensor, operands))

    names: dict[str, Any] = {"x": x}
    names.update({name: on_tensors(each) for name, each in (_ARITHMETIC | _COSTLY).items()})
    names.update({f"p{j}": column for j, column in enumerate(columns)})
    names.update({f"c{j}": constant for j, constant in enumerate(op.constants)})
    exec(code, names)
    return [tensor(result) for result in names["results"]]


def is_arithmetic(op: Op) -> bool:
    """Whether it needs no exponential or the like."""
    return _COSTLY.keys().isdisjoint(_code(op.functor, False).co_names)


def value(op: Op, x: Tensor, columns: Sequence[Tensor]) -> Tensor:
    return _run(_code(op.functor, False), op, x, columns)[0]


def derivatives(op: Op, x: Tensor, columns: Sequence[Tensor]) -> list[Tensor]:
    """In x, and then in each column."""
    return _run(_code(op.functor, True), op, x, columns)
