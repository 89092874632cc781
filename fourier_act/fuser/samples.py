"""The points at which two forms of a formula are compared."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fourier_act.fuser.programs import Column, Computation

Form = Callable[[Tensor, Mapping[Column, Tensor]], Tensor]

# Each row of samples gives each column one of these. Their count is prime, so the columns differ.
_PARAMETERS = (0.8125, 1.4375, -0.625, 0.3125, 2.0, -1.75, 0.046875, 1.0, -0.15625, 5.5, -3.0)
# Beyond these, rounding x moves the slope of a sine, and a formula as written may overflow.
_SLOPES_UP_TO, _FINITE_UP_TO = 1e3, 16


class Outcome(NamedTuple):
    """At each point."""

    value: Tensor
    slopes: list[Tensor | None]  # in x, then in each column; None where autograd finds no path


class Samples:
    """Near zero, far from it, and on each number that the program has, where its kinks are."""

    def __init__(self, program: Computation) -> None:
        rows, as_float64 = len(_PARAMETERS), {"dtype": torch.float64}
        self.columns = {
            column: torch.tensor(
                [[_PARAMETERS[(j + row * (j % (rows - 1) + 1)) % rows]] for row in range(rows)],
                dtype=torch.float64,
            )
            for j, column in enumerate(program.columns())
        }
        numbers = torch.tensor(program.numbers(), dtype=torch.float64)
        own = torch.cat([numbers, 1 / numbers]).nan_to_num(0, 0, 0)
        far = torch.tensor(10.0, **as_float64) ** torch.arange(-8, 31)  # type: ignore[arg-type]
        shared = torch.cat([torch.arange(101) / 8, far, own, own * 0.999, own * 1.001])
        half = torch.cat([shared.expand(rows, -1), *self.columns.values()], 1)
        self.x = torch.cat([half, -half], 1)

    def outcome(self, form: Form, dtype: torch.dtype = torch.float64) -> Outcome:
        x = self.x.to(dtype, copy=True).requires_grad_()
        columns = {
            key: values.to(dtype).expand_as(x).clone().requires_grad_()
            for key, values in self.columns.items()
        }
        return outcome_of(form(x, columns), [x, *columns.values()])

    def keeps_guards(self, form: Form, original: Form, dtype: torch.dtype = torch.float64) -> bool:
        """Whether it gives the same wherever the original makes a number of infinity or NaN."""
        x = torch.tensor([-math.inf, math.inf, math.nan], dtype=dtype).repeat(len(self.x), 1)
        columns = {key: each.to(dtype).expand_as(x).clone() for key, each in self.columns.items()}
        found, expected = form(x, columns), original(x, columns)
        return bool((torch.isclose(found, expected, 1e-4, 1e-6) | ~expected.isfinite()).all())

    def agree(self, found: Outcome, exact: Outcome, floor: float = 1e-10) -> bool:
        """To less than float32 can tell, or to `floor` near zero. Overflows are excused."""
        size = self.x.abs()
        excused = ~exact.value.isfinite() & ((size > _FINITE_UP_TO) | ~found.value.isfinite())
        if not (_is_close(found.value, exact.value, floor) | excused).all():
            return False
        excused = ~exact.value.isfinite() | (size > _SLOPES_UP_TO)
        pairs = zip(filled(found), filled(exact), strict=True)
        return all((_is_close(a, b, floor) | excused | ~b.isfinite()).all() for a, b in pairs)


def outcome_of(value: Tensor, inputs: list[Tensor]) -> Outcome:
    if not value.requires_grad:
        return Outcome(value, [None] * len(inputs))
    slopes = torch.autograd.grad(value, inputs, torch.ones_like(value), allow_unused=True)
    return Outcome(value.detach(), list(slopes))


def filled(outcome: Outcome) -> list[Tensor]:
    """Its slopes, with zeros for those that it lacks."""
    return [torch.zeros_like(outcome.value) if s is None else s for s in outcome.slopes]


def _is_close(found: Tensor, exact: Tensor, floor: float) -> Tensor:
    scale = float(exact.nan_to_num(0, 0, 0).abs().max().clamp(1e-30, 1))
    return torch.isclose(found.to(exact.dtype), exact, rtol=1e-7, atol=floor * scale)
