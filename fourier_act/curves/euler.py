"""A function's Fourier coefficients on [-pi/omega, pi/omega], by Euler's formulas."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fourier_act.backends import use_backend
from fourier_act.contract import private
from fourier_act.contract.arguments import checked_integer
from fourier_act.contract.formulas.fourier import MAX_HARMONICS
from fourier_act.curves.curve import Array, checked_omega
from fourier_act.curves.targets import Target, callable_target, named_target

Function = str | Callable[[Any], Any]

# Errors, as a share of the function's typical size: sought in float64 and float32, and accepted.
_DOUBLE_ERROR, _SINGLE_ERROR, _WORST_ERROR = 1e-13, 1e-7, 1e-5
_PANELS, _MAX_SUBDIVISIONS = 32, 100
# Angles in (-pi, pi) that avoid round numbers, where a formula may have a removable singularity.
_PROBE = np.linspace(-3.1, 3.07, 24)


def fourier_coefficients(init: Function = "gelu", harmonics: int = 2, omega: float = 1.0) -> Tensor:
    """The coefficients a0, a1..aK, b1..bK of a function on [-pi/omega, pi/omega], in float64.

    `init` is the name of a fixed activation, or a callable on tensors, NumPy arrays or floats.
    "sine" is sin(omega x), so b1 = 1 at any omega.
    """
    harmonics = checked_integer("harmonics", harmonics, 1, MAX_HARMONICS)
    if not (isinstance(init, str) or callable(init)):
        raise TypeError(f"init must be the name of an activation or a callable, got {init!r}")
    return torch.tensor(expand(init, harmonics, checked_omega(omega)), device="cpu")


def first_harmonic(harmonics: int) -> Array:
    """The coefficients of sin(omega x)."""
    coefficients = np.zeros(2 * harmonics + 1)
    coefficients[harmonics + 1] = 1
    return coefficients


def expand(function: Function, harmonics: int, omega: float) -> Array:
    if isinstance(function, str):
        return _expand_named(function.lower(), harmonics, omega).copy()
    with _plain_evaluation():
        target, double = callable_target(function, _PROBE / omega)
        return _integrate(target, harmonics, omega, _DOUBLE_ERROR if double else _SINGLE_ERROR)


@lru_cache(maxsize=256)
def _expand_named(name: str, harmonics: int, omega: float) -> Array:
    if name == "sine":  # Its integrals would give the zeros only to rounding.
        return first_harmonic(harmonics)
    with _plain_evaluation():
        return _integrate(named_target(name, omega), harmonics, omega, _DOUBLE_ERROR)


@contextmanager
def _plain_evaluation() -> Iterator[None]:
    """Real numbers at full precision, whatever context the caller builds a model in."""
    with (
        private.without_dispatch_modes(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        use_backend("reference"),
        np.errstate(all="ignore"),
    ):
        yield


def _integrate(target: Target, harmonics: int, omega: float, error: float) -> Array:
    from scipy.integrate import cubature

    window = f"[{-math.pi / omega:.6g}, {math.pi / omega:.6g}]"
    orders = np.arange(1, harmonics + 1)

    def sample(angles: Array) -> Array:
        values = target(angles / omega)
        if not np.isfinite(values).all():
            where = np.isfinite(values).argmin()
            raise ValueError(
                f"init must be finite on {window}, got {values[where]} "
                f"at x = {angles[where] / omega:.6g}"
            )
        return values

    def integrands(angles: Array) -> Array:
        phases = angles * orders
        basis = np.hstack([np.full_like(angles, 0.5), np.cos(phases), np.sin(phases)])
        return np.asarray(sample(angles[:, 0])[:, None] * basis / math.pi)

    size = np.abs(sample(_PROBE)).mean()
    # One call for each panel: given `points`, cubature can neglect its worst region for good.
    panels = [
        cubature(
            integrands,
            [low],
            [high],
            rtol=error,
            atol=error * size / _PANELS,
            max_subdivisions=_MAX_SUBDIVISIONS,
        )
        for low, high in pairwise(_panel_edges(omega))
    ]
    coefficients: Array = np.sum([panel.estimate for panel in panels], axis=0)
    worst = np.sum([panel.error for panel in panels], axis=0).max()
    if not worst <= _WORST_ERROR * max(size, np.abs(coefficients).max()):
        raise ValueError(f"init must be integrable on {window}, but its integrals do not converge")
    return coefficients


def _panel_edges(omega: float) -> Array:
    """Evenly spaced angles, and those of x = ±1, ±4, ±16..., lest a wide window hide the bend."""
    even = np.linspace(0, math.pi, _PANELS // 2 + 1)
    near_zero = omega * 4.0 ** np.arange(20)
    edges = np.concatenate([even, near_zero[near_zero < even[1]]])
    return np.union1d(-edges, edges)
