"""The primitives that formulas call, and their slopes, in float32 and float64.

In float32 only exp2, the reciprocal and sqrt are the GPU's approximations, each within 2 ulps.
Its sine and tanh are too coarse, so those are polynomials. The compiler shares repeated steps.
"""

import triton.language as tl

from fourier_act_triton.runtime import device_function, fast_reciprocal

PI = tl.constexpr(3.141592653589793)
# Adding this rounds a float32 to a whole number, which the low bits of the sum then hold.
ROUNDER = tl.constexpr(1.5 * 2**23)


@device_function
def polynomial(x: tl.tensor, coefficients: tl.tuple) -> tl.tensor:
    """The sum of coefficients[j] x^j."""
    last: tl.constexpr = len(coefficients) - 1
    total = x * coefficients[last] + coefficients[last - 1]
    for j in tl.static_range(last - 2, -1, -1):
        total = total * x + coefficients[j]
    return total


@device_function
def where(condition: tl.tensor, then: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(condition, then, otherwise)


@device_function
def maximum(x: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(x <= floor, floor, x)


@device_function
def minimum(x: tl.tensor, ceiling: tl.tensor) -> tl.tensor:
    return tl.where(x >= ceiling, ceiling, x)


@device_function
def by_precision(single: tl.tensor, double: tl.tensor) -> tl.tensor:
    return double if double.dtype.is_fp64() else single


@device_function
def square(x: tl.tensor) -> tl.tensor:
    return x * x


@device_function
def reciprocal(x: tl.tensor) -> tl.tensor:
    return 1.0 / x if x.dtype.is_fp64() else fast_reciprocal(x)


@device_function
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@device_function
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@device_function
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x) if x.dtype.is_fp64() else tl.exp2(x * 1.4426950408889634)


@device_function
def expm1(x: tl.tensor) -> tl.tensor:
    growth = exp(x)
    if x.dtype.is_fp64():
        # Kahan's form: the logarithm has the same rounding error as the difference.
        small = tl.where(growth == 1.0, x, (growth - 1.0) * (x / tl.log(growth)))
    else:
        small = x * polynomial(x, (1.0, 0.5, 0.166662768, 0.0416661799, 0.00839555264, 0.00139666))
    return tl.where(tl.abs(x) < 0.5, small, growth - 1.0)


low_exp, low_expm1 = exp, expm1


@device_function
def _power_of_two(whole: tl.tensor) -> tl.tensor:
    return ((whole.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)


@device_function
def precise_exp(x: tl.tensor) -> tl.tensor:
    """To within an ulp. ln 2 is in two parts, of which the first has exact multiples."""
    if x.dtype.is_fp64():
        growth = tl.exp(x)
    else:
        bounded = tl.clamp(x, -104.0, 89.0, tl.PropagateNan.ALL)
        whole = (bounded * 1.4426950408889634 + ROUNDER) - ROUNDER
        r = (bounded - whole * 0.693359375) + whole * 2.12194440e-4
        tail = polynomial(r, (0.49999994, 0.166665211, 0.0416682623, 0.00836867187, 0.0013820966))
        # Two factors reach both the subnormal results and the largest.
        half = (whole * 0.5 + ROUNDER) - ROUNDER
        growth = (r * r * tail + r + 1.0) * _power_of_two(half) * _power_of_two(whole - half)
    return growth


@device_function
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@device_function
def log1p(x: tl.tensor) -> tl.tensor:
    total = x + 1.0
    # What rounding took from the sum. Above 1 it no longer matters.
    return tl.log(total) + tl.where(x < 1.0, x - (total - 1.0), 0.0)


@device_function
def _negate_if_odd(x: tl.tensor, parity: tl.tensor) -> tl.tensor:
    sign = parity.to(tl.uint32, bitcast=True) << 31
    return (x.to(tl.uint32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)


@device_function
def cos_sin_of_half_turns(turns: tl.tensor) -> tl.tuple:
    """Of the angle pi * turns, in float32. The point is on the unit circle at any finite angle."""
    rounded = turns + ROUNDER
    r = tl.clamp(turns - (rounded - ROUNDER), -0.5, 0.5, tl.PropagateNan.ALL)
    r2 = r * r
    cosine = polynomial(r2, (1.0, -4.93479538, 4.05845118, -1.33209383, 0.220080689))
    sine = polynomial(r2, (3.1415925, -5.16770697, 2.55003142, -0.59804517, 0.0772201568))
    return _negate_if_odd(cosine, rounded), sine * _negate_if_odd(r, rounded)


@device_function
def _cos_sin(x: tl.tensor) -> tl.tuple:
    """In float32. Rounding x / pi would cost as much as an ulp of x, so pi is in two parts."""
    rounded = x * (1.0 / PI) + ROUNDER
    whole = rounded - ROUNDER
    r = tl.clamp((x - whole * 3.140625) - whole * 9.67653590e-4, -2.0, 2.0, tl.PropagateNan.ALL)
    r2 = r * r
    cosine = polynomial(r2, (1.0, -0.5, 0.0416666567, -0.00138885842, 2.477005e-5, -2.62055607e-7))
    tail = polynomial(r2, (-0.166666597, 0.00833306834, -0.000198096546, 2.60572824e-6))
    return _negate_if_odd(cosine, rounded), _negate_if_odd(r * r2 * tail + r, rounded)


@device_function
def cos(x: tl.tensor) -> tl.tensor:
    return tl.cos(x) if x.dtype.is_fp64() else _cos_sin(x)[0]


@device_function
def sin(x: tl.tensor) -> tl.tensor:
    return tl.sin(x) if x.dtype.is_fp64() else _cos_sin(x)[1]


@device_function
def atan(x: tl.tensor) -> tl.tensor:
    steep = tl.abs(x) > 1.0
    t = tl.where(steep, reciprocal(tl.abs(x)), tl.abs(x))
    angle = t * polynomial(
        t * t,
        (1.0, -0.333323926, 0.199742138, -0.140413299,
         0.0996847898, -0.060203217, 0.0247341301, -0.00482255407),
    )  # fmt: skip
    if x.dtype.is_fp64():
        # Adding the tangent of the error cubes the error.
        cosine, sine = tl.cos(angle), tl.sin(angle)
        angle += (t * cosine - sine) / (cosine + t * sine)
    angle = tl.where(steep, 0.5 * PI - angle, angle)
    return tl.where(x < 0.0, -angle, angle)


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    decay = exp(-tl.abs(x))
    upper = reciprocal(decay + 1.0)
    return tl.where(x < 0.0, decay * upper, upper)


@device_function
def sigmoid_slope(x: tl.tensor) -> tl.tensor:
    decay = exp(-tl.abs(x))
    upper = reciprocal(decay + 1.0)
    return decay * upper * upper


@device_function
def tanh(x: tl.tensor) -> tl.tensor:
    less_one = expm1(tl.abs(x) * -2.0)
    negative = less_one * reciprocal(less_one + 2.0)
    return tl.where(x > 0.0, -negative, negative)


@device_function
def tanh_slope(x: tl.tensor) -> tl.tensor:
    decay = exp(tl.abs(x) * -2.0)
    return 4.0 * decay * square(reciprocal(decay + 1.0))


@device_function
def normal_pdf(x: tl.tensor) -> tl.tensor:
    return 0.3989422804014327 * exp(x * x * -0.5)


@device_function
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """The tail is e^(-x^2 / 2) times a smooth factor, which is fitted. 1 + erf would cancel."""
    if x.dtype.is_fp64():
        t = reciprocal(tl.abs(x) * 0.25 + 1.0)
        factor = polynomial(
            2.0 * t - 1.0,
            (0.18882128260393788, 0.15197416049297274, 0.09678435018555112, 0.0466304644899434,
             0.01509914372284383, 0.0018850472407764675, -0.0008699230936025637,
             -0.0004077046013979807, 3.3336090869307535e-05, 5.777363087424801e-05,
             -4.771044063780186e-07, -8.785682185583872e-06, 1.7915387047869368e-07,
             1.4785950202586915e-06, -1.5693555854244134e-07, -2.5272891055186513e-07,
             6.635897864914938e-08, 3.587518516939577e-08, -1.8871021986326752e-08,
             -1.818954841419871e-09, 2.944623145408513e-09, -5.494082731493367e-10),
        )  # fmt: skip
    else:
        t = reciprocal(tl.abs(x) * 0.3 + 1.0)
        factor = polynomial(
            t, (0.119667672, 0.117188446, 0.134232283, -0.00420798594, 0.208844975, -0.0757255331)
        )
    tail = exp(x * x * -0.5) * t * factor
    return tl.where(x > 0.0, 1.0 - tail, tail)
