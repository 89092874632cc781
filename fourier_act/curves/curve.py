"""A checked Fourier curve, apart from any module or device."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fourier_act.catalogue.definition import Constant
from fourier_act.contract.arguments import checked_argument
from fourier_act.contract.formulas.fourier import MAX_HARMONICS
from fourier_act.curves.limits import MAX_DEPTH, brief

Array = NDArray[np.float64]

_OMEGA = Constant(1.0, above=0)
_MAX_NUMBERS = 5_000_000  # more than K = 64 needs for 32,768 channels


def checked_omega(value: object, name: str = "omega") -> float:
    return checked_argument(name, value, _OMEGA)


def harmonics_of(name: str, shape: tuple[int, ...]) -> int:
    """K, for coefficients of this shape."""
    if len(shape) not in (1, 2) or shape[-1] % 2 == 0 or not 1 < shape[-1] <= 2 * MAX_HARMONICS + 1:
        raise ValueError(
            f"{name} must have shape (2K+1,) or (channels, 2K+1), with K from 1 to "
            f"{MAX_HARMONICS}, got shape {tuple(shape)}"
        )
    return shape[-1] // 2


def finite_array(name: str, values: Any) -> Array:
    """A float64 copy of a tensor, an array or nested lists of real, finite numbers."""
    if isinstance(values, Tensor):
        if values.is_meta:
            raise ValueError(f"{name} must hold numbers, got a tensor on the meta device")
        # A tensor whose strides are 0 has any shape in a few bytes.
        if math.prod(size or 1 for size in values.shape) > _MAX_NUMBERS:
            raise ValueError(
                f"{name} must hold at most {_MAX_NUMBERS:,} numbers, "
                f"got shape {tuple(values.shape)}"
            )
        values = values.tolist()
    # As objects, since NumPy would read True or "0.5" as a number.
    entries = np.array(values, dtype=object)
    if entries.ndim > MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} levels deep")
    for entry in {type(entry): entry for entry in entries.flat}.values():  # one of each type
        if isinstance(entry, list | tuple):
            raise ValueError(f"{name} must have rows of equal length")
        if isinstance(entry, bool) or not isinstance(entry, numbers.Real):
            raise TypeError(f"{name} must hold real numbers, got {brief(entry)}")
    try:
        array = entries.astype(np.float64)
    except OverflowError as error:
        raise ValueError(f"{name} must fit float64") from error
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")
    return array


class Base(NamedTuple):
    """The activation that a residual curve is added to."""

    name: str  # in the catalogue; else its class's name, or "" if nothing is known of it
    arguments: dict[str, float] | None  # its constants; None if the name cannot rebuild it


@dataclass(frozen=True, eq=False)
class Curve:
    """Coefficients in the order a0, a1..aK, b1..bK, with a row for each channel if it has any."""

    coefficients: Array
    omega: float
    axis: int = -1
    double: bool = False  # whether it was held in float64
    base: Base | None = None  # with one, the activation is base(x) + the series

    @classmethod
    def of(
        cls,
        coefficients: Any,
        omega: Any,
        axis: int = -1,
        double: bool = False,
        base: Base | None = None,
    ) -> "Curve":
        """The curve that a module's tensors stand for."""
        values = finite_array("coefficients", coefficients)
        harmonics = harmonics_of("coefficients", values.shape)
        frequency = single_number("omega", omega)
        if frequency < 0:  # A learned omega can cross zero. Sine is odd, so the curve is the same.
            values[..., harmonics + 1 :] *= -1
        double = double or (isinstance(coefficients, Tensor) and coefficients.itemsize == 8)
        return cls(values, checked_omega(abs(frequency)), axis, double, base)

    @property
    def harmonics(self) -> int:
        return int(self.coefficients.shape[-1]) // 2

    @property
    def names(self) -> list[str]:
        """Of the coefficients in a row."""
        return ["a0", *(f"{letter}{k}" for letter in "ab" for k in range(1, self.harmonics + 1))]

    @property
    def channels(self) -> int | None:
        return len(self.coefficients) if self.coefficients.ndim == 2 else None


def single_number(name: str, value: Any) -> float:
    values = finite_array(name, value)
    if values.size != 1:
        raise ValueError(f"{name} must be a single number, got shape {values.shape}")
    return float(values.item())


def join(a0: Any, a: Any, b: Any, keep_row: bool = False) -> Array:
    """The three parts side by side. A single row is a shared curve, unless `keep_row`."""
    constant, cosines, sines = finite_array("a0", a0), finite_array("a", a), finite_array("b", b)
    if cosines.ndim not in (1, 2) or cosines.shape != sines.shape or not cosines.size:
        raise ValueError(
            "a and b must both hold K numbers, or K for each channel, "
            f"got shapes {cosines.shape} and {sines.shape}"
        )
    cosines, sines = np.atleast_2d(cosines, sines)
    if constant.ndim > 1 or constant.size != len(cosines):
        raise ValueError(
            f"a0 must hold one number for each of the {len(cosines)} row(s) of a and b, "
            f"got shape {constant.shape}"
        )
    if cosines.shape[1] > MAX_HARMONICS:
        raise ValueError(f"K must be from 1 to {MAX_HARMONICS}, got {cosines.shape[1]}")
    rows = np.hstack([constant.reshape(-1, 1), cosines, sines])
    return rows if keep_row or len(rows) > 1 else rows.reshape(-1)
