"""Every fixed-form activation, written once.

Its derivatives, kernels, class, function and configuration keys all come from here.
"""

import math

from fourier_act.catalogue import primitives
from fourier_act.catalogue.definition import Centering, Constant, Learnable, Noise, activation
from fourier_act.catalogue.primitives import (
    Value,
    atan,
    by_precision,
    clip,
    cos,
    exp,
    expm1,
    is_symbol,
    log,
    log1p,
    low_exp,
    low_expm1,
    maximum,
    minimum,
    negative_part,
    normal_cdf,
    polynomial,
    precise_exp,
    sigmoid_slope,
    sin,
    where,
)

POSITIVE = Constant(1.0, above=0)
SMALLEST_NORMAL = 2.0**-126  # of float32
# Strict export cannot trace every function of `math`, so formulas call none.
_LOG_2_TO_THE_64 = 64 * math.log(2)


@activation("SiLU")
def silu(x: Value) -> Value:
    """x s(x). Sigmoid linear unit (Elfwing et al., 2018)."""
    return x * primitives.sigmoid(x)


@activation("GELU")
def gelu(x: Value) -> Value:
    """x Phi(x). Gaussian error linear unit (Hendrycks and Gimpel, 2016)."""
    return x * normal_cdf(x)


_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_tanh_slope(x: Value) -> Value:
    square = minimum(x * x, 900)  # The sigmoid is flat from there on, in float64 too.
    z = x * (_GELU_LINEAR + _GELU_CUBIC * square)
    return primitives.sigmoid(z) + sigmoid_slope(z) * x * (_GELU_LINEAR + 3 * _GELU_CUBIC * square)


@activation("GELUTanh", slope_formula=_gelu_tanh_slope)
def gelu_tanh(x: Value) -> Value:
    """x/2 (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3))). Tanh GELU (Hendrycks and Gimpel, 2016)."""
    inner = x if is_symbol(x) else clip(x, -30, 30)
    return x * primitives.sigmoid(inner * (_GELU_LINEAR + _GELU_CUBIC * (inner * inner)))


@activation("ReLU")
def relu(x: Value) -> Value:
    """max(x, 0). Rectified linear unit (Nair and Hinton, 2010)."""
    return maximum(x, 0)


@activation()
def sigmoid(x: Value) -> Value:
    """s(x) = 1 / (1 + e^-x). The logistic function."""
    return primitives.sigmoid(x)


@activation()
def tanh(x: Value) -> Value:
    """tanh x. The hyperbolic tangent."""
    return primitives.tanh(x)


@activation()
def arctan(x: Value) -> Value:
    """atan x. The inverse tangent."""
    return atan(x)


def _softsign_slope(x: Value) -> Value:
    return 1 / (1 + abs(x)) ** 2


@activation(slope_formula=_softsign_slope)
def softsign(x: Value) -> Value:
    """x / (1 + abs x). Softsign (Bergstra et al., 2009)."""
    return x / (1 + abs(x))


@activation(slope_formula=lambda x: 0.5 * _softsign_slope(x))
def elliott(x: Value) -> Value:
    """softsign(x)/2 + 1/2. Elliott's sigmoid (Elliott, 1993)."""
    return 0.5 * softsign.formula(x) + 0.5


@activation()
def identity(x: Value) -> Value:
    """x. No nonlinearity."""
    return x


# ln(1 + u) / u from 0 to 1, to 2e-7.
_LOG1P_RATIO = (
    1,
    -0.4999818,
    0.33284061,
    -0.24536847,
    0.17847146,
    -0.1090219,
    0.044985837,
    -0.0087787066,
)


@activation(slope_formula=primitives.sigmoid)
def softplus(x: Value) -> Value:
    """ln(1 + e^x). Softplus (Dugas et al., 2000)."""
    if not is_symbol(x):
        return maximum(x, 0) + log1p(exp(where(x <= 0, x, -x)))
    decay = low_exp(-abs(x))
    return maximum(x, 0) + by_precision(decay * polynomial(decay, _LOG1P_RATIO), log1p(decay))


def _mish_terms(x: Value) -> tuple[Value, Value]:
    """e^x and n, where tanh(softplus x) = n / (n + 2). From x = 21 on that is 1 in float64."""
    growth = low_exp(minimum(x, 21))
    return growth, growth * (growth + 2)


