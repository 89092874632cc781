"""Plans how a kernel walks its operands, and copies only those that it cannot walk."""

from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

from torch import Tensor

from fourier_act.contract.formulas import needs_seed
from fourier_act.contract.op import MAXOUT, Op
from fourier_act.contract.results import Sizes, memory_order

# (outer, channels, inner, then the row strides of x, up and grad). A row is `channels * inner`
# adjacent elements. This is a bare tuple because one is made for most calls.
Layout = tuple[int, int, int, int, int, int]
Operands = tuple[Tensor, Tensor | None, Tensor | None]
# The shape and strides of the view that is copied in an operand's place.
Copy = tuple[Sizes, Sizes] | None

# Shorter strided rows are faster copied together than walked one by one.
MIN_STRIDED_ROW = 16


class Walk(NamedTuple):
    layout: Layout
    copies: tuple[Copy, ...]


def plan(
    op: Op, operands: Operands, axis: int | None, strided_rows: bool = False
) -> tuple[Layout, Operands] | None:
    """The layout of (x, up, grad) in x's order of axes, with channels on `axis` if one is given.

    None if the kernel needs x's axes in their logical order, and they are not. `strided_rows` says
    whether it can take row statistics along an axis that is not the innermost.
    """
    x, up, grad = operands
    if op.functor == MAXOUT:
        pieces, dim = x.shape[-2:]
        operands = x.contiguous(), None, None if grad is None else grad.contiguous()
        return (x.numel() // (pieces * dim), pieces, dim, pieces * dim, 0, dim), operands
    up_strides = None if up is None else up.stride()
    grad_strides = None if grad is None else grad.stride()
    walk = _walk(op, x.shape, (x.stride(), up_strides, grad_strides), axis, strided_rows)
    if walk is None:
        return None
    layout, copies = walk
    if copies:
        x = _copied(x, copies[0])
        up = None if up is None else _copied(up, copies[1])
        grad = None if grad is None else _copied(grad, copies[2])
    return layout, (x, up, grad)


def _copied(tensor: Tensor, copy: Copy) -> Tensor:
    return tensor if copy is None else tensor.as_strided(*copy).contiguous()


# Working it out costs more than a small call's kernel, and a model has few distinct layouts.
@lru_cache(maxsize=1024)
def _walk(
    op: Op,
    shape: Sizes,
    strides: tuple[Sizes, Sizes | None, Sizes | None],
    axis: int | None,
    strided_rows: bool,
) -> Walk | None:
    order, last = memory_order(shape, strides[0]), len(shape) - 1
    if needs_seed(op) and order != tuple(sorted(order)):
        return None  # Random bits go by the logical index.
    if op.rows and order[-1] != last:
        if not strided_rows:
            return None
        axis = last
    shape = tuple(shape[each] for each in order)
    ordered = [None if given is None else tuple(given[each] for each in order) for given in strides]

    if axis is not None:
        split = order.index(axis % len(shape))
    elif op.rows:
        split = last
    else:
        split = min(range(len(shape)), key=lambda each: _cost(shape, ordered, each), default=0)
    width, channels = prod(shape[split:]), 1 if axis is None else shape[split]
    copies, (x, up, grad) = zip(*[_as_rows(shape, each, split) for each in ordered], strict=True)
    layout = prod(shape[:split]), channels, width // channels, x, up, grad
    return Walk(layout, copies if any(copies) else ())


def _cost(shape: Sizes, strides: list[Sizes | None], split: int) -> int:
    """Of starting rows at this axis: the elements copied, and a share for each row."""
    copies = [_as_rows(shape, each, split)[0] for each in strides]
    copied = sum(prod(copy[0]) for copy in copies if copy)
    return copied + MIN_STRIDED_ROW * prod(shape[:split])


def _as_rows(shape: Sizes, strides: Sizes | None, split: int) -> tuple[Copy, int]:
    """What to copy so that rows start at axis `split`, and the rows' stride after that."""
    width = prod(shape[split:])
    if strides is None:
        return None, width
    between = _single_stride(shape[:split], strides[:split], width)
    if between is None or (width < MIN_STRIDED_ROW and between != width):
        return (shape, strides), width
    if _single_stride(shape[split:], strides[split:], 1) == 1:
        return None, between
    if between == 0:  # All rows are one, as in the gradient of a sum.
        return (shape[split:], strides[split:]), 0
    return (shape, strides), width


def _single_stride(shape: Sizes, strides: Sizes, default: int) -> int | None:
    """The one stride that walks these axes in order, if there is one."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    for (_, outer_stride), (size, stride) in pairwise(axes):
        if outer_stride != size * stride:
            return None
    return axes[-1][1] if axes else default
