"""PyTorch's elementwise operators in the language of definitions, with their slopes at kinks.

Each takes its operator's arguments, under the same names.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from fourier_act.catalogue import definitions, primitives
from fourier_act.catalogue.primitives import Value, negative_part, where
from fourier_act.fuser.errors import CannotFuse

_LARGEST_WHOLE_POWER = 64


class Mask(NamedTuple):
    """A boolean tensor. PyTorch computes with one, and a definition only chooses by it."""

    condition: Value


def as_number(value: Value) -> Value:
    return where(value.condition, 1, 0) if isinstance(value, Mask) else value


def _is_number(value: Value) -> bool:
    return isinstance(value, int | float)


def _equal(a: Value, b: Value) -> Value:
    return (a <= b) & (a >= b)


def _not(input: Value) -> Mask:
    return Mask(as_number(input) <= 0)


def _times(factor: Value, value: Value) -> Value:
    return value if _is_number(factor) and factor == 1 else factor * value


def _divide(input: Value, other: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise CannotFuse("it calls div with a rounding mode, which no kernel has")
    return input / other


def _power(input: Value, exponent: Value) -> Value:
    if _is_number(input):
        return primitives.exp(exponent * math.log(input))
    if _is_number(exponent):
        if abs(exponent) <= _LARGEST_WHOLE_POWER and exponent == int(exponent):
            return input ** int(exponent)
        if abs(exponent) == 0.5:
            return primitives.sqrt(input) ** int(2 * exponent)
    zero = _equal(input, 0)
    finite = exponent >= 0
    if _is_number(exponent):
        power = primitives.exp(
            exponent * primitives.log(where(zero, 1, input) if finite else input)
        )
        return where(zero, 0, power) if finite else power
    power = primitives.exp(exponent * primitives.log(where(zero & finite, 1, input)))
    return where(zero & (exponent > 0), 0, power)


def _larger(input: Value, other: Value, share: float = 0.5) -> Value:
    """At a tie `input` gets this share of the gradient."""
    if share == 0.5:
        return where(input < other, other, where(input > other, input, 0.5 * input + 0.5 * other))
    return where(input < other if share else input <= other, other, input)


def _smaller(input: Value, other: Value, share: float = 0.5) -> Value:
    if share == 0.5:
        return where(input > other, other, where(input < other, input, 0.5 * input + 0.5 * other))
    return where(input > other if share else input >= other, other, input)


@cache
def _share_at_limit(is_number: bool) -> float:
    """The slope of clamp on its limit, which differs between releases of PyTorch."""
    x = torch.zeros((), requires_grad=True)
    return float(torch.autograd.grad(x.clamp_min(0 if is_number else x.detach()), x)[0])


def _clamp(input: Value, min: Value = None, max: Value = None, *, by_numbers: bool) -> Value:
    share = _share_at_limit(by_numbers)
    input = input if min is None else _larger(input, min, share)
    return input if max is None else _smaller(input, max, share)


def _elu(input: Value, alpha: Value = 1, scale: Value = 1, input_scale: Value = 1) -> Value:
    lower = primitives.expm1(_times(input_scale, negative_part(input)))
    return _times(scale, where(input > 0, input, _times(alpha, lower)))


def _gelu(input: Value, approximate: str = "none") -> Value:
    return (definitions.gelu if approximate == "none" else definitions.gelu_tanh).formula(input)


def _log1p_exp(z: Value) -> Value:
    """The catalogue's softplus takes abs z, and so needs its own formula for the slope at 0."""
    return primitives.maximum(z, 0) + primitives.log1p(primitives.exp(where(z <= 0, z, -z)))


def _softplus(input: Value, beta: Value = 1, threshold: Value = 20) -> Value:
    z = _times(beta, input)
    return where(z > threshold, input, _log1p_exp(z) / beta)


def _hardtanh(input: Value, min_val: Value = -1, max_val: Value = 1) -> Value:
    return primitives.clip(input, min_val, max_val)


def _softshrink(input: Value, lambd: Value = 0.5) -> Value:
    return where(abs(input) <= lambd, 0, input - where(input > 0, lambd, -lambd))


def _dropout(input: Value, p: float = 0.5, training: bool = True) -> Value:
    if p and training:
        raise CannotFuse("it calls dropout, which draws random numbers")
    return input


def _of_input(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda input: function(input)


_PRIMITIVES = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "atan", "tanh", "sigmoid")
_DEFINED = ("relu", "relu6", "selu", "silu", "mish", "hardswish", "softsign")
_ROOT_OF_2 = math.sqrt(2)

