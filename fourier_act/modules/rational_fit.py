"""The starting coefficients of a rational activation: a least-squares fit on [-3, 3].

The fit runs in t = x / 3, where all powers have one size. For a given Q the best P is a linear
problem, so the search is over Q alone (variable projection), from a few fixed starts.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import least_squares

from fourier_act.catalogue import CATALOGUE
from fourier_act.contract import private
from fourier_act.contract.op import SCALED_BOUND

Array: TypeAlias = NDArray[np.float64]

T = np.linspace(-1, 1, 241, dtype=np.float64)
# What a coefficient of 1 costs, as an RMS error. It keeps high degrees from cancelling in float32.
RIDGE = 3e-6
# The same for an odd term of Q, where it would buy little but a root just outside the range.
ODD_RIDGE = 3e-4
MAX_STEPS = 40
# The starting Qs are about 1 + (sharpness t)^2.
SHARPNESSES = (1.5, 6.0)


class Search(NamedTuple):
    """One form of Q, as a function of the variables that the optimiser moves."""

    evaluate: Callable[[Array], tuple[Array, Array]]  # Q on T, and its Jacobian
    starts: list[Array]
    bounds: tuple[Array | float, Array | float] = (-np.inf, np.inf)
    coefficients: Callable[[Array], Array] = np.asarray  # d, for powers of t
    # Where the target leaves a variable free, it is drawn to `anchor` with this weight.
    anchor: Array | float = 0.0
    pull: Array | float = RIDGE


def _powers(low: int, high: int) -> Array:
    return np.vander(T, high + 1, increasing=True)[:, low:].astype(np.float64)


def _even_start(degree: int, sharpness: float) -> Array:
    """The coefficients of t^1 to t^degree in a Q that rises on both sides."""
    d = np.zeros(degree)
    d[1::2] = sharpness**2 / 2 ** np.arange(degree // 2)
    return d


def _sum_of_magnitudes(degree: int) -> Search:
    """Form A. Signs do not matter, and a floor keeps each coefficient off the kink of abs."""
    basis = abs(_powers(1, degree))
    floor = np.minimum(1e-3 * SCALED_BOUND ** np.arange(1, degree + 1), 0.04 / degree)
    starts = [_even_start(degree, sharpness) + 0.1 for sharpness in SHARPNESSES]
    return Search(lambda d: (1 + basis @ d, basis), starts, (floor, np.inf))


def _magnitude_of_sum(degree: int, offset: float) -> Search:
    """Forms B and C, whose poor local minima call for more starts: even, lopsided and odd."""
    constant = offset != 1
    basis = _powers(0 if constant else 1, degree)

    def evaluate(d: Array) -> tuple[Array, Array]:
        total = basis @ d
        return offset + abs(total), basis * np.where(total < 0, -1, 1)[:, None]

    linear = np.eye(degree)[0]
    starts = [_even_start(degree, sharpness) for sharpness in SHARPNESSES]
    starts += [starts[0] - linear, 3 * linear]
    anchor = _even_start(degree, 0.3)  # not 0, which is the kink
    # With a negative even term the sum falls back to 0 outside the range. GELU's free fit does so
    # near x = 5, where it spikes and then changes sign.
    floor = np.where(anchor > 0, 0, -np.inf)
    pull = np.where(anchor > 0, RIDGE, ODD_RIDGE)
    if not constant:
        return Search(evaluate, starts, (floor, np.inf), anchor=anchor, pull=pull)
    # Form C can scale P and Q together. Unless the fit gains from another scale, Q(0) is 1.
    starts = [np.append(1 - offset, start) for start in starts] + [np.append(0.1, starts[-1])]
    pull = np.append(1e-3, pull)
    bounds = np.append(-np.inf, floor), np.inf
    return Search(evaluate, starts, bounds, anchor=np.append(1 - offset, anchor), pull=pull)


def _without_roots(degree: int) -> Search:
    """Form N, as a product of 1 + 2 r s t + (s t)^2 with abs r < 1: it has no real root.

    A polynomial of odd degree always has one, so an odd top coefficient starts at 0.
    """
    pairs = degree // 2

    def evaluate(variables: Array) -> tuple[Array, Array]:
        r, s = variables.reshape(2, pairs)
        t = T[:, None]
        factors = 1 + 2 * r * s * t + (s * t) ** 2
        q = factors.prod(1)
        slopes = np.hstack([2 * s * t / factors, 2 * t * (r + s * t) / factors])
        return q, q[:, None] * slopes

    def coefficients(variables: Array) -> Array:
        factors = [np.array([1, 2 * r * s, s * s]) for r, s in variables.reshape(2, pairs).T]
        product: Array = reduce(np.convolve, factors, np.ones(1))
        return np.append(product[1:], np.zeros(degree % 2))

    spread = 1 / np.arange(1, pairs + 1)
    starts = [np.append(np.zeros(pairs), sharpness * spread) for sharpness in SHARPNESSES]
    # Multiplied out, a factor amplifies rounding by (1 + r) / (1 - r). All together get e^6.
    r_limit = np.tanh(3 / max(pairs, 2))
    starts.append(np.append(r_limit * np.linspace(-0.6, 0.3, pairs), spread))
    s_floor = 0.05 / max(pairs, 1) ** 0.5  # keeps the top coefficient above 0 in float32
    bounds = np.repeat([-r_limit, s_floor], pairs), np.repeat([r_limit, np.inf], pairs)
    return Search(evaluate, starts, bounds, coefficients)


def _search(form: str, degree: int) -> Search:
    if form == "A":
        return _sum_of_magnitudes(degree)
    if form == "N":
        return _without_roots(degree)
    return _magnitude_of_sum(degree, 0.1 if form == "C" else 1.0)


class _Projection:
    """The best P for a Q, and how the remaining error moves with Q's variables."""

    def __init__(self, target: Array, degree: int, search: Search, variables: Array) -> None:
        q, q_slopes = search.evaluate(variables)
        weight = len(T) ** -0.5
        system = np.vstack([weight * _powers(0, degree) / q[:, None], RIDGE * np.eye(degree + 1)])
        wanted = np.append(weight * target, np.zeros(degree + 1))
        span, triangle = np.linalg.qr(system)
        self.numerator = np.linalg.solve(triangle, span.T @ wanted)
        fitted = system @ self.numerator
        slopes = np.zeros((len(wanted), len(variables)))
        slopes[: len(T)] = -(fitted[: len(T)] / q)[:, None] * q_slopes
        pull = search.pull * np.ones(len(variables))
        self.variables = variables.copy()
        self.errors = np.append(fitted - wanted, pull * (variables - search.anchor))
        self.jacobian = np.vstack([slopes - span @ (span.T @ slopes), np.diag(pull)])


