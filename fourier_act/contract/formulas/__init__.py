"""Each functor in standard PyTorch operators, and what a call of it must look like."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fourier_act.catalogue.definition import FUNCTORS, NOISY
from fourier_act.contract.formulas import fourier, rational, residual
from fourier_act.contract.op import MAXOUT, ROWS_CENTERED, ROWS_SCALED, ROWS_UNCHANGED, Op


class Signature(NamedTuple):
    width: int  # columns of the parameter table
    constants: int
    rows: int = ROWS_UNCHANGED  # the row statistics that it can run with


def signature(op: Op) -> Signature:
    if op.functor == "fourier":
        return Signature(fourier.width(op.sizes), 1)
    if op.functor == residual.NAME:
        return Signature(residual.width(op.sizes), 2)
    if op.functor == "rational":
        return Signature(rational.width(op.sizes), 0, ROWS_SCALED)
    if op.sizes:
        raise ValueError(f"sizes must be empty for {op.functor}, got {op.sizes}")
    if op.functor == MAXOUT:
        return Signature(0, 0)
    if op.functor not in FUNCTORS:
        names = ["fourier", residual.NAME, "rational", MAXOUT, *FUNCTORS]
        raise ValueError(f"functor must be one of {', '.join(names)}, got {op.functor!r}")
    functor = FUNCTORS[op.functor]
    rows = ROWS_CENTERED if functor.definition.centering else ROWS_UNCHANGED
    return Signature(functor.width, len(functor.definition.constants), rows)


def is_noisy(op: Op) -> bool:
    return op.functor.endswith(NOISY)


def needs_seed(op: Op) -> bool:
    return op.dropout > 0 or op.functor.endswith(NOISY)


def evaluate(op: Op, x: Tensor, columns: Sequence[Tensor], noise: Tensor | None) -> Tensor:
    """The functor alone, on table columns that broadcast against x."""
    if op.functor == "fourier":
        return fourier.series(x, columns, op.sizes, op.constants[0])
    if op.functor == residual.NAME:
        series, base = residual.series(x, columns, op.sizes, op.constants[0]), residual.base_of(op)
        return series if base is None else evaluate(base, x, (), None) + series
    if op.functor == "rational":
        return rational.ratio(x, columns, op.sizes)
    if op.functor == MAXOUT:
        return x.amax(-2)
    functor = FUNCTORS[op.functor]
    if functor.noisy:
        columns = [*columns[:-1], columns[-1].detach()]
    constants = [x.new_ones(()) * constant for constant in op.constants]
    value: Tensor = functor.definition.formula(x, **functor.keywords(columns, constants, noise))
    return value
