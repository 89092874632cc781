"""The blocks as functions of their layers, fused as far as those layers allow.

`dropout` is a module, or the rate to apply now. With `recompute` only x is kept for backward.
`clamp` puts limits on a gate. Any block that has these layers can call them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fourier_act.contract.clamp import (
    Clamp,
    Limits,
    after_activation,
    gate_product,
    held_gate,
    limits_of,
)
from fourier_act.contract.op import (
    COMPUTE_DTYPE,
    GATE_FIRST,
    GATE_LAST,
    IDENTITY,
    INTERLEAVED,
    Op,
    advanced,
    halves,
)
from fourier_act.contract.private import exporting, transforming
from fourier_act.modules import parallel
from fourier_act.modules.adapted import is_adapted, live_module
from fourier_act.modules.layers import (
    Layer,
    TracedActivation,
    dropout_rate,
    gate_binding,
    is_intercepted,
    is_ordinary,
)
from fourier_act.modules.projections import Projection, projection_of
from fourier_act.modules.recompute import can_replay, captured, output_width, recomputed
from fourier_act.ops.blocks.autocast import product_dtype
from fourier_act.ops.blocks.plan import check_input
from fourier_act.ops.blocks.router import block
from fourier_act.ops.distributed import is_distributed
from fourier_act.ops.distributed.local_shards import distributed_weight
from fourier_act.ops.router import activate, prepare

Dropout = nn.Module | float


def feed_forward(
    x: Tensor,
    fc1: Layer,
    activation: Layer,
    fc2: Layer,
    dropout: Dropout = 0.0,
    *,
    recompute: bool = False,
) -> Tensor:
    """fc2(dropout(activation(fc1(x))))."""
    return run_block(x, fc1, None, activation, dropout, fc2, 0.0, recompute)


def gated_feed_forward(
    x: Tensor,
    gate_proj: Layer,
    up_proj: Layer,
    activation: Layer,
    down_proj: Layer,
    dropout: Dropout = 0.0,
    *,
    clamp: Clamp | None = None,
    recompute: bool = False,
) -> Tensor:
    """dropout(down_proj(activation(gate_proj(x)) * up_proj(x)))."""
    limits = limits_of(clamp)
    return run_block(x, gate_proj, up_proj, activation, 0.0, down_proj, dropout, recompute, limits)


def packed_feed_forward(
    x: Tensor,
    gate_up_proj: Layer,
    activation: Layer,
    down_proj: Layer,
    dropout: Dropout = 0.0,
    *,
    gate_first: bool = True,
    interleaved: bool = False,
    clamp: Clamp | None = None,
    recompute: bool = False,
) -> Tensor:
    """The gated block, where the gate and `up` are the two halves of one projection's output.

    With `interleaved` they alternate in it.
    """
    if interleaved and not gate_first:
        raise ValueError("gate_first must be True where the halves are interleaved")
    packed = INTERLEAVED if interleaved else GATE_FIRST if gate_first else GATE_LAST
    layers = gate_up_proj, None, activation, 0.0, down_proj, dropout
    return run_block(x, *layers, recompute, limits_of(clamp), packed)


def run_block(
    x: Tensor,
    first: Layer | None,
    up_proj: Layer | None,
    activation: Layer,
    dropout: Dropout,
    last: Layer | None,
    output_dropout: Dropout,
    recompute: bool = False,
    limits: Limits = (),
    packed: int = 0,
) -> Tensor:
    """output_dropout(last(dropout(activation(first(x)) * up_proj(x)))). None leaves a layer out."""
    is_watched = not is_ordinary(x) or transforming()
    projection = None if is_watched or first is None else projection_of(first, x)
    if (projection is None or projection.called) and _spans_ranks(x, first):
        if not packed:
            layers = first, up_proj, activation, dropout, last, output_dropout
            return parallel.run_block(x, *layers, limits)
        activation = parallel.for_a_packed_gate(first, activation)
    if is_watched:  # Exporters, torch.func and tensor subclasses see the layers one by one.
        hidden = x if first is None else first(x)
        gate, up = halves(packed, hidden) if packed else (hidden, None)
        value = activation(held_gate(limits, gate))
        up = up if up_proj is None else up_proj(x)
        output = apply_dropout(value if up is None else gate_product(limits, value, up), dropout)
        return apply_dropout(output if last is None else last(output), output_dropout)

    rate = dropout_rate(dropout)
    between = _between(activation, x, rate or 0.0, packed, limits)
    if rate is not None:
        output = _fused(x, projection, up_proj, between, last, recompute)
    else:
        output = apply_dropout(_fused(x, projection, up_proj, between, None, recompute), dropout)
        output = output if last is None else last(output)
    return output if dropout_rate(output_dropout) == 0 else apply_dropout(output, output_dropout)


def apply_dropout(x: Tensor, dropout: Dropout) -> Tensor:
    """A dropout that stands by itself, through the kernels where it is plain."""
    rate = dropout_rate(dropout)
    if rate is not None and _suits_kernels(x):
        return activate(Op("identity", dropout=rate), x) if rate else x
    if isinstance(dropout, nn.Module):
        output: Tensor = dropout(x)
        return output
    return nn.functional.dropout(x, dropout) if dropout else x


def _spans_ranks(x: Tensor, first: Layer | None) -> bool:
    return is_distributed(x) or distributed_weight(first) is not None


def _suits_kernels(x: Tensor) -> bool:
    return is_ordinary(x) and x.dtype in COMPUTE_DTYPE and not exporting()


@dataclass(slots=True)
class _Between:
    """What comes between the projections."""

    op: Op
    table: Tensor | None
    called: Layer | None = None  # an activation that cannot be fused, and runs before the kernel
    seed: Tensor | None = None


def _between(activation: Layer, x: Tensor, rate: float, packed: int, limits: Limits) -> _Between:
    if is_adapted(activation) and not is_intercepted(activation):  # type: ignore[arg-type]
        activation = live_module(activation)
    binding = gate_binding(activation, limits, x)
    op, table = binding or (IDENTITY, None)
    if rate or packed or limits:
        op = op._replace(dropout=rate, packed=packed, clamp=limits)
    return _Between(op, table, None if binding else activation)


def _with_traced(
    between: _Between, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> _Between:
    """A module from `fuse` tells its functor only for an input like the projection's output."""
    if not isinstance(between.called, TracedActivation):
        return between
    found = between.called.fused_binding(shape, dtype, device, between.op)
    return between if found is None else _Between(*found, None, between.seed)


