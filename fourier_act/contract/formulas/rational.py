"""The rational function P / Q. Sizes: (degree of P, degree of Q, index into FORMS)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fourier_act.catalogue.primitives import polynomial

MAX_DEGREE = 16
# 65504^7 is the last power to fit float32. Higher degrees are evaluated in float64.
MAX_FLOAT32_DEGREE = 7
# The forms of Q. Version D is form B with noisy coefficients.
FORMS = ("A", "B", "C", "N")


def width(sizes: tuple[int, ...]) -> int:
    if len(sizes) != 3 or not (
        1 <= min(sizes[:2]) <= max(sizes[:2]) <= MAX_DEGREE and 0 <= sizes[2] < len(FORMS)
    ):
        raise ValueError(f"sizes must be two degrees of 1 to {MAX_DEGREE} and a form, got {sizes}")
    return sizes[0] + 1 + sizes[1] + (FORMS[sizes[2]] == "C")


def _magnitude(x: Tensor) -> Tensor:
    """abs, with slope +1 at zero so that a coefficient there can leave it."""
    return torch.where(x < 0, -x, x)


def ratio(x: Tensor, columns: Sequence[Tensor], sizes: tuple[int, ...]) -> Tensor:
    dtype = x.dtype
    if max(sizes[0], sizes[1]) > MAX_FLOAT32_DEGREE and x.device.type != "mps":
        x, columns = x.double(), [column.double() for column in columns]
    numerator, d = columns[: sizes[0] + 1], columns[sizes[0] + 1 :]
    form = FORMS[sizes[2]]
    if form == "A":
        denominator = 1 + sum(_magnitude(term * x ** (k + 1)) for k, term in enumerate(d))
    elif form == "B":
        denominator = 1 + _magnitude(x * polynomial(x, d))
    elif form == "C":
        denominator = 0.1 + _magnitude(polynomial(x, d))
    else:
        denominator = 1 + x * polynomial(x, d)
    value: Tensor = polynomial(x, numerator) / denominator
    return value.to(dtype)
