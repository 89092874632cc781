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


IDENTITY = Op("identity")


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