def _mish_slope(x: Value) -> Value:
    growth, n = _mish_terms(x)
    return (n + 4 * minimum(x, 21) * growth * (growth + 1) / (n + 2)) / (n + 2)


@activation(slope_formula=_mish_slope)
def mish(x: Value) -> Value:
    """x tanh(softplus x). Mish (Misra, 2019)."""
    _, n = _mish_terms(x)
    return x * (n / (n + 2))


@activation("LeakyReLU", slope=0.01)
def leaky_relu(x: Value, slope: Value) -> Value:
    """x if x > 0, else slope x. Leaky ReLU (Maas et al., 2013)."""
    return where(x > 0, x, slope * x)


@activation("ReLU6")
def relu6(x: Value) -> Value:
    """clip(x, 0, 6). ReLU6 (Krizhevsky, 2010)."""
    return clip(x, 0, 6)


@activation()
def hardswish(x: Value) -> Value:
    """x clip(x + 3, 0, 6) / 6. Hard swish (Howard et al., 2019)."""
    return where(x <= -3, 0, where(x >= 3, x, x * (x + 3) / 6))


@activation("PReLU", weight=Learnable(0.25, key="prelu_init"))
def prelu(x: Value, weight: Value) -> Value:
    """x if x > 0, else weight x. Parametric ReLU (He et al., 2015)."""
    return where(x > 0, x, weight * x)


@activation("AbsReLU", alpha=Centering(1.0))
def abs_relu(x: Value) -> Value:
    """max(x - alpha mean(x), 0). Average biased ReLU (Dubey and Chakraborty, 2021)."""
    return maximum(x, 0)


def _log1p_of_product(rate: Value, x: Value, near_zero: bool = True) -> Value:
    """ln(1 + rate x), also where the product overflows. A GPU pays for accuracy `near_zero`."""
    huge = rate * x > 1e37
    product = where(huge, 2.0**-64 * rate, rate) * x
    return (log1p(product) if near_zero else log(1 + product)) + where(huge, _LOG_2_TO_THE_64, 0)


def _nl_relu_slope(x: Value, beta: Value) -> Value:
    return where(x <= 0, 0, 1 / (x + 1 / beta))


@activation("NLReLU", beta=POSITIVE, slope_formula=_nl_relu_slope)
def nl_relu(x: Value, beta: Value) -> Value:
    """ln(1 + beta max(x, 0)). Natural-logarithm ReLU (Liu et al., 2019)."""
    return _log1p_of_product(beta, maximum(x, 0))


@activation("BReLU", bound=POSITIVE)
def brelu(x: Value, bound: Value) -> Value:
    """clip(x, 0, bound). Bounded ReLU (Liew et al., 2016)."""
    return clip(x, 0, bound)


@activation("VReLU")
def vrelu(x: Value) -> Value:
    """abs x. V-shaped ReLU (Hu, 2018)."""
    return abs(x)


@activation(a=1.0, b=POSITIVE, c=1.0, d=POSITIVE)
def hexpo(x: Value, a: Value, b: Value, c: Value, d: Value) -> Value:
    """-a (e^(-x/b) - 1) if x > 0, else c (e^(x/d) - 1). Hexpo (Kong and Takatsuka, 2017)."""
    return where(x > 0, -a, c) * low_expm1(x * where(x > 0, -1 / b, 1 / d))


@activation("PTanh", slope=0.25)
def ptanh(x: Value, slope: Value) -> Value:
    """tanh x if x > 0, else slope tanh x. Penalized tanh (Xu et al., 2016)."""
    return where(x > 0, 1, slope) * primitives.tanh(x)


@activation("DisReLU", delta=0.05)
def dis_relu(x: Value, delta: Value) -> Value:
    """max(x, -delta). Displaced ReLU (Macedo et al., 2019)."""
    return maximum(x, -delta)


@activation("LiSHT")
def lisht(x: Value) -> Value:
    """x tanh x. Linearly scaled hyperbolic tangent (Roy et al., 2019)."""
    return x * primitives.tanh(x)


@activation("ELU", alpha=1.0)
def elu(x: Value, alpha: Value) -> Value:
    """x if x > 0, else alpha (e^x - 1). Exponential linear unit (Clevert et al., 2015)."""
    return where(x > 0, x, alpha * low_expm1(negative_part(x)))


