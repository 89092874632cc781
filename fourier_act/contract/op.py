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

# Values of Op.packed: x's last axis holds the gate and `up` side by side, in this order, or
# alternating, the gate first.
GATE_FIRST, GATE_LAST, INTERLEAVED = 1, 2, 3


class Op(NamedTuple):
    """All of a call that is not a tensor. The native bindings read the fields by position."""

    functor: str
    sizes: tuple[int, ...] = ()
    constants: tuple[float, ...] = ()
    axis: int = -1
    rows: int = ROWS_UNCHANGED
    centering: float = 0.0
    dropout: float = 0.0
    packed: int = 0
    first: int = 0  # the logical index of the first element, for random bits; a multiple of 8
    clamp: tuple[float, ...] = ()  # a gate's limits, as contract/clamp.py has them


IDENTITY = Op("identity")


def advanced(op: Op, elements: int) -> Op:
    """For a tile of rows, after this many elements of the whole."""
    return op._replace(axis=-1, first=op.first + elements)


def halves(packed: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gate and `up`."""
    if packed == INTERLEAVED:
        return x[..., ::2], x[..., 1::2]
    pieces = x.chunk(2, -1)
    return (pieces[0], pieces[1]) if packed == GATE_FIRST else (pieces[1], pieces[0])


def joined(packed: int, gate: Tensor, up: Tensor) -> Tensor:
    """The inverse of `halves`, row-major."""
    if packed == INTERLEAVED:
        return torch.stack([gate, up], -1).flatten(-2).contiguous()
    return torch.cat([gate, up] if packed == GATE_FIRST else [up, gate], -1).contiguous()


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
