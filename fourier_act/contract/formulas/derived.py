"""A definition's value and derivatives as the kernels compute them, in operators for Inductor.

Autograd of the plain formula would not do. It leaks NaN from a branch that is not taken, and on a
CPU Inductor's functions are slow, and its expm1 cancels. These are not differentiable.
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
# Of 2^r, for abs r up to a half.
_POWER_OF_TWO = (1.0, 0.693147123, 0.240223512, 0.0555050038, 0.00966624543, 0.00133335392)
# Of (ln(1 + f) - f) / f^2, for abs f up to a third.
_LOGARITHM = (
    -0.499999613,
    0.333367348,
    -0.250063211,
    0.198181748,
    -0.164408252,
    0.169905216,
    -0.152667403,
)
_BITS_OF_TWO_THIRDS = 0x3F2AAAAB
# Of the normal tail over e^(-x^2 / 2) t, in t = 1 / (1 + 0.3 abs x).
_TAIL = (0.119667672, 0.117188446, 0.134232283, -0.00420798594, 0.208844975, -0.0757255331)


def _is_cpu_float32(x: Tensor) -> bool:
    """There a polynomial beats Inductor's call of a library, which spills all registers."""
    return x.is_cpu and x.dtype == torch.float32


def _exp(x: Tensor) -> Tensor:
    if not _is_cpu_float32(x):
        return x.exp()
    power = x * math.log2(math.e)
    power = torch.where(power < -126, -126, torch.where(power > 128.25, 128.25, power))
    whole = power.round()
    # Half of the scale, so that the largest finite results stay finite.
    scale = ((whole.to(torch.int32) + 126) << 23).view(torch.float32)
    return torch.mul(polynomial(power - whole, [2 * each for each in _POWER_OF_TWO]), scale)


def _log1p(x: Tensor) -> Tensor:
    if not _is_cpu_float32(x):
        return x.log1p()
    total = 1 + x
    # total = 2^exponent (1 + f), with abs f at most a third.
    exponent = (total.view(torch.int32) - _BITS_OF_TWO_THIRDS) >> 23
    f = (total.view(torch.int32) - (exponent << 23)).view(torch.float32) - 1
    rounded_off = torch.where(x < 1, x - (total - 1), 0)
    finite = exponent * math.log(2) + (f * f * polynomial(f, _LOGARITHM) + (f + rounded_off))
    special = torch.where(total < 0, math.nan, torch.where(total == 0, -math.inf, total))
    return torch.where((total > 0) & (total < math.inf), finite, special)


def _expm1(x: Tensor) -> Tensor:
    terms = 12 if x.dtype == torch.float64 else 5
    series = x * polynomial(x, [1 / math.factorial(n + 1) for n in range(terms)])
    return torch.where(x.abs() < _SERIES_BOUND, series, _exp(x) - 1)


def _sigmoid(x: Tensor) -> Tensor:
    return (_exp(-x) + 1).reciprocal()


def _sigmoid_slope(x: Tensor) -> Tensor:
    """Far below 0 the exponential overflows, and the second factor is 1."""
    return _sigmoid(x) * torch.where(x < -40, 1, _exp(-x) * _sigmoid(x))


def _tanh(x: Tensor) -> Tensor:
    less_one = _expm1(-2 * x.abs())
    negative = less_one * (less_one + 2).reciprocal()
    return torch.where(x > 0, -negative, negative)


def _tanh_slope(x: Tensor) -> Tensor:
    doubled = -2 * x.abs()
    return 4 * _exp(doubled) * (_expm1(doubled) + 2).reciprocal().square()


def _bell(x: Tensor) -> Tensor:
    return _exp(-0.5 * x * x)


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
    **{name: getattr(torch, name) for name in ("atan", "cos", "log", "sin", "sqrt")},
    "exp": _exp,
    "precise_exp": torch.exp,
    "log1p": _log1p,
    "expm1": _expm1,
    "low_exp": _exp,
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

    derived = derive(FUNCTORS[functor])
    program = derived.with_terms(derived.derivatives if derivatives else derived.value)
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