@activation("SELU")
def selu(x: Value) -> Value:
    """1.0507 elu(x) with alpha = 1.6733. Scaled ELU (Klambauer et al., 2017)."""
    return 1.0507009873554805 * elu.formula(x, 1.6732632423543772)


@activation("CELU", alpha=POSITIVE)
def celu(x: Value, alpha: Value) -> Value:
    """x if x > 0, else alpha (e^(x/alpha) - 1). Continuously differentiable ELU (Barron, 2017)."""
    return where(x > 0, x, alpha * low_expm1(negative_part(x) / alpha))


def _pelu_slopes(x: Value, alpha: Value, beta: Value) -> tuple[Value, Value, Value]:
    rate = 1 / maximum(beta, 0.1)
    z = x * rate
    slope = maximum(alpha, 0.1) * rate * where(x > 0, 1, low_exp(z))
    by_alpha = where(x > 0, z, low_expm1(z))
    return slope, where(alpha <= 0.1, 0, by_alpha), where(beta <= 0.1, 0, -rate) * (slope * x)


_PELU_START = Learnable(1.0, above=0.1)


@activation("PELU", alpha=_PELU_START, beta=_PELU_START, slope_formula=_pelu_slopes)
def pelu(x: Value, alpha: Value, beta: Value) -> Value:
    """(alpha/beta) x if x > 0, else alpha (e^(x/beta) - 1). PELU (Trottier et al., 2017)."""
    rate = 1 / maximum(beta, 0.1)
    return maximum(alpha, 0.1) * where(x > 0, x * rate, low_expm1(negative_part(x) * rate))


@activation("MPELU", alpha=Learnable(1.0), beta=Learnable(1.0))
def mpelu(x: Value, alpha: Value, beta: Value) -> Value:
    """x if x > 0, else alpha (e^(beta x) - 1). Multiple parametric ELU (Li et al., 2018)."""
    return where(x > 0, x, alpha * expm1(beta * negative_part(x)))


@activation("FELU", alpha=Learnable(1.0))
def felu(x: Value, alpha: Value) -> Value:
    """x if x > 0, else alpha (2^(x / ln 2) - 1). Fast ELU (Qiumei et al., 2019)."""
    return elu.formula(x, alpha)


def _normal_quantile(u: Value) -> Value:
    """The inverse of Phi over the range of a 16-bit draw, to 2e-04: a fit in -ln(4 u (1 - u))."""
    fit = (1.253837, 0.3250731, 0.02077019, -0.005985094, 0.0005936967, -2.82676e-05, 5.299484e-07)
    return (2 * u - 1) * polynomial(-log(4 * u * (1 - u)), fit)


@activation("EELU", alpha=Learnable(1.0), beta=Learnable(1.0), eps=Constant(0.1, at_least=0))
def eelu(x: Value, alpha: Value, beta: Value, eps: Value, noise: Noise | None) -> Value:
    """k x if x > 0, else alpha (e^(beta x) - 1). Elastic ELU (Kim et al., 2020).

    In evaluation k = 1. In training k = clip(N(1, sigma^2), 0, 2) for each element, with sigma
    drawn from U(0, eps) at each call.
    """
    k: Value = 1
    if noise is not None:
        k = clip(1 + eps * noise.per_call * _normal_quantile(noise.per_element), 0, 2)
    return where(x > 0, k * x, mpelu.formula(x, alpha, beta))


def _pdelu_terms(x: Value) -> tuple[Value, Value]:
    """w^9 and w^10 - 1, where w = max(1 + x/10, 0)."""
    floored = maximum(x, -10)
    w = 1 + 0.1 * floored
    # w^10 - 1 = (w^2 - 1) (1 + w^2 + w^4 + w^6 + w^8), in which nothing cancels near zero.
    first, pair = floored * (0.2 + 0.01 * floored), w**2 + w**4
    return w**9, first + first * (pair + pair * w**4)


def _pdelu_slope(x: Value, alpha: Value) -> Value:
    return where(x > 0, 1, alpha * _pdelu_terms(x)[0])


@activation("PDELU", alpha=Learnable(1.0), slope_formula=_pdelu_slope)
def pdelu(x: Value, alpha: Value) -> Value:
    """x if x > 0, else alpha (max(1 + x/10, 0)^10 - 1). Deformable ELU (Cheng et al., 2020)."""
    return where(x > 0, x, alpha * _pdelu_terms(negative_part(x))[1])


