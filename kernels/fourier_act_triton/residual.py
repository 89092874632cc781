"""A base activation plus a Fourier series. Sizes: the series', then a number for the base.

Constants: the series', then the base's.
"""

from dataclasses import replace
from functools import cache

import triton.language as tl

from fourier_act_triton import fourier
from fourier_act_triton.call import DeviceFunctor
from fourier_act_triton.fourier import backward as series_backward
from fourier_act_triton.fourier import omega_of
from fourier_act_triton.fourier import value as series_value
from fourier_act_triton.runtime import device_function


@device_function
def _in_range(x: tl.tensor, arguments: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """Where the angle is not finite the series is taken at 0, so that one of zeros adds nothing."""
    return tl.where(tl.abs(x * omega_of(arguments, PLAN)) < float("inf"), x, 0.0)


@device_function
def _value(x: tl.tensor, arguments: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    return series_value(_in_range(x, arguments, PLAN), arguments, PLAN)


@device_function
def _backward(
    x: tl.tensor, grad: tl.tensor, arguments: tl.tuple, sums: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    return series_backward(_in_range(x, arguments, PLAN), grad, arguments, sums, PLAN)


@cache
def functor(sizes: tuple[int, ...], width: int, base: DeviceFunctor | None) -> DeviceFunctor:
    series = fourier.functor(sizes, width)
    if base is None:
        return replace(series, value=_value, backward=_backward)
    base_value, base_backward = base.value, base.backward

    @device_function
    def value(x: tl.tensor, arguments: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
        return base_value(x, ((), arguments[1][2:]), PLAN) + _value(x, arguments, PLAN)

    @device_function
    def backward(
        x: tl.tensor, grad: tl.tensor, arguments: tl.tuple, sums: tl.tuple, PLAN: tl.constexpr
    ) -> tl.tuple:
        through_base, _ = base_backward(x, grad, ((), arguments[1][2:]), (), PLAN)
        through_series, sums = _backward(x, grad, arguments, sums, PLAN)
        return through_base + through_series, sums

    return replace(series, value=value, backward=backward)