# Their operands are numbers, so a mask among them becomes 0 or 1.
ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{name: _of_input(getattr(primitives, name)) for name in _PRIMITIVES},
    **{name: _of_input(getattr(definitions, name).formula) for name in _DEFINED},
    "positive": lambda input: input,
    "clone": lambda input: input,
    "neg": lambda input: -input,
    "abs": lambda input: abs(input),
    "sign": lambda input: where(input > 0, 1, where(input < 0, -1, 0)),
    "add": lambda input, other, alpha=1: input + _times(alpha, other),
    "sub": lambda input, other, alpha=1: input - _times(alpha, other),
    "rsub": lambda input, other, alpha=1: other - _times(alpha, input),
    "mul": lambda input, other: input * other,
    "div": _divide,
    "rdiv": lambda input, other: other / input,
    "reciprocal": lambda input: 1 / input,
    "addcmul": lambda input, tensor1, tensor2, value=1: input + _times(value, tensor1 * tensor2),
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + _times(value, tensor1 / tensor2),
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "pow": _power,
    "rpow": lambda input, other: _power(other, input),
    "square": lambda input: input**2,
    "rsqrt": lambda input: 1 / primitives.sqrt(input),
    "exp2": lambda input: _power(2, input),
    "log2": lambda input: primitives.log(input) / math.log(2),
    "log10": lambda input: primitives.log(input) / math.log(10),
    "tan": lambda input: primitives.sin(input) / primitives.cos(input),
    "sinh": lambda input: 0.5 * (primitives.expm1(input) - primitives.expm1(-input)),
    "cosh": lambda input: 0.5 * (primitives.exp(input) + primitives.exp(-input)),
    "ndtr": _of_input(primitives.normal_cdf),
    "erf": lambda input: 2 * primitives.normal_cdf(_ROOT_OF_2 * input) - 1,
    "erfc": lambda input: 2 * primitives.normal_cdf(-_ROOT_OF_2 * input),
    "maximum": lambda input, other: _larger(input, other),
    "minimum": lambda input, other: _smaller(input, other),
    "clamp": partial(_clamp, by_numbers=True),
    "clamp_min": partial(_clamp, by_numbers=True),
    "clamp_max": lambda input, max: _clamp(input, max=max, by_numbers=True),
    "clamp by tensors": partial(_clamp, by_numbers=False),
    "clamp_min by tensors": partial(_clamp, by_numbers=False),
    "clamp_max by tensors": lambda input, max: _clamp(input, max=max, by_numbers=False),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda input: primitives.clip(input + 3, 0, 6) / 6,
    "threshold": lambda input, threshold, value: where(input <= threshold, value, input),
    "leaky_relu": lambda input, negative_slope=0.01: where(
        input > 0, input, negative_slope * input
    ),
    "prelu": definitions.prelu.formula,
    "elu": _elu,
    "celu": lambda input, alpha=1: _elu(input, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda input: -_log1p_exp(-input),
    "hardshrink": lambda input, lambd=0.5: where(abs(input) <= lambd, 0, input),
    "softshrink": _softshrink,
    "tanhshrink": lambda input: input - primitives.tanh(input),
    "dropout": _dropout,
    "zeros_like": lambda input, **_: 0,
    "ones_like": lambda input, **_: 1,
    "full_like": lambda input, fill_value, **_: fill_value,
    "lt": lambda input, other: Mask(input < other),
    "le": lambda input, other: Mask(input <= other),
    "gt": lambda input, other: Mask(input > other),
    "ge": lambda input, other: Mask(input >= other),
    "eq": lambda input, other: Mask(_equal(input, other)),
    "ne": lambda input, other: _not(Mask(_equal(input, other))),
}

LOGIC: dict[str, Callable[..., Value]] = {
    "logical_not": _not,
    "logical_and": lambda input, other: Mask(input.condition & other.condition),
    "logical_or": lambda input, other: Mask(input.condition | other.condition),
    "where": lambda condition, input, other: where(
        condition.condition, as_number(input), as_number(other)
    ),
    "masked_fill": lambda input, mask, value: where(mask.condition, value, as_number(input)),
}

_ALIASES = {
    "absolute": "abs",
    "and": "logical_and",
    "arctan": "atan",
    "clip": "clamp",
    "divide": "div",
    "expit": "sigmoid",
    "greater": "gt",
    "greater_equal": "ge",
    "invert": "logical_not",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "or": "logical_or",
    "rtruediv": "rdiv",
    "sgn": "sign",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
}
# Their numbers choose a formula. Any other number can be a constant of the kernel.
STEERED_BY_NUMBERS = ("pow", "rpow", "dropout", "zeros_like", "ones_like")


@cache
def name_of(function: Any) -> tuple[str, bool]:
    """The operator's name in the tables, and whether this form of it works in place."""
    name: str = function.__name__
    if name == "__get__":  # a property
        return getattr(function.__self__, "fget", function.__self__).__name__, False
    if (getattr(function, "__module__", None) or "").startswith("torch._ops"):
        return f"torch.ops.{function}", False
    bare = name.strip("_").removeprefix("special_")
    return _ALIASES.get(bare, bare), name.endswith("_") and not name.endswith("__")
