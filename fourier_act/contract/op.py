"""The vocabulary of the kernel contract (docs/kernels.md)."""

from typing import NamedTuple

import torch
from torch import Tensor

# The dtype that each input dtype is computed in. Parameter tables and sums have it too.
COMPUTE_DTYPE = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}

MAXOUT = "maxout"

# Values of Op.rows: what is done to each row (the last axis) before the functor sees it.
ROWS_UNCHANGED, ROWS_CENTERED, ROWS_SCALED = range(3)
SCALED_BOUND = 3.0


class Op(NamedTuple):
    """All of a call that is not a tensor. The native bindings read the fields by position."""

    functor: str
    sizes: tuple[int, ...] = ()
    constants: tuple[float, ...] = ()
    axis: int = -1
    rows: int = ROWS_UNCHANGED
    centering: float = 0.0
    dropout: float = 0.0


class Wanted(NamedTuple):
    """Which results of a backward pass to compute."""

    dx: bool = False
    dtable: bool = False
    dup: bool = False
    value: bool = False
    dx_sums: bool = False
    dup_sums: bool = False


class Gradients(NamedTuple):
    """The results of a backward pass; None where not wanted."""

    dx: Tensor | None = None
    dtable: Tensor | None = None
    dup: Tensor | None = None
    value: Tensor | None = None  # the forward output again
    dx_sums: Tensor | None = None  # dx summed over all axes but the last: a bias gradient
    dup_sums: Tensor | None = None


def _empty_contiguous(like: Tensor) -> Tensor:
    # The first form is the quickest to call.
    return torch.empty_like(like) if like.is_contiguous() else like.new_empty(like.shape)


def empty_output(op: Op, x: Tensor) -> Tensor:
    if op.functor == MAXOUT:
        return x.new_empty(x.shape[:-2] + x.shape[-1:])
    return _empty_contiguous(x)


def empty_gradients(x: Tensor, table: Tensor | None, wanted: Wanted) -> Gradients:
    dx, dtable, dup, value, dx_sums, dup_sums = wanted
    return Gradients(
        _empty_contiguous(x) if dx else None,
        _empty_contiguous(table) if dtable and table is not None else None,
        _empty_contiguous(x) if dup else None,
        _empty_contiguous(x) if value else None,
        x.new_empty(x.shape[-1], dtype=COMPUTE_DTYPE[x.dtype]) if dx_sums else None,
        x.new_empty(x.shape[-1], dtype=COMPUTE_DTYPE[x.dtype]) if dup_sums else None,
    )