def _preu_slopes(x: Value, alpha: Value, beta: Value) -> tuple[Value, Value, Value]:
    lower = negative_part(x)
    decay = exp(beta * lower)
    bend = alpha * decay * lower
    return alpha * decay + beta * bend, decay * x, bend * x


@activation("PREU", alpha=Learnable(1.0), beta=Learnable(1.0), slope_formula=_preu_slopes)
def preu(x: Value, alpha: Value, beta: Value) -> Value:
    """alpha x if x > 0, else alpha x e^(beta x). Rectified exponential unit (Ying et al., 2019)."""
    z = beta * negative_part(x)
    if not is_symbol(x):
        # Autograd hands z the gradient alpha x e^z, which may be inf * 0. These branches drop it.
        z = where(x > 0, 0, maximum(z, -750))
    return alpha * (x * exp(z))


_SOFTEXP_FLOOR = 1e-6
_LOG_OF_FLOOR = math.log(_SOFTEXP_FLOOR)
_EXPM1_RATIO = tuple(1 / math.factorial(n + 1) for n in range(15))  # (e^z - 1) / z
_EXPM1_RATIO_SLOPE = tuple(n * term for n, term in enumerate(_EXPM1_RATIO))[1:]
_ATANH_RATIO = tuple(2 / (2 * n + 1) for n in range(9))  # 2 atanh(r) / r, in r^2


def _series(z: Value, coefficients: tuple[float, ...], float32_terms: int) -> Value:
    return by_precision(polynomial(z, coefficients[:float32_terms]), polynomial(z, coefficients))


class _SoftExp:
    """Both sides of softexp as g(z) / rate, where rate = abs alpha and z = rate * shifted."""

    def __init__(self, x: Value, alpha: Value) -> None:
        self.rising = alpha >= 0
        self.shifted = x + where(alpha < 0, alpha, 0)
        # A kernel could not divide by a subnormal rate, and autograd needs the slope at 0.
        size = where(self.rising, alpha, -alpha)
        self.rate = where(abs(alpha) < SMALLEST_NORMAL, 0, abs(alpha)) if is_symbol(x) else size
        self.z = self.rate * self.shifted
        self.floored = self.z < _SOFTEXP_FLOOR - 1
        # Here dividing by the rate cancels in the gradient, so a series takes over. In float32 it
        # reaches further on the falling side, where a GPU's logarithm is less exact.
        wider = abs(self.z - where(alpha < 0, 0.125, 0))
        self.near = by_precision(wider, abs(self.z) * where(alpha < 0, 2, 1)) < 0.5

    def curve(self, near_zero: bool = True) -> Value:
        logarithm = _log1p_of_product(self.rate, self.shifted, near_zero)
        falling = where(self.floored, _LOG_OF_FLOOR, logarithm)
        rising = expm1(self.z) if near_zero else exp(self.z) - 1
        return where(self.rising, rising, falling) / self.rate

    def curve_for_autograd(self) -> Value:
        """No branch that is not taken overflows, or divides by 0."""
        z = where(self.near, self.z, 0)
        falling = polynomial((z / (2 + z)) ** 2, _ATANH_RATIO) / (2 + z)
        series = self.shifted * where(self.rising, polynomial(z, _EXPM1_RATIO), falling)
        logarithm = _log1p_of_product(self.rate, where(self.floored, 0, self.shifted))
        falling = where(self.floored, _LOG_OF_FLOOR, logarithm)
        far = where(self.rising, expm1(where(self.rising, self.z, 0)), falling)
        return where(self.near, series, far / where(self.near, 1, self.rate))


def _softexp_slopes(x: Value, alpha: Value) -> tuple[Value, Value]:
    parts = _SoftExp(x, alpha)
    rising, shifted, z = parts.rising, parts.shifted, parts.z
    slope = where(rising, exp(z), where(parts.floored, 0, 1 / (1 + z)))
    # The curve's derivative in the rate. The series are the slopes of g(z) / z.
    r = z / (2 + z)
    tail = r * _series(r * r, _ATANH_RATIO[1:], 4)
    falling = -(slope + tail / (2 + z)) / (2 + z)
    series = where(rising, _series(z, _EXPM1_RATIO_SLOPE, 7), falling)
    direct = (shifted * slope - parts.curve(near_zero=False)) / parts.rate
    by_rate = where(parts.near, shifted * series * shifted, direct)
    return slope, where(rising, 1, slope) + where(rising, 1, -1) * by_rate


