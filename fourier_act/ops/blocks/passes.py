"""A block's forward and backward pass, one tile of rows after another."""

from typing import Any

import torch
from torch import Tensor

from fourier_act.contract.formulas.plain import column_sums
from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.ops.blocks.onednn import with_zero_rows
from fourier_act.ops.blocks.plan import Plan, Tile
from fourier_act.ops.blocks.products import SEED, TABLE, UP, Tensors, X

# The fused pass's two operands for each tile in turn, or their gradients. With no gate, each
# second one is None.
Hidden = list[Any]


def first_projections(plan: Plan, tensors: Tensors) -> Hidden:
    return [each for tile in plan.tiles for each in _projected(plan, tile, tensors)]


def forward(
    plan: Plan, tensors: Tensors, given: Tensors = (), kept: Hidden | None = None
) -> Tensor:
    """The output. The hidden tensors may be `given`, or be appended to `kept`."""
    for index, tile in enumerate(plan.tiles):
        hidden, up = given[2 * index : 2 * index + 2] or _projected(plan, tile, tensors)
        if kept is not None:
            kept += hidden, up
        seed = tensors[SEED] if plan.pass_draws else None
        part = plan.backend.forward(tile.op, hidden, tensors[TABLE], up, seed)
        del hidden, up
        if plan.last:
            part = plan.last.forward(tensors, part, tile.start, plan.add)
        if len(plan.tiles) == 1:
            return (part[: tile.stop] if tile.padding else part).view(*plan.output_shape)
        if not index:
            output = part.new_empty(plan.tiles[-1].stop, part.shape[1])
        output[tile.start : tile.stop] = part[: tile.stop - tile.start]
    return output.view(*plan.output_shape)


def _rows(plan: Plan, tile: Tile, tensor: Tensor, is_gradient: bool = False) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    if len(plan.tiles) > 1:
        rows = rows[tile.start : tile.stop]
    if not tile.padding:
        return rows
    if is_gradient:
        return with_zero_rows(rows, len(rows) + tile.padding)
    # At zeros, an activation could have an infinite slope, which a zero gradient turns into NaN.
    return torch.cat([rows, rows[-1:].expand(tile.padding, -1)])


def _projected(
    plan: Plan, tile: Tile, tensors: Tensors, x: Tensor | None = None
) -> tuple[Any, Any]:
    x = _rows(plan, tile, tensors[X]) if x is None else x
    if plan.first is None:
        return x, None if tensors[UP] is None else _rows(plan, tile, tensors[UP])
    hidden = plan.first.forward(tensors, x, tile.start, plan.add)
    return hidden, plan.up and plan.up.forward(tensors, x, tile.start, plan.add)


def backward(
    plan: Plan, tensors: Tensors, grad: Tensor, kept: Hidden, dkept: Tensors = ()
) -> list[Any]:
    """The gradients. Whatever was not kept is projected again, and `kept` is emptied on the way.

    `dkept` has the gradients that a higher derivative sends into the kept tensors.
    """
    needs = plan.call.needs
    for index, tile in enumerate(plan.tiles):
        dy = _rows(plan, tile, grad, is_gradient=True)
        grads = _backward(plan, tile, tensors, dy, kept, dkept[2 * index : 2 * index + 2])
        if len(plan.tiles) == 1:
            for at in X, UP:
                if (rows := grads[at]) is not None:
                    grads[at] = (rows[: tile.stop] if tile.padding else rows).view(*plan.shape)
            return grads
        if not index:
            totals: list[Any] = [grad.new_empty(plan.shape) if needs[X] else None]
            totals += [None] * (len(grads) - 1)
        if needs[X]:
            dx = totals[X].view(-1, plan.shape[-1])
            dx[tile.start : tile.stop] = grads[X][: tile.stop - tile.start]
        totals[1:] = map(_added, totals[1:], grads[1:])
        del grads
    return totals


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """In float32 at least. Autograd rounds the total once, to its parameter's dtype."""
    if part is None:
        return None
    return part.to(COMPUTE_DTYPE[part.dtype]) if total is None else total.add_(part)


def _backward(
    plan: Plan, tile: Tile, tensors: Tensors, dy: Tensor, kept: Hidden, dkept: Tensors
) -> list[Any]:
    """Of one tile. Each hidden-size tensor is let go as soon as it has had its last use."""
    first, last, add, needs = plan.first, plan.last, plan.add, plan.call.needs
    op, start, table = tile.op, tile.start, tensors[TABLE]
    seed = tensors[SEED] if plan.pass_draws else None
    grads: list[Any] = [None] * len(tensors)
    x: Any = None if tensors[X] is None else _rows(plan, tile, tensors[X])
    hidden, up = kept[:2] or _projected(plan, tile, tensors, x)
    del kept[:2]

    upstream = dy
    if last:
        dlows = last.terms and last.low_gradients(tensors, dy)
        if last.trains_a_matrix and not plan.wanted.value:
            # Under a checkpoint this step is the peak, so the value must go before the rest comes.
            value = plan.backend.forward(op, hidden, table, up, seed)
            last.put_matrix_gradients(grads, needs, tensors, value, dy, dlows, start)
            del value
        if needs[last.at + 1]:
            grads[last.at + 1] = dy.sum(0, dtype=COMPUTE_DTYPE[dy.dtype])
        upstream = last.input_gradient(tensors, dy, dlows, start, add)

    found = plan.backend.backward(op, hidden, table, up, seed, upstream, plan.wanted)
    dhidden, grads[TABLE], dup, rebuilt, hidden_sums, up_sums = found
    del found, upstream, hidden, up
    if last and rebuilt is not None:
        last.put_matrix_gradients(grads, needs, tensors, rebuilt, dy, dlows, start)
    del rebuilt
    if not first:
        grads[X], grads[UP] = dhidden, dup
        return grads

    extra, up_extra = dkept or (None, None)
    pairs = (first, dhidden, hidden_sums, extra), (plan.up, dup, up_sums, up_extra)
    for product, dout, sums, more in pairs:
        if product is None or dout is None:
            continue
        if more is not None:
            dout = dout + more
            sums = None if sums is None else column_sums(dout)
        grads[product.at + 1] = sums
        dlows = product.terms and product.low_gradients(tensors, dout)
        if needs[X]:
            grads[X] = product.input_gradient(tensors, dout, dlows, start, add, grads[X])
        if product.trains_a_matrix:
            product.put_matrix_gradients(grads, needs, tensors, x, dout, dlows, start)
    return grads
