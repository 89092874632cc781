"""A target's Fourier fits at one omega, for every K: coefficients, samples and errors."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fourier_act.contract.formulas.fourier import MAX_HARMONICS
from fourier_act.curves.curve import Array
from fourier_act.curves.euler import Function, fourier_coefficients
from fourier_act.curves.targets import Target, callable_target, named_target
from fourier_act.modules.fourier import fourier

HARMONICS = MAX_HARMONICS
CORE = 2.0  # The second error is taken on [-CORE, CORE].
STEPS = 512  # samples in a period: 8 in each ripple of the last harmonic

_MIN_REACH, _MARGIN = 6.0, 1.25  # The picture shows [-6, 6], or more than the whole window.
_PANELS = 512  # in a period, or in a shorter interval
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(4)


@dataclass(frozen=True, eq=False)
class Fits:
    """`periods` and the errors have a row for each K. All samples are a period / STEPS apart."""

    half_window: float
    coefficients: Array  # at the largest K; a smaller K uses the first of them
    x: Array
    target: Array  # at x
    periods: Array  # across the window, without its right end
    window_errors: Array
    core_errors: Array


def fit(function: Function, omega: float) -> Fits:
    coefficients = fourier_coefficients(function, HARMONICS, omega).numpy()
    half_window = math.pi / omega
    step = 2 * half_window / STEPS
    count = math.ceil(max(_MIN_REACH, _MARGIN * half_window) / step)
    x = step * np.arange(-count, count + 1, dtype=np.float64)
    period = step * np.arange(-STEPS // 2, STEPS // 2, dtype=np.float64)
    target = _finite_target(function, omega, x)
    return Fits(
        half_window,
        coefficients,
        x,
        target(x),
        _partial_sums(period, coefficients, omega),
        _rms_errors(target, coefficients, omega, half_window),
        _rms_errors(target, coefficients, omega, CORE),
    )


def _finite_target(function: Function, omega: float, picture: Array) -> Target:
    def checked(x: Array) -> Array:
        with np.errstate(all="ignore"):
            values = target(x)
        if not np.isfinite(values).all():
            raise ValueError(f"it must be finite on [{picture[0]:.3g}, {picture[-1]:.3g}]")
        return values

    if isinstance(function, str):
        target = named_target(function.lower(), omega)
    else:
        # Inside the window, which is where the coefficients have shown that it can be called.
        target, _ = callable_target(function, np.linspace(-46.2, 45.4, 24) * np.diff(picture)[0])
    return checked


def _partial_sums(x: Array, coefficients: Array, omega: float) -> Array:
    points, (a0, a, b) = torch.from_numpy(x), np.split(coefficients, [1, HARMONICS + 1])
    truncated = (np.concatenate([a0, a[:k], b[:k]]) for k in range(1, HARMONICS + 1))
    return np.stack([fourier(points, torch.from_numpy(row), omega).numpy() for row in truncated])


def _rms_errors(target: Target, coefficients: Array, omega: float, reach: float) -> Array:
    """On [-reach, reach], by Gauss-Legendre panels that meet at 0, where most targets bend."""
    panels = _PANELS * max(1, round(reach * omega / math.pi))
    centres = 2 * np.arange(panels) + 1 - panels
    x = np.add.outer(centres, _NODES).ravel() * reach / panels
    squares = (_partial_sums(x, coefficients, omega) - target(x)) ** 2
    return np.asarray(np.average(squares, axis=1, weights=np.tile(_WEIGHTS, panels)) ** 0.5)