@activation("SoftExp", alpha=Learnable(0.0), slope_formula=_softexp_slopes)
def softexp(x: Value, alpha: Value) -> Value:
    """(e^(alpha x) - 1)/alpha + alpha. Soft exponential (Godfrey and Gashler, 2015).

    That is for alpha > 0. At 0 it is x, and below 0 it is
    -ln(max(1 - alpha (x + alpha), 1e-6)) / alpha.
    """
    parts = _SoftExp(x, alpha)
    if is_symbol(x):
        return where(abs(parts.z) < 1e-18, x + alpha, parts.curve() + maximum(alpha, 0))
    return parts.curve_for_autograd() + where(parts.rising, alpha, 0)


def _elish_slope(x: Value) -> Value:
    decay = low_exp(-abs(x))
    bell = decay / (1 + decay) ** 2
    return where(x > 0, 1 / (1 + decay) + x * bell, decay - 2 * bell)


@activation("ELiSH", slope_formula=_elish_slope)
def elish(x: Value) -> Value:
    """elu(x) s(x). Exponential linear sigmoid squashing (Basirat and Roth, 2018)."""
    lower = -abs(x) if is_symbol(x) else where(x > 0, -x, x)
    return where(x > 0, x, low_expm1(lower) * low_exp(lower)) / (1 + low_exp(lower))


@activation("HardELiSH")
def hardelish(x: Value) -> Value:
    """elu(x) clip((x + 1)/2, 0, 1). Hard ELiSH (Basirat and Roth, 2018)."""
    return elu.formula(x, 1) * (0.5 * clip(x, -1, 1) + 0.5)


def _swish_slopes(x: Value, beta: Value) -> tuple[Value, Value]:
    bell = x * sigmoid_slope(beta * x)
    return primitives.sigmoid(beta * x) + beta * bell, bell * x


@activation(beta=1.0, slope_formula=lambda x, beta: _swish_slopes(x, beta)[0])
def swish(x: Value, beta: Value) -> Value:
    """x s(beta x). Swish (Ramachandran et al., 2017)."""
    return x * primitives.sigmoid(beta * x)


@activation(beta=Learnable(1.0, key="swish_beta"), slope_formula=_swish_slopes)
def swish_trainable(x: Value, beta: Value) -> Value:
    """x s(beta x). Swish with a learned beta (Ramachandran et al., 2017)."""
    if is_symbol(x):
        return swish.formula(x, beta)
    # Autograd's slope s (1 - s) cancels on the upper side, and beta's gradient is x^2 times it.
    z = beta * x
    lower = primitives.sigmoid(where(z > 0, -z, z))
    return x * where(z > 0, 1 - lower, lower)


@activation("ReLU2", slope_formula=lambda x: 2 * maximum(x, 0))
def relu2(x: Value) -> Value:
    """max(x, 0)^2. Squared ReLU (So et al., 2021)."""
    return maximum(x, 0) ** 2


@activation("QuickGELU", slope_formula=lambda x: _swish_slopes(x, 1.702)[0])
def quick_gelu(x: Value) -> Value:
    """x s(1.702 x). Sigmoid GELU (Hendrycks and Gimpel, 2016)."""
    return swish.formula(x, 1.702)


@activation(slope_formula=lambda x: where(abs(x) < 3, 1 / 6, 0))
def hardsigmoid(x: Value) -> Value:
    """clip(x + 3, 0, 6) / 6. Hard sigmoid (Howard et al., 2019)."""
    return (clip(x, -3, 3) + 3) / 6


_SNAKE_GUARD = 1e-9


def _angle(x: Value, rate: Value) -> Value:
    """It stays finite. Out there, one ulp of x is countless turns."""
    return clip(rate * x, -3e38, 3e38)


def _snake_slopes(x: Value, alpha: Value) -> tuple[Value, Value]:
    angle = _angle(x, alpha)
    height, cosine = sin(angle) / (alpha + _SNAKE_GUARD), cos(angle)
    return 1 + (2 * alpha) * (height * cosine), height * (2 * x * cosine - height)


