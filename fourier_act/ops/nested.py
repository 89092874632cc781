"""A call on nested tensors, as calls on the dense tensors that they hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fourier_act.contract import private
from fourier_act.contract.op import MAXOUT, Op


def activate(
    on_dense: Callable[..., Tensor], op: Op, x: Tensor, table: Tensor | None, up: Tensor | None
) -> Tensor:
    if up is not None and not (isinstance(up, Tensor) and _nested_alike(x, up)):
        raise ValueError("up must be a nested tensor of the gate's layout and lengths")
    channel_axis = None
    if table is not None and table.dim() == 2:
        if not -x.dim() <= op.axis < x.dim() or op.axis % x.dim() == 0:
            raise ValueError(
                f"axis must be one of the axes after the first of a nested x of {x.dim()} "
                f"dimensions, got {op.axis}"
            )
        channel_axis = op.axis % x.dim()
        op = op._replace(axis=channel_axis - 1)
    if x.layout == torch.jagged:
        return _jagged(on_dense, op, x, table, up, channel_axis)
    pieces = x.unbind()
    gates = [None] * len(pieces) if up is None else up.unbind()
    outputs = [on_dense(op, piece, table, gate) for piece, gate in zip(pieces, gates, strict=True)]
    return torch.nested.as_nested_tensor(outputs, x.dtype, x.device)


def split_last_axis(x: Tensor, parts: int, size: int) -> Tensor:
    """torch.unflatten, which the strided layout lacks. To its reshape, -1 means unchanged."""
    if isinstance(x, Tensor) and x.is_nested and x.layout == torch.strided:
        return x.reshape(x.size(0), *[-1] * (x.dim() - 2), parts, size)
    return torch.unflatten(x, -1, (parts, size))


def _nested_alike(x: Tensor, up: Tensor) -> bool:
    if not up.is_nested or up.layout != x.layout:
        return False
    return up.shape == x.shape if x.layout == torch.jagged else up.size(0) == x.size(0)


def _jagged(
    on_dense: Callable[..., Tensor],
    op: Op,
    x: Any,
    table: Tensor | None,
    up: Tensor | None,
    channel_axis: int | None,
) -> Tensor:
    """One call, on the values of all the sequences."""
    ragged, shortest, longest = private.jagged_details(x)
    rows = ragged == x.dim() - 1 and op.rows
    if ragged == channel_axis or rows or (op.functor == MAXOUT and ragged >= x.dim() - 2):
        raise ValueError(
            f"x must not be ragged on axis {ragged}, where {op.functor} has its channels or rows"
        )
    values = on_dense(op, x.values(), table, None if up is None else up.values())
    return torch.nested.nested_tensor_from_jagged(
        values, x.offsets(), x.lengths(), ragged, shortest, longest
    )
