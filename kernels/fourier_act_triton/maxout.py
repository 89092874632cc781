"""The largest of the pieces, and its gradient. NaN wins, and ties split the gradient evenly."""

import triton.language as tl

from fourier_act_triton.runtime import Kernel, convert, loop_bound
from fourier_act_triton.tiles import in_elements, indices, load, split


@Kernel
def maxout_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    outer: tl.int64,
    pieces: tl.int64,
    dim: tl.int64,
    inner_tiles: tl.int64,
    PLAN: tl.constexpr,
) -> None:
    """`result` is dx where there is a `grad`, and otherwise the output."""
    dim = in_elements(dim, PLAN)
    row_tile, inner_tile = split(tl.program_id(0).to(tl.int64), inner_tiles)
    row, column = indices(row_tile, PLAN.rows)[:, None], indices(inner_tile, PLAN.inner)[None, :]
    mask = (row < outer) & (column < dim)
    first = row * (dim * pieces) + column
    UNROLLED: tl.constexpr = PLAN.sizes[0]

    if grad is not None:
        upstream = load(grad + (row * dim + column), mask)
    largest = load(x + first, mask)
    ties = (largest == largest).to(largest.dtype)
    for piece in range(1, UNROLLED if UNROLLED > 0 else loop_bound(pieces)):
        candidate = load(x + (first + dim * piece), mask)
        ties = tl.where(candidate > largest, 1.0, tl.where(candidate == largest, ties + 1.0, ties))
        largest = tl.maximum(largest, candidate, tl.PropagateNan.ALL)

    if grad is None:
        tl.store(result + (row * dim + column), convert(largest, result.dtype.element_ty), mask)
    else:
        share = tl.where(largest == largest, upstream / ties, largest)
        for piece in range(UNROLLED if UNROLLED > 0 else loop_bound(pieces)):
            offset = first + dim * piece
            won = (load(x + offset, mask) == largest).to(largest.dtype)
            tl.store(result + offset, convert(share * won, result.dtype.element_ty), mask)
