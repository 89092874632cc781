"""All that is decided once for a kind of block call. It holds no tensor and no module."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourier_act.backends import Backend
from fourier_act.backends.kernel_backend import KernelBackend
from fourier_act.contract.checks import check_floating, check_operands
from fourier_act.contract.formulas import needs_seed
from fourier_act.contract.op import COMPUTE_DTYPE, Op, Wanted, advanced
from fourier_act.ops.blocks import onednn
from fourier_act.ops.blocks.products import (
    SEED,
    TABLE,
    UP,
    WEIGHTS,
    Add,
    Product,
    Tensors,
    Terms,
    X,
)
from fourier_act.ops.blocks.tiles import tile_rows

# The terms of the first projection, of `up`'s and of the last. None stands for no such projection.
Form = tuple[Terms | None, Terms | None, Terms | None]


class Tile(NamedTuple):
    op: Op
    start: int
    stop: int
    padding: int  # rows that are added for oneDNN, and dropped from each result


class BlockCall(NamedTuple):
    """What a caller asks of a block, apart from its tensors."""

    op: Op
    form: Form
    needs: tuple[bool, ...]  # whether each tensor needs a gradient; empty under no_grad
    recompute: bool
    is_hooked: bool  # whether there are saved-tensor hooks, as under a checkpoint


@dataclass(slots=True)
class Plan:
    """Of last(dropout(f(first(x); table) * up)), where `up` is given or is a projection of x."""

    call: BlockCall
    backend: Backend
    add: Add
    first: Product | None
    up: Product | None
    last: Product | None
    tiles: list[Tile]
    shape: tuple[int, ...]  # of x
    output_shape: tuple[int, ...]
    dtypes: list[Any]  # of the tensors, and then of the hidden ones
    draws: bool  # whether it needs a seed, for the fused pass or for a term
    pass_draws: bool
    keeps_hidden: bool
    unsaved: list[int]  # the tensors that backward has no use for
    wanted: Wanted  # of the fused pass
    trains_last_alone: bool
    saves_first: bool  # It finishes its forward pass only after autograd has saved.
    is_sealed: bool = False


def products_of(form: Form, needs: Tensors = (), takes_onednn: bool = False) -> list[Any]:
    products: list[Product | None] = []
    at = WEIGHTS
    for terms in form:
        if terms is None:
            products.append(None)
            continue
        end = at + 2 + 2 * len(terms)
        placed = tuple((at + 2 + 2 * index, *term) for index, term in enumerate(terms))
        trains_a_matrix = any((*needs[at : at + 1], *needs[at + 2 : end]))
        products.append(Product(at, placed, takes_onednn, trains_a_matrix))
        at = end
    return products


def check_input(x: Tensor, weight: Tensor) -> None:
    check_floating("x", x)
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x must have {weight.shape[1]} channels on its last axis, got shape {tuple(x.shape)}"
        )
    if x.device != weight.device:
        raise ValueError(f"x must be on the block's device, {weight.device}, got {x.device}")


def make_plan(backend: Backend, call: BlockCall, tensors: Tensors, may_tile: bool = True) -> Plan:
    """It checks the call too. The tensors have the dtypes that they are multiplied in."""
    x, table, needs = tensors[X], tensors[TABLE], call.needs or (False,) * len(tensors)
    takes_onednn = onednn.suits(x, tensors[WEIGHTS])
    first, up, last = products_of(call.form, needs, takes_onednn)
    if first:
        check_input(x, tensors[first.at])
    width = tensors[first.at].shape[0] if first else x.shape[-1]
    _check_fused_pass(call.op, tensors, first, up)

    op, values = call.op._replace(axis=-1), width // 2 if call.op.packed else width
    rows, may_tile = x.numel() // x.shape[-1], may_tile and bool(first and last)
    size = tile_rows(x, width, call.recompute) if may_tile else 0
    spans = _spans(rows, size or rows, takes_onednn) if may_tile and rows else [(0, rows)]
    tiles = [_tile(op, start, stop, values, takes_onednn) for start, stop in spans]
    # A tracer or a selective checkpoint may hold on to a product's result.
    add: Add = Tensor.addmm_ if isinstance(backend, KernelBackend) else torch.addmm
    if isinstance(backend, KernelBackend) and first and len(tiles) == 1:
        dense = torch.empty(tiles[0].stop + tiles[0].padding, width, device="meta")
        backend = backend.planned_for(op, dense, table, dense if up else None)

    dtypes = [x.dtype] * (len(tensors) + 2 * len(tiles))
    dtypes[TABLE], dtypes[SEED] = COMPUTE_DTYPE[x.dtype], torch.int64
    keeps_hidden, saves_first = bool(first) and not call.recompute, bool(last) and call.is_hooked
    firsts = [each for each in (first, up) if each and keeps_hidden]
    unsaved = [each.at + 1 for each in (*firsts, last) if each]
    unsaved += [X] if firsts and not any(each.trains_a_matrix for each in firsts) else []
    rebuilds = bool(last) and last.trains_a_matrix and not saves_first
    return Plan(
        call=call,
        backend=backend,
        add=add,
        first=first,
        up=up,
        last=last,
        tiles=tiles,
        shape=x.shape,
        output_shape=(*x.shape[:-1], tensors[last.at].shape[0] if last else values),
        dtypes=dtypes,
        draws=needs_seed(op) or any(rate for terms in call.form for _, rate in terms or ()),
        pass_draws=needs_seed(op),
        keeps_hidden=keeps_hidden,
        unsaved=unsaved,
        wanted=_wanted(first, up, needs)._replace(value=rebuilds),
        trains_last_alone=bool(last) and keeps_hidden and not any(needs[: last.at]),
        saves_first=saves_first,
    )


def _check_fused_pass(op: Op, tensors: Tensors, first: Product | None, up: Product | None) -> None:
    """One row stands for each projection's result."""
    x = tensors[X]
    hidden, second = (
        x.new_empty(*[1] * (x.dim() - 1), tensors[product.at].shape[0]) if product else given
        for product, given in ((first, x), (up, tensors[UP]))
    )
    check_operands(op, hidden, tensors[TABLE], second)


def _wanted(first: Product | None, up: Product | None, needs: Tensors) -> Wanted:
    def is_reached(product: Product) -> bool:
        return bool(needs[X] or needs[product.at + 1] or product.trains_a_matrix)

    return Wanted(
        dx=is_reached(first) if first else needs[X],
        dtable=needs[TABLE],
        dup=is_reached(up) if up else needs[UP],
        dx_sums=needs[first.at + 1] if first else False,
        dup_sums=needs[up.at + 1] if up else False,
    )


def _spans(rows: int, size: int, takes_onednn: bool) -> Iterator[tuple[int, int]]:
    start = 0
    while start < rows:
        count = min(size, rows - start)
        if takes_onednn:
            count = count - count % onednn.WHOLE or onednn.round_rows(count)
        yield start, min(start + count, rows)
        start += count


def _tile(op: Op, start: int, stop: int, width: int, takes_onednn: bool) -> Tile:
    count = stop - start
    padding = onednn.round_rows(count) - count if takes_onednn and type(count) is int else 0
    return Tile(advanced(op, start * width), start, stop, padding)
