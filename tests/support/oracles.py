"""Each activation's published formula in float64, written apart from the code under test.

Nothing here imports fourier_act. A formula's keyword defaults are the activation's defaults.
"""

import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from support.dual import where


class Oracle(NamedTuple):
    formula: Callable
    known: tuple[float, float] | None  # f(-0.5) and f(0.75) at the defaults, to six places
    learnable: tuple[str, ...]
    kinks: tuple[float, ...]  # where, at the defaults, the first or second derivative jumps

    @property
    def defaults(self):
        arguments = inspect.signature(self.formula).parameters.values()
        return {a.name: a.default for a in arguments if a.default is not a.empty}


ORACLES = {}


def oracle(*known, learnable="", kinks=()):
    def register(formula):
        ORACLES[formula.__name__] = Oracle(formula, known or None, tuple(learnable.split()), kinks)
        return formula

    return register


def at_least(x, floor):
    return where(x > floor, x, floor)


def clip(x, floor, ceiling):
    return where(x < ceiling, at_least(x, floor), ceiling)


@oracle(-0.188770, 0.509384)
def silu(x):
    return x * expit(x)


@oracle(-0.154269, 0.580029)
def gelu(x):
    return x * ndtr(x)


@oracle(-0.154286, 0.579961)
def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@oracle(0, 0.75, kinks=(0,))
def relu(x):
    return at_least(x, 0)


@oracle(0.377541, 0.679179)
def sigmoid(x):
    return expit(x)


@oracle(-0.462117, 0.635149)
def tanh(x):
    return np.tanh(x)


@oracle(-0.463648, 0.643501)
def arctan(x):
    return np.arctan(x)


@oracle(-0.333333, 0.428571, kinks=(0,))
def softsign(x):
    return x / (1 + abs(x))


@oracle(0.333333, 0.714286, kinks=(0,))
def elliott(x):
    return softsign(x) / 2 + 1 / 2


@oracle(-0.5, 0.75)
def identity(x):
    return x


@oracle(0.474077, 1.136871)
def softplus(x):
    return np.logaddexp(0, x)


@oracle(-0.220744, 0.610018)
def mish(x):
    return x * np.tanh(softplus(x))


@oracle(-0.005, 0.75, kinks=(0,))
def leaky_relu(x, slope=0.01):
    return where(x > 0, x, slope * x)


@oracle(0, 0.75, kinks=(0, 6))
def relu6(x):
    return clip(x, 0, 6)


@oracle(-0.208333, 0.46875, kinks=(-3, 3))
def hardswish(x):
    return x * clip(x + 3, 0, 6) / 6


@oracle(-0.125, 0.75, learnable="weight", kinks=(0,))
def prelu(x, weight=0.25):
    return where(x > 0, x, weight * x)


@oracle(0, 0.625)
def abs_relu(x, alpha=1):
    """Of x less alpha times its row's mean, which `support.exact` takes."""
    return at_least(x, 0)


@oracle(0, 0.559616, kinks=(0,))
def nl_relu(x, beta=1):
    return np.log1p(beta * at_least(x, 0))


@oracle(0, 0.75, kinks=(0, 1))
def brelu(x, bound=1):
    return clip(x, 0, bound)


@oracle(0.5, 0.75, kinks=(0,))
def vrelu(x):
    return abs(x)


@oracle(-0.393469, 0.527633, kinks=(0,))
def hexpo(x, a=1, b=1, c=1, d=1):
    return where(x > 0, -a * np.expm1(-x / b), c * np.expm1(x / d))


@oracle(-0.115529, 0.635149, kinks=(0,))
def ptanh(x, slope=0.25):
    return where(x > 0, np.tanh(x), slope * np.tanh(x))


@oracle(-0.05, 0.75, kinks=(-0.05,))
def dis_relu(x, delta=0.05):
    return at_least(x, -delta)


@oracle(0.231059, 0.476362)
def lisht(x):
    return x * np.tanh(x)


@oracle(-0.393469, 0.75, kinks=(0,))
def elu(x, alpha=1):
    return where(x > 0, x, alpha * np.expm1(x))


@oracle(-0.691758, 0.788026, kinks=(0,))
def selu(x):
    return 1.0507009873554804934193349852946 * elu(x, 1.6732632423543772848170429916717)


@oracle(-0.393469, 0.75, kinks=(0,))
def celu(x, alpha=1):
    return where(x > 0, x, alpha * np.expm1(x / alpha))


@oracle(-0.393469, 0.75, learnable="alpha beta", kinks=(0,))
def pelu(x, alpha=1, beta=1):
    alpha, beta = at_least(alpha, 0.1), at_least(beta, 0.1)
    return where(x > 0, alpha / beta * x, alpha * np.expm1(x / beta))


@oracle(-0.393469, 0.75, learnable="alpha beta", kinks=(0,))
def mpelu(x, alpha=1, beta=1):
    return where(x > 0, x, alpha * np.expm1(beta * x))


@oracle(-0.393469, 0.75, learnable="alpha", kinks=(0,))
def felu(x, alpha=1):
    return where(x > 0, x, alpha * np.expm1(x))  # 2^(x / ln 2) is e^x


@oracle(-0.393469, 0.75, learnable="alpha beta", kinks=(0,))
def eelu(x, alpha=1, beta=1, eps=0.1, *, gain):
    return where(x > 0, gain * x, alpha * np.expm1(beta * x))


