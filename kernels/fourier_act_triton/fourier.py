"""The Fourier series. Sizes: (K, whether omega is the table's last column).

Constants: omega and omega / pi.
"""

from functools import cache

import triton.language as tl

from fourier_act_triton.call import DeviceFunctor
from fourier_act_triton.primitives import PI, cos_sin_of_half_turns
from fourier_act_triton.runtime import device_function
from fourier_act_triton.sums import add

MAX_UNROLLED_HARMONICS = 4


@device_function
def _column(arguments: tl.tuple, j: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.load(arguments[0] + j) if PLAN.looped else arguments[0][j]


@device_function
def omega_of(arguments: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    return _column(arguments, PLAN.width - 1, PLAN) if PLAN.sizes[1] else arguments[1][0]


@device_function
def _first_harmonic(x: tl.tensor, arguments: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    if x.dtype.is_fp64():
        angle = x * omega_of(arguments, PLAN)
        point = tl.cos(angle), tl.sin(angle)
    elif PLAN.sizes[1]:
        # omega / pi is rounded once, which keeps the phase within two ulps of x.
        rate = omega_of(arguments, PLAN).to(tl.float64) * (1.0 / PI)
        point = cos_sin_of_half_turns(x * rate.to(tl.float32))
    else:
        point = cos_sin_of_half_turns(x * arguments[1][1])
    return point


@device_function
def value(x: tl.tensor, arguments: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """Horner's rule for the real part of the sum of (a_k - i b_k) z^k."""
    K: tl.constexpr = PLAN.sizes[0]
    cos, sin = _first_harmonic(x, arguments, PLAN)
    a = tl.broadcast_to(_column(arguments, K, PLAN), x.shape)
    b = tl.broadcast_to(_column(arguments, 2 * K, PLAN), x.shape)
    for k in (range if PLAN.looped else tl.static_range)(K - 1, 0, -1):
        a, b = (
            _column(arguments, k, PLAN) + a * cos + b * sin,
            _column(arguments, K + k, PLAN) + b * cos - a * sin,
        )
    return _column(arguments, 0, PLAN) + a * cos + b * sin


@device_function
def backward(
    x: tl.tensor, grad: tl.tensor, arguments: tl.tuple, sums: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """By angle addition. The Chebyshev recurrence is cheaper, and too inexact at K = 64."""
    K: tl.constexpr = PLAN.sizes[0]
    first_cos, first_sin = _first_harmonic(x, arguments, PLAN)
    cos, sin = first_cos, first_sin
    slope = tl.full(x.shape, 0.0, x.dtype)  # with respect to the angle
    for k in (range if PLAN.looped else tl.static_range)(1, K + 1):
        a, b = _column(arguments, k, PLAN), _column(arguments, K + k, PLAN)
        slope = slope + (b * k) * cos - (a * k) * sin
        if len(sums) > 0:
            sums = add(sums, k, grad * cos, PLAN)
            sums = add(sums, K + k, grad * sin, PLAN)
        cos, sin = cos * first_cos - sin * first_sin, sin * first_cos + cos * first_sin
    by_angle = grad * slope
    if len(sums) > 0:
        sums = add(sums, 0, grad, PLAN)
        if PLAN.sizes[1]:
            sums = add(sums, 2 * K + 1, by_angle * x, PLAN)
    return by_angle * omega_of(arguments, PLAN), sums


@cache
def functor(sizes: tuple[int, ...], width: int) -> DeviceFunctor:
    return DeviceFunctor(value, backward, width, sizes, looped=sizes[0] > MAX_UNROLLED_HARMONICS)
