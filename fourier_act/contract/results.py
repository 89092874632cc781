"""The layout of a call's results: dense, with the axes in the order that x has them in memory."""

from functools import lru_cache

import torch
from torch import Tensor

from fourier_act.contract.op import COMPUTE_DTYPE, MAXOUT, Gradients, Op, Wanted

Sizes = tuple[int, ...]


def memory_order(shape: Sizes, strides: Sizes) -> Sizes:
    """The axes from the largest stride to the smallest. Broadcast and unit axes stay in place."""
    movable = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis] != 0]
    order = list(range(len(shape)))
    # Counted and not sorted, because strides may be symbolic.
    for axis in movable:
        place = 0
        for other in movable:
            if strides[other] > strides[axis] or (other < axis and strides[other] == strides[axis]):
                place += 1
        order[movable[place]] = axis
    return tuple(order)


def dense_strides(shape: Sizes, order: Sizes) -> Sizes:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def _result_strides(shape: Sizes, strides: Sizes) -> Sizes:
    return dense_strides(shape, memory_order(shape, strides))


_remembered_strides = lru_cache(maxsize=1024)(_result_strides)


def empty_like(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return torch.empty_like(x)
    # A fake tensor's sizes may be symbolic, and cannot key a cache.
    find = _remembered_strides if type(x) is Tensor else _result_strides
    return torch.empty_strided(x.shape, find(x.shape, x.stride()), dtype=x.dtype, device=x.device)


def output_shape(op: Op, x: Tensor) -> Sizes:
    if op.functor == MAXOUT:
        return x.shape[:-2] + x.shape[-1:]
    return (*x.shape[:-1], x.shape[-1] // 2) if op.packed else x.shape


def _keeps_order(op: Op) -> bool:
    """A call that changes the shape has row-major results."""
    return not op.packed and op.functor != MAXOUT


def empty_output(op: Op, x: Tensor) -> Tensor:
    return empty_like(x) if _keeps_order(op) else x.new_empty(output_shape(op, x))


def empty_sums(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[-1], dtype=COMPUTE_DTYPE[x.dtype])


def empty_gradients(op: Op, x: Tensor, table: Tensor | None, wanted: Wanted) -> Gradients:
    dx, dtable, dup, value, dx_sums, dup_sums = wanted
    empty = empty_like if _keeps_order(op) else _empty_contiguous
    return Gradients(
        empty(x) if dx else None,
        _empty_contiguous(table) if dtable and table is not None else None,
        empty(x) if dup else None,
        empty_output(op, x) if value else None,
        empty_sums(x) if dx_sums else None,
        empty_sums(x) if dup_sums else None,
    )


def laid_out(op: Op, x: Tensor, table: Tensor | None, found: Gradients) -> Gradients:
    """Copies of gradients that were computed in another layout or dtype."""
    results = empty_gradients(op, x, table, Wanted(*[each is not None for each in found]))
    for result, values in zip(results, found, strict=True):
        if result is not None and values is not None:
            result.copy_(values)
    return results


def _empty_contiguous(like: Tensor) -> Tensor:
    # The first form is the quickest to call.
    return torch.empty_like(like) if like.is_contiguous() else like.new_empty(like.shape)