@activation(alpha=Learnable(1.0), slope_formula=_snake_slopes)
def snake(x: Value, alpha: Value) -> Value:
    """x + sin^2(alpha x) / (alpha + 1e-9). Snake (Ziyin et al., 2020)."""
    sine = sin(_angle(x, alpha))
    return x + sine / (alpha + _SNAKE_GUARD) * sine


def _snake_beta_slopes(x: Value, alpha: Value, beta: Value) -> tuple[Value, Value, Value]:
    rate, gain = precise_exp(alpha), 1 / (exp(beta) + _SNAKE_GUARD)
    angle = _angle(x, rate)
    ripple = (2 * rate * gain) * (sin(angle) * cos(angle))
    return 1 + ripple, ripple * x, -(exp(beta) * gain * gain) * sin(angle) ** 2


@activation(alpha=Learnable(0.0), beta=Learnable(0.0), slope_formula=_snake_beta_slopes)
def snake_beta(x: Value, alpha: Value, beta: Value) -> Value:
    """x + sin^2(e^alpha x) / (e^beta + 1e-9). SnakeBeta, of BigVGAN (Lee et al., 2023)."""
    return x + sin(_angle(x, precise_exp(alpha))) ** 2 / (exp(beta) + _SNAKE_GUARD)


def _star_relu_slopes(x: Value, scale: Value, bias: Value) -> tuple[Value, Value, Value]:
    return 2 * scale * maximum(x, 0), maximum(x, 0) ** 2, 1


@activation("StarReLU", scale=Learnable(1.0), bias=Learnable(0.0), slope_formula=_star_relu_slopes)
def star_relu(x: Value, scale: Value, bias: Value) -> Value:
    """scale max(x, 0)^2 + bias. StarReLU (Yu et al., 2022)."""
    positive = maximum(x, 0)
    return scale * positive * positive + bias


def _xielu_slopes(
    x: Value, alpha_p: Value, alpha_n: Value, beta: Value, eps: Value
) -> tuple[Value, Value, Value]:
    p, lean = softplus.formula(alpha_p), softplus.formula(alpha_n)
    lower, positive = minimum(negative_part(x), eps), maximum(x, 0)
    bend = where(x >= eps, 0, (beta + lean) * low_exp(lower))
    return (
        where(x > 0, 2 * p * x + beta, bend - lean),
        primitives.sigmoid(alpha_p) * positive * positive,
        where(x > 0, 0, primitives.sigmoid(alpha_n) * (low_expm1(lower) - x)),
    )


@activation(
    "XIELU",
    alpha_p=Learnable(math.log(math.expm1(0.8))),
    alpha_n=Learnable(math.log(math.expm1(0.3))),
    beta=0.5,
    eps=-1e-6,
    slope_formula=_xielu_slopes,
)
def xielu(x: Value, alpha_p: Value, alpha_n: Value, beta: Value, eps: Value) -> Value:
    """beta x + (p x^2 if x > 0, else n (e^min(x, eps) - 1 - x)). xIELU (Huang and Schlag, 2024).

    Here p = softplus(alpha_p) and n = beta + softplus(alpha_n), and both start at 0.8.
    """
    p, lean = softplus.formula(alpha_p), softplus.formula(alpha_n)
    positive = where(x > 0, x, 0)
    # beta x - n x would cancel where n is near beta.
    falling = (beta + lean) * low_expm1(minimum(negative_part(x), eps)) - lean * x
    return where(x > 0, (p * positive + beta) * positive, falling)


@activation("DyT", alpha=Learnable(0.5), weight=Learnable(1.0), bias=Learnable(0.0))
def dyt(x: Value, alpha: Value, weight: Value, bias: Value) -> Value:
    """weight tanh(alpha x) + bias. Dynamic tanh (Zhu et al., 2025)."""
    z = alpha * x
    bounded = primitives.tanh(z)
    if not is_symbol(x):
        # Autograd's slope 1 - tanh^2 cancels in the tails, and alpha's gradient is x times it.
        tail = 1 - 2 * primitives.sigmoid(-2 * abs(z))
        bounded = where(abs(z) < 1, bounded, where(z > 0, tail, -tail))
    return weight * bounded + bias
