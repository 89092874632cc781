"""What the CPU kernels compute for themselves: float64's functions, and rounding to 16 bits."""

import math

import mpmath
import pytest
import torch
from support.backends import each_set_of_kernels

import fourier_act as fa

pytestmark = pytest.mark.parametrize(
    "kernels",
    [each for each in each_set_of_kernels() if each.name == "cpu"],
    indirect=True,
    ids=str,
)


def spread(low, high, signs=(1, -1)):
    """Magnitudes from `low` to `high`, and most densely where activations are used."""
    sizes = torch.logspace(math.log10(low), math.log10(high), 150, dtype=torch.float64)
    sizes = torch.cat([sizes, 4 * torch.rand(150, dtype=torch.float64)])
    return torch.cat([sign * sizes for sign in signs])


def harmonic(*coefficients):
    return lambda x: fa.functional.fourier(x, x.new_tensor(coefficients))


# Each is an activation that does little but call one primitive.
FLOAT64 = {
    "exp": (fa.functional.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x)), (1e-300, 700)),
    "expm1": (fa.functional.elu, mpmath.expm1, (1e-300, 1e300, (-1,))),
    "log1p": (fa.functional.nl_relu, mpmath.log1p, (1e-300, 1e300, (1,))),
    "atan": (fa.functional.arctan, mpmath.atan, (1e-300, 1e300)),
    "cos": (harmonic(0, 1, 0), mpmath.cos, (1e-12, 1e12)),
    "sin": (harmonic(0, 0, 1), mpmath.sin, (1e-12, 1e12)),
    "normal_cdf": (fa.functional.gelu, lambda x: x * mpmath.ncdf(x), (1e-12, 37)),
}


@pytest.mark.parametrize("name", FLOAT64)
def test_float64_is_good_to_a_few_ulps(kernels, name):
    function, exact, domain = FLOAT64[name]
    x = spread(*domain)
    with mpmath.workdps(40):
        expected = x.new_tensor([float(exact(mpmath.mpf(each))) for each in x.tolist()])
    ulps = (function(x) / expected - 1).abs() / torch.finfo(x.dtype).eps
    # The normal tail is as inexact as the rounded square of x makes it.
    assert (ulps <= 4 + (x * x / 2 if name == "normal_cdf" else 0)).all(), ulps.max()


def test_float64_reaches_subnormal_results_and_limits(kernels):
    x = torch.tensor([-740, -800, -math.inf, math.inf, math.nan], dtype=torch.float64)
    expected = x.new_tensor([math.exp(-740), 0, 0, math.inf, math.nan])
    torch.testing.assert_close(fa.functional.softplus(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "arctan"])
def test_float32_reaches_the_limits_and_keeps_the_sign_of_zero(kernels, name):
    x = torch.tensor([-math.inf, math.inf, -0.0, 0.0]).repeat(20)
    found, expected = getattr(fa.functional, name)(x), getattr(torch, name)(x)
    assert torch.equal(found, expected)
    assert torch.equal(found.signbit(), expected.signbit())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("channels", [1, 64])
def test_16_bit_results_round_to_nearest_even(kernels, dtype, channels):
    """With x = -1, prelu's output is its float32 weight, negated and rounded."""
    high = torch.randint(0x3880, 0x4780, (64 - 8,)) << 16
    low = torch.tensor([0x8000, 0x7FFF, 0x8001, 0, 0x1000, 0x3000, 0xFFFF]).repeat(8)
    # The largest finite number, an infinity, and NaNs that a carry would turn into numbers.
    special = torch.tensor([0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, 0x7FC00001])
    weights = torch.cat([high | low, special, special - 2**31]).int().view(torch.float32)
    x = -torch.ones(4, 64, dtype=dtype)
    for weight in weights.split(channels):
        expected = (x.float() * weight).to(dtype)
        found = fa.functional.prelu(x, weight)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