@oracle(-0.401263, 0.75, learnable="alpha", kinks=(0, -10))
def pdelu(x, alpha=1):
    return where(x > 0, x, alpha * where(x > -10, np.expm1(10 * np.log1p(x / 10)), -1))


@oracle(-0.303265, 0.75, learnable="alpha beta", kinks=(0,))
def preu(x, alpha=1, beta=1):
    return where(x > 0, alpha * x, alpha * x * np.exp(beta * x))


def _mean_over_unit_interval(integrand):
    nodes, weights = np.polynomial.legendre.leggauss(10)
    return sum(w / 2 * integrand((t + 1) / 2) for t, w in zip(nodes, weights, strict=True))


@oracle(-0.5, 0.75, learnable="alpha")
def softexp(x, alpha=0):
    """Where dividing by alpha would cancel, each quotient is written as an integral."""
    rise, fall = alpha * x, alpha * (x + alpha)
    rising = where(
        abs(rise) < 0.4,
        x * _mean_over_unit_interval(lambda t: np.exp(rise * t)),
        np.expm1(rise) / alpha,
    )
    falling = where(
        abs(fall) < 0.4,
        (x + alpha) * _mean_over_unit_interval(lambda t: 1 / (1 - fall * t)),
        -np.log(at_least(1 - fall, 1e-6)) / alpha,
    )
    return where(alpha < 0, falling, rising + alpha)


@oracle(-0.148551, 0.509384, kinks=(0,))
def elish(x):
    return elu(x) * expit(x)


@oracle(-0.098367, 0.65625, kinks=(-1, 0, 1))
def hardelish(x):
    return elu(x) * clip((x + 1) / 2, 0, 1)


@oracle(-0.188770, 0.509384)
def swish(x, beta=1):
    return x * expit(beta * x)


@oracle(-0.188770, 0.509384, learnable="beta")
def swish_trainable(x, beta=1):
    return x * expit(beta * x)


@oracle(0, 0.5625, kinks=(0,))
def relu2(x):
    return at_least(x, 0) ** 2


@oracle(-0.149612, 0.586390)
def quick_gelu(x):
    return x * expit(1.702 * x)


@oracle(0.416667, 0.625, kinks=(-3, 3))
def hardsigmoid(x):
    return clip(x + 3, 0, 6) / 6


@oracle(-0.270151, 1.214631, learnable="alpha")
def snake(x, alpha=1):
    return x + np.sin(alpha * x) ** 2 / (alpha + 1e-9)


@oracle(-0.270151, 1.214631, learnable="alpha beta")
def snake_beta(x, alpha=0, beta=0):
    return x + np.sin(np.exp(alpha) * x) ** 2 / (np.exp(beta) + 1e-9)


@oracle(0, 0.5625, learnable="scale bias", kinks=(0,))
def star_relu(x, scale=1, bias=0):
    return scale * relu2(x) + bias


# Their softplus is 0.8, and 0.8 less beta.
ALPHA_P, ALPHA_N = math.log(math.expm1(0.8)), math.log(math.expm1(0.3))


@oracle(-0.164775, 0.825, learnable="alpha_p alpha_n", kinks=(0, -1e-6))
def xielu(x, alpha_p=ALPHA_P, alpha_n=ALPHA_N, beta=0.5, eps=-1e-6):
    p, n = softplus(alpha_p), beta + softplus(alpha_n)
    return beta * x + where(x > 0, p * x**2, n * (np.expm1(where(x < eps, x, eps)) - x))


@oracle(-0.244919, 0.358357, learnable="alpha weight bias")
def dyt(x, alpha=0.5, weight=1, bias=0):
    return weight * np.tanh(alpha * x) + bias


@oracle(-0.479426, 0.681639)
def sine(x, omega=1):
    return np.sin(omega * x)


def maxout(projected, pieces):
    """The value, and each piece's share of the gradient."""
    maps = projected.reshape(*projected.shape[:-1], pieces, projected.shape[-1] // pieces)
    largest = maps.max(-2)
    winners = maps == largest[..., None, :]
    return largest, winners / winners.sum(-2, keepdims=True)


def raf_denominator(x, d, version):
    def magnitude(z):
        return where(z < 0, -z, z)

    terms = [c * x**k if k else c for k, c in enumerate(d, start=0 if version == "C" else 1)]
    if version == "A":
        return 1 + sum(map(magnitude, terms))
    if version == "N":
        return 1 + sum(terms)
    return (0.1 if version == "C" else 1) + magnitude(sum(terms))


@oracle(learnable="numerator denominator", kinks=(0,))
def raf(x, numerator, denominator, version="A"):
    p = sum(c * x**j if j else c for j, c in enumerate(numerator))
    return p / raf_denominator(x, denominator, version)


@oracle(learnable="coefficients")
def fourier(x, coefficients, omega=1):
    harmonics = len(coefficients) // 2
    turn = np.exp(1j * (omega * x))
    total = coefficients[0]
    for k in range(1, harmonics + 1):
        wave = turn**k  # k * omega * x would round, which shows at large x
        a, b = coefficients[k], coefficients[harmonics + k]
        total = total + (a * wave.map(np.real) + b * wave.map(np.imag))
    return total


def on_base(base, constants):
    """The oracle of a residual curve."""

    def formula(x, residual_coefficients, omega=1):
        return base.formula(x, **constants) + fourier(x, residual_coefficients, omega)

    return Oracle(formula, None, ("residual_coefficients",), base.kinks)
