"""A block's forward and backward pass, one tile of rows after another."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourier_act.backends import Backend
from fourier_act.contract.checks import check_operands
from fourier_act.contract.formulas.plain import column_sums
from fourier_act.contract.op import COMPUTE_DTYPE, Op, Wanted, advanced
from fourier_act.ops.blocks import tiles
from fourier_act.ops.blocks.products import input_gradient, linear, weight_gradient
from fourier_act.ops.blocks.tiles import as_rows

# (op, x, table, up, seed), as a backend's forward
FusedPass = Callable[..., Tensor]
# The two operands of the fused pass, or their gradients. A block without a gate has one.
Hidden = tuple[Any, Any]


class Operands(NamedTuple):
    """Of last(dropout(f(first(x); table) * up)), where `up` is given or is a projection of x.

    A projection without a weight is left out. The same fields hold the operands' gradients, and
    whether each is needed.
    """

    x: Any
    table: Any = None
    up: Any = None
    seed: Any = None
    first_weight: Any = None
    first_bias: Any = None
    up_weight: Any = None
    up_bias: Any = None
    last_weight: Any = None
    last_bias: Any = None


# As an operator's schema has them.
OPERANDS = [f"Tensor? {name}" for name in Operands._fields]


def checked(backend: Backend) -> FusedPass:
    def fused_pass(op: Op, x: Tensor, table: Any, up: Any, seed: Any) -> Tensor:
        check_operands(op, x, table, up)
        return backend.forward(op, x, table, up, seed)

    return fused_pass


def tile_rows(op: Op, operands: Operands, recompute: bool) -> int:
    """Only a whole block, whose activation treats all rows alike, has more than one tile."""
    x, weight = operands.x, operands.first_weight
    if weight is None or operands.last_weight is None:
        return 0
    rows = tiles.tile_rows(x, weight.shape[0], recompute)
    return rows if rows and treats_rows_alike(op, x, operands.table) else 0


def treats_rows_alike(op: Op, x: Tensor, table: Tensor | None) -> bool:
    return table is None or table.dim() == 1 or op.axis in (-1, x.dim() - 1)


def forward(
    fused_pass: FusedPass, op: Op, operands: Operands, rows: int, keep: bool = False
) -> tuple[Tensor, list[Hidden]]:
    """The output, and with `keep` what each tile gave the fused pass."""
    if not rows:
        output, hidden = _forward(fused_pass, op, operands, operands.x)
        return output, [hidden] if keep else []
    x, kept = as_rows(operands.x), []
    for tile_op, tile in _tiles(op, operands, len(x), rows):
        part, hidden = _forward(fused_pass, tile_op, operands, x[tile])
        if tile.start == 0:
            output = part.new_empty(*operands.x.shape[:-1], part.shape[-1])
        as_rows(output)[tile] = part
        if keep:
            kept.append(hidden)
        del hidden
    return output, kept


def _tiles(op: Op, operands: Operands, total: int, rows: int) -> Iterator[tuple[Op, slice]]:
    width = operands.last_weight.shape[1]
    for start in range(0, total, rows):
        yield advanced(op, start * width), slice(start, start + rows)


def _project(operands: Operands, x: Tensor) -> Hidden:
    if operands.first_weight is None:
        return x, operands.up
    hidden = linear(x, operands.first_weight, operands.first_bias)
    if operands.up_weight is None:
        return hidden, None
    return hidden, linear(x, operands.up_weight, operands.up_bias)


def _forward(fused_pass: FusedPass, op: Op, operands: Operands, x: Tensor) -> tuple[Tensor, Hidden]:
    hidden = _project(operands, x)
    value = fused_pass(op, hidden[0], operands.table, hidden[1], operands.seed)
    if operands.last_weight is None:
        return value, hidden
    return linear(value, operands.last_weight, operands.last_bias), hidden


class Kept(NamedTuple):
    """What forward kept of a tile, and the gradients that a higher derivative sends into that."""

    hidden: Hidden
    grads: Hidden


def backward(
    backend: Backend,
    op: Op,
    operands: Operands,
    rows: int,
    grad: Tensor,
    needs: Operands,
    kept: Sequence[Kept] = (),
) -> Operands:
    """The gradients. Whatever was not kept is projected again."""
    if not rows:
        return _backward(backend, op, operands, operands.x, grad, needs, kept[0] if kept else None)
    grads, x = as_rows(grad), None if operands.x is None else as_rows(operands.x)
    dx = grad.new_empty(*grad.shape[:-1], operands.first_weight.shape[1]) if needs.x else None
    totals: list[Any] = [None] * (len(Operands._fields) - 1)
    for index, (tile_op, tile) in enumerate(_tiles(op, operands, len(grads), rows)):
        x_tile, saved = None if x is None else x[tile], kept[index] if kept else None
        found = _backward(backend, tile_op, operands, x_tile, grads[tile], needs, saved)
        if dx is not None:
            as_rows(dx)[tile] = found.x
        totals = [_added(total, part) for total, part in zip(totals, found[1:], strict=True)]
        del found
    return Operands(dx, *totals)


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """In float32 at least. Autograd rounds the total once, to its parameter's dtype."""
    if part is None:
        return None
    return part.to(COMPUTE_DTYPE[part.dtype]) if total is None else total.add_(part)