def _treats_rows_alike(op: Op, table: Tensor | None, x: Tensor) -> bool:
    if table is None:
        return True
    return is_ordinary(table) and (table.dim() == 1 or op.axis in (-1, x.dim() - 1))


def _fused(
    x: Tensor,
    first: Projection | None,
    up_proj: Layer | None,
    between: _Between,
    last: Layer | None,
    recompute: bool,
) -> Tensor:
    """One call of `block` if it can own the first projections, and otherwise step by step."""
    if first is None:
        return _in_steps(x, None, up_proj, between, last)
    weight = first.tensors[0]
    if between.called is not None and weight is not None:
        check_input(x, weight)
        shape = (*x.shape[:-1], len(weight))
        between = _with_traced(between, shape, product_dtype(weight), x.device)
    op, table, called, seed = between.op, between.table, between.called, between.seed
    up = None if up_proj is None else projection_of(up_proj, x)
    final = None if last is None else projection_of(last, x)
    is_alike = _treats_rows_alike(op, table, x)
    owns_first = is_alike and called is None and weight is not None
    if up is not None:
        owns_first = owns_first and not up.called and up.tensors[0].shape == weight.shape

    calls_a_layer = not owns_first or (final and final.called)
    if (
        recompute
        and calls_a_layer
        and is_alike
        and all(map(can_replay, (first, up, called, final)))
    ):
        return _replayed(x, (first, up, final), between)
    if not owns_first:
        return _in_steps(x, first, up_proj, between, last)
    tensors, up_terms = [x, table, None, seed, *first.tensors], None
    if up is not None:
        tensors, up_terms = [*tensors, *up.tensors], up.terms
    if final and not final.called:
        return block(
            op, (first.terms, up_terms, final.terms), [*tensors, *final.tensors], recompute
        )
    value = block(op, (first.terms, up_terms, None), tensors, recompute)
    return final(value) if final else value


def _in_steps(
    x: Tensor, first: Layer | None, up_proj: Layer | None, between: _Between, last: Layer | None
) -> Tensor:
    """Calls the first projections, and fuses what it can of the rest."""
    hidden, up = x if first is None else first(x), None
    if between.called is not None and _suits_kernels(hidden):
        between = _with_traced(between, hidden.shape, hidden.dtype, hidden.device)
    op, table, called, seed = between.op, between.table, between.called, between.seed
    if op.packed and (called is not None or not _suits_kernels(hidden)):
        (hidden, up), op = halves(op.packed, hidden), op._replace(packed=0)
    if called is not None:
        hidden = called(held_gate(op.clamp, hidden))
        op = op._replace(clamp=after_activation(op.clamp))
    if up_proj is not None:
        up = projection_of(up_proj, x)(x)

    if not _suits_kernels(hidden) or not (up is None or _are_alike(hidden, up)):
        if called is None:
            alone = op._replace(dropout=0.0, clamp=())
            hidden = activate(alone, held_gate(op.clamp, hidden), table)
        value = hidden if up is None else gate_product(op.clamp, hidden, up)
        value = apply_dropout(value, op.dropout)
        return value if last is None else last(value)
    final = None if last is None else projection_of(last, hidden)
    if called is not None and up is None and not op.dropout:
        value = hidden
    elif final and _takes(final, hidden) and _treats_rows_alike(op, table, hidden):
        return block(op, (None, None, final.terms), [hidden, table, up, seed, *final.tensors])
    else:
        value = activate(op, hidden, table, up, seed)
    return final(value) if final else value


def _are_alike(gate: Tensor, up: Tensor) -> bool:
    alike = _suits_kernels(up) and gate.shape == up.shape
    return alike and gate.dtype == up.dtype and gate.device == up.device


def _takes(projection: Projection, x: Tensor) -> bool:
    """Whether the block can multiply x by its weight, with no cast of x."""
    return not projection.called and product_dtype(projection.tensors[0]) == x.dtype


def _replayed(x: Tensor, projections: Sequence[Projection | None], between: _Between) -> Tensor:
    """All tiles share one seed, so the mask is the one that a single tile would have."""
    op, called, seed = between.op, captured(between.called), prepare(between.op, x, None)[1]
    width = output_width(projections[0])

    def on_tile(tile: Tensor, start: int, table: Any, first: Any, up: Any, last: Any) -> Tensor:
        tile_op = advanced(op, start * (width // 2 if op.packed else width))
        return _fused(tile, first, up, _Between(tile_op, table, called, seed), last, False)

    return recomputed(on_tile, x, between.table, projections)
