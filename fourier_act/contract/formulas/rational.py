"""The rational function P / Q. Sizes: (degree of P, degree of Q, index into FORMS)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fourier_act.catalogue.primitives import polynomial

MAX_DEGREE = 16
# Up to this degree, no power of a float32 overflows float64.
MAX_UNSCALED_DEGREE = 7
# Nor does any power of an x up to this size.
NEAR = 2.0**16
# The forms of Q. Version D is form B with noisy coefficients.
FORMS = ("A", "B", "C", "N")


def width(sizes: tuple[int, ...]) -> int:
    if len(sizes) != 3 or not (
        1 <= min(sizes[:2]) <= max(sizes[:2]) <= MAX_DEGREE and 0 <= sizes[2] < len(FORMS)
    ):
        raise ValueError(f"sizes must be two degrees of 1 to {MAX_DEGREE} and a form, got {sizes}")
    return sizes[0] + 1 + sizes[1] + (FORMS[sizes[2]] == "C")


def _signed(x: Tensor, sign: Tensor) -> Tensor:
    """An abs made of this has slope +1 at zero, so that a coefficient there can leave it."""
    return torch.where(sign < 0, -x, x)


def _shrinkage(x: Tensor, far: Tensor, d: Sequence[Tensor]) -> Tensor:
    """1, or where x is far, the r for which r^n times Q's largest term is 1."""
    size = x.detach().abs().log()
    largest = torch.zeros_like(size)
    for k in range(1, len(d)):
        largest = torch.maximum(largest, d[k].detach().abs().log() + k * size)
    return torch.where(far, (largest / (1 - len(d))).exp(), 1)


def _scaled_polynomials(
    x: Tensor, p: Sequence[Tensor], d: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """P, the sum in Q, and 1, each times a factor that keeps a large Q from overflowing."""
    n, far = len(d) - 1, x.abs() > NEAR
    r = _shrinkage(x, far, d)
    u, weights = x * r, [r]
    for _ in range(n - 1):
        weights.insert(0, weights[0] * r)  # in the end, weights[k] is r^(n - k)

    def horner(coefficients: Sequence[Tensor]) -> Tensor:
        *lower, total = (c * weights[k] if k < n else c for k, c in enumerate(coefficients))
        for k in range(len(lower) - 1, -1, -1):
            factor = u if k < n else x
            # The gradient of a leading zero can be infinite, and must not make x's NaN.
            total = total * torch.where(far & (total == 0), factor.detach(), factor) + lower[k]
        return total

    return horner(p), horner(d), weights[0]


def ratio(x: Tensor, columns: Sequence[Tensor], sizes: tuple[int, ...]) -> Tensor:
    """In float64 where the device has it: in float32 the slope's terms can cancel too much."""
    dtype, m, form = x.dtype, sizes[0], FORMS[sizes[2]]
    if x.device.type != "mps":
        x, columns = x.double(), [column.double() for column in columns]
    p, d = columns[: m + 1], list(columns[m + 1 :])
    if form != "C":
        d.insert(0, torch.zeros_like(d[0]))
    if form == "A":
        d = [_signed(c, c * x if k % 2 else c) for k, c in enumerate(d)]
    one: Tensor | float
    if x.dtype == dtype or max(sizes[0], sizes[1]) > MAX_UNSCALED_DEGREE:
        top, inside, one = _scaled_polynomials(x, p, d)
    else:
        top, inside, one = polynomial(x, p), polynomial(x, d), 1.0
    if form in ("B", "C"):
        inside = _signed(inside, inside)
    return (top / (inside + (0.1 * one if form == "C" else one))).to(dtype)