def _descend(target: Array, degree: int, search: Search, start: Array) -> _Projection:
    latest = _Projection(target, degree, search, start)

    def at(variables: Array) -> _Projection:
        nonlocal latest
        if not np.array_equal(variables, latest.variables):
            latest = _Projection(target, degree, search, variables)
        return latest

    def errors(variables: Array) -> Array:
        return at(variables).errors

    def jacobian(variables: Array) -> Array:
        return at(variables).jacobian

    if not len(start):
        return latest
    found = least_squares(
        errors, start, jacobian, search.bounds, ftol=1e-5, gtol=1e-15, max_nfev=MAX_STEPS
    )
    return at(found.x)


@cache
def fit(
    name: str, constants: tuple[float, ...], degrees: tuple[int, int], form: str
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The coefficients of P and of Q that follow the named activation, given its constants."""
    with private.without_dispatch_modes():  # a model may be built of fake tensors
        target = CATALOGUE[name].formula(torch.from_numpy(SCALED_BOUND * T), *constants).numpy()
    return fit_values(target, degrees, form)


def fit_values(
    target: Array, degrees: tuple[int, int], form: str
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The same for any curve, given its values at 3 T."""
    search = _search(form, degrees[1])
    fits = [_descend(target, degrees[0], search, start) for start in search.starts]
    best = min(fits, key=lambda projection: float(projection.errors @ projection.errors))
    p, d = best.numerator, search.coefficients(best.variables)
    scale = SCALED_BOUND ** -np.arange(max(degrees) + 1.0)
    return tuple(p * scale[: len(p)]), tuple(d * scale[: degrees[1] + 1][-len(d) :])
