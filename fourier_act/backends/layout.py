"""Plans how a kernel walks its operands, and copies only those that it cannot walk."""

from functools import lru_cache
from itertools import pairwise
from math import prod

from torch import Tensor

from fourier_act.contract.op import MAXOUT, Op

# (outer, channels, inner, then the row strides of x, up and grad). A row is `channels * inner`
# adjacent elements. This is a bare tuple because one is made for every call.
Layout = tuple[int, int, int, int, int, int]
Operands = tuple[Tensor, Tensor | None, Tensor | None]
Sizes = tuple[int, ...]

# Shorter strided rows are faster copied together than walked one by one.
MIN_STRIDED_ROW = 16


def plan(op: Op, operands: Operands, axis: int | None) -> tuple[Layout, Operands]:
    """The layout of (x, up, grad), with channels on `axis` if one is given."""
    x, up, grad = operands
    if op.functor == MAXOUT:
        pieces, dim = x.shape[-2:]
        operands = x.contiguous(), None, None if grad is None else grad.contiguous()
        return (x.numel() // (pieces * dim), pieces, dim, pieces * dim, 0, dim), operands
    dense = (
        x.is_contiguous()
        and (up is None or up.is_contiguous())
        and (grad is None or grad.is_contiguous())
    )
    if dense and axis is None and not op.rows:
        size = x.numel()
        return (1, 1, size, size, size, size), operands

    split = axis if axis is not None else -1 if op.rows else None
    strides = (
        x.stride(),
        None if up is None else up.stride(),
        None if grad is None else grad.stride(),
    )
    layout, split, copied = _arrangement(x.shape, strides, split, axis is not None)
    if not dense:
        x = _copy(x, copied[0], split)
        up = None if up is None else _copy(up, copied[1], split)
        grad = None if grad is None else _copy(grad, copied[2], split)
    return layout, (x, up, grad)


def _copy(tensor: Tensor, elements: int, split: int) -> Tensor:
    if not elements:
        return tensor
    if elements == tensor.numel():
        return tensor.contiguous()
    # All rows are one, as in the gradient of a sum.
    row = tensor.as_strided(tensor.shape[split:], tensor.stride()[split:])
    return row.contiguous().expand(tensor.shape)


# Working it out costs more than a small call's kernel, and a model has few distinct layouts.
@lru_cache(maxsize=1024)
def _arrangement(
    shape: Sizes, strides: tuple[Sizes | None, ...], split: int | None, channelwise: bool
) -> tuple[Layout, int, Sizes]:
    """The layout, the axis that its rows start at, and the elements to copy of each operand."""
    if split is None:
        split = min(range(len(shape)), key=lambda split: _cost(shape, strides, split))
    split %= len(shape)
    width, channels = prod(shape[split:]), shape[split] if channelwise else 1
    copied, (x, up, grad) = zip(*[_as_rows(shape, each, split) for each in strides], strict=True)
    return (prod(shape[:split]), channels, width // channels, x, up, grad), split, copied


def _cost(shape: Sizes, strides: tuple[Sizes | None, ...], split: int) -> int:
    """Of starting rows at this axis: the elements copied, and a share for each row."""
    copied = sum(_as_rows(shape, each, split)[0] for each in strides)
    return copied + MIN_STRIDED_ROW * prod(shape[:split])


def _as_rows(shape: Sizes, strides: Sizes | None, split: int) -> tuple[int, int]:
    """The elements to copy so that rows start at axis `split`, and the rows' stride after that."""
    width = prod(shape[split:])
    if strides is None:
        return 0, width
    between = _single_stride(shape[:split], strides[:split], width)
    if between is None or (width < MIN_STRIDED_ROW and between != width):
        return prod(shape), width
    if _single_stride(shape[split:], strides[split:], 1) == 1:
        return 0, between
    return (width, 0) if between == 0 else (prod(shape), width)


def _single_stride(shape: Sizes, strides: Sizes, default: int) -> int | None:
    """The one stride that walks these axes in order, if there is one."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    for (_, outer_stride), (size, stride) in pairwise(axes):
        if outer_stride != size * stride:
            return None
    return axes[-1][1] if axes else default
