"""The operations that a formula may use, beside arithmetic and comparisons.

A formula runs on tensors, as the plain PyTorch version, and on symbols, to generate kernels.
Both have the methods called here.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

Value: TypeAlias = Any


def is_symbol(x: Value) -> bool:
    """Whether the formula is being turned into a kernel, and not run on tensors."""
    return hasattr(x, "choose")


def exp(x: Value) -> Value:
    return x.exp()


def precise_exp(x: Value) -> Value:
    """`exp` to within an ulp, for a factor of an angle. It is slower, which suits a parameter."""
    return x.precise_exp() if is_symbol(x) else x.exp()


def expm1(x: Value) -> Value:
    """e^x - 1, accurate near zero."""
    return x.expm1()


def low_exp(x: Value) -> Value:
    """`exp` for x up to 80, which is faster on CPU. Above that the result is arbitrary."""
    return x.low_exp() if is_symbol(x) else x.exp()


def low_expm1(x: Value) -> Value:
    """`expm1` for x up to 80, as `low_exp`."""
    return x.low_expm1() if is_symbol(x) else x.expm1()


def log(x: Value) -> Value:
    return x.log()


def log1p(x: Value) -> Value:
    """ln(1 + x), accurate near zero."""
    return x.log1p()


def sqrt(x: Value) -> Value:
    """The square root. Its gradient at 0 is 0, as at any other corner."""
    if is_symbol(x):
        return x.sqrt()
    return where(x <= 0, x.detach().sqrt(), where(x <= 0, 1, x).sqrt())


def sin(x: Value) -> Value:
    return x.sin()


def cos(x: Value) -> Value:
    return x.cos()


def atan(x: Value) -> Value:
    return x.atan()


def tanh(x: Value) -> Value:
    return x.tanh()


def sigmoid(x: Value) -> Value:
    return x.sigmoid()


def sigmoid_slope(x: Value) -> Value:
    """s(x) s(-x), accurate in both tails."""
    return x.sigmoid_slope() if is_symbol(x) else x.sigmoid() * (-x).sigmoid()


def normal_cdf(x: Value) -> Value:
    """The standard normal distribution function, accurate in the lower tail."""
    if is_symbol(x):
        return x.normal_cdf()
    return 0.5 * (x * -(0.5**0.5)).erfc()


def where(condition: Value, then: Value, otherwise: Value) -> Value:
    if is_symbol(condition):
        return condition.choose(then, otherwise)
    import torch

    if isinstance(then, torch.Tensor) or isinstance(otherwise, torch.Tensor):
        return torch.where(condition, then, otherwise)
    # Of two numbers torch.where would make float32, whatever the formula's precision.
    return torch.where(condition, condition.new_full((), then, dtype=torch.float64), otherwise)


def maximum(x: Value, floor: Value) -> Value:
    """max(x, floor). At a tie the gradient goes to `floor`; NaN in `x` stays NaN."""
    return where(x <= floor, floor, x)


def minimum(x: Value, ceiling: Value) -> Value:
    """min(x, ceiling). At a tie the gradient goes to `ceiling`; NaN in `x` stays NaN."""
    return where(x >= ceiling, ceiling, x)


def clip(x: Value, floor: Value, ceiling: Value) -> Value:
    return minimum(maximum(x, floor), ceiling)


def negative_part(x: Value) -> Value:
    """x where x <= 0, else 0: the argument for the lower branch of `where(x > 0, ...)`.

    Autograd also differentiates the branch not taken, where an overflow would become NaN.
    """
    return where(x > 0, 0, x)


def by_precision(single: Value, double: Value) -> Value:
    """`double`, but that kernels which compute in float32 take the cheaper `single`."""
    return double.in_float32(single) if is_symbol(double) else double


def polynomial(x: Value, coefficients: Sequence[Value]) -> Value:
    """The sum of coefficients[j] x^j, by Horner's rule."""
    total: Value = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