def _backward(
    backend: Backend,
    op: Op,
    operands: Operands,
    x: Any,
    grad: Tensor,
    needs: Operands,
    kept: Kept | None,
) -> Operands:
    hidden, up = _project(operands, x) if kept is None else kept.hidden
    first_weight, up_weight, last_weight = operands[4::2]
    through_up = up_weight is not None and (needs.x or needs.up_weight or needs.up_bias)
    wanted = Wanted(
        dx=needs.x or needs.first_weight or needs.first_bias,
        dtable=needs.table,
        dup=needs.up or through_up,
        value=needs.last_weight,
        dx_sums=needs.first_bias,
        dup_sums=needs.up_bias,
    )
    upstream, grad = grad, as_rows(grad)
    if last_weight is not None:
        upstream = input_gradient(grad, last_weight).view(*hidden.shape[:-1], last_weight.shape[1])
    found = backend.backward(op, hidden, operands.table, up, operands.seed, upstream, wanted)
    dhidden, dtable, dup, value, dfirst_bias, dup_bias = found
    del found, upstream, hidden, up
    dlast = weight_gradient(grad, as_rows(value), last_weight) if value is not None else None
    del value

    if kept is not None:
        dhidden, dfirst_bias = _joined(dhidden, dfirst_bias, kept.grads[0])
        dup, dup_bias = _joined(dup, dup_bias, kept.grads[1])
    dx = dhidden if needs.x else None
    if dx is not None and first_weight is not None:
        total = input_gradient(as_rows(dx), first_weight)
        if up_weight is not None and dup is not None:
            total = input_gradient(as_rows(dup), up_weight, total)
        dx = total.view(*dx.shape[:-1], first_weight.shape[1])

    def by_weight(dy: Any, weight: Tensor, needed: bool) -> Tensor | None:
        return weight_gradient(as_rows(dy), as_rows(x), weight) if needed else None

    return Operands(
        x=dx,
        table=dtable,
        up=dup if needs.up else None,
        first_weight=by_weight(dhidden, first_weight, needs.first_weight),
        first_bias=dfirst_bias,
        up_weight=by_weight(dup, up_weight, needs.up_weight),
        up_bias=dup_bias,
        last_weight=dlast,
        last_bias=grad.sum(0, dtype=COMPUTE_DTYPE[grad.dtype]) if needs.last_bias else None,
    )


def _joined(grad: Any, sums: Tensor | None, other: Tensor | None) -> tuple[Any, Tensor | None]:
    """A hidden tensor's gradient and its column sums, with another gradient of it added."""
    if grad is None or other is None:
        return grad, sums
    grad = torch.add(grad, other)
    return grad, None if sums is None else column_sums(grad)
