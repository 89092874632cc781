"""The blocks as functions of their layers, fused as far as those layers allow.

`dropout` is a module, or the rate to apply now. With `recompute` only x is kept for backward.
`clamp` puts limits on a gate. Any block that has these layers can call them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from fourier_act.contract.checks import check_floating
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
from fourier_act.contract.private import exporting
from fourier_act.modules import fuse, parallel
from fourier_act.modules.layers import (
    Layer,
    dropout_rate,
    gate_binding,
    is_ordinary,
    linear_parameters,
)
from fourier_act.modules.recompute import recomputed
from fourier_act.ops.blocks.passes import Operands, treats_rows_alike
from fourier_act.ops.blocks.products import product_dtype
from fourier_act.ops.blocks.router import block
from fourier_act.ops.distributed import is_distributed
from fourier_act.ops.distributed.local_shards import distributed_weight
from fourier_act.ops.router import activate, prepare

_ABSENT = (None, None)


def feed_forward(
    x: Tensor,
    fc1: Layer,
    activation: Layer,
    fc2: Layer,
    dropout: nn.Module | float = 0.0,
    *,
    recompute: bool = False,
) -> Tensor:
    """fc2(dropout(activation(fc1(x))))."""
    if _spans_ranks(x, fc1):
        return _on_ranks(parallel.feed_forward, x, (fc1, activation, fc2, dropout), recompute)
    if _must_call_layers(x):
        return fc2(apply_dropout(activation(fc1(x)), dropout))
    rate = dropout_rate(dropout)
    if rate is None:
        assert isinstance(dropout, nn.Module)
        rate, fc2 = 0.0, _InTurn(dropout, fc2)
    return _fused(x, fc1, None, _bind(activation, rate), fc2, recompute)


def gated_feed_forward(
    x: Tensor,
    gate_proj: Layer,
    up_proj: Layer,
    activation: Layer,
    down_proj: Layer,
    dropout: nn.Module | float = 0.0,
    *,
    clamp: Clamp | None = None,
    recompute: bool = False,
) -> Tensor:
    """dropout(down_proj(activation(gate_proj(x)) * up_proj(x)))."""
    limits = limits_of(clamp)
    if _spans_ranks(x, gate_proj):
        layers = gate_proj, up_proj, activation, down_proj, dropout
        return _on_ranks(partial(parallel.gated_feed_forward, limits=limits), x, layers, recompute)
    if _must_call_layers(x):
        activated = activation(held_gate(limits, gate_proj(x)))
        return apply_dropout(down_proj(gate_product(limits, activated, up_proj(x))), dropout)
    output = _fused(x, gate_proj, up_proj, _bind(activation, limits=limits), down_proj, recompute)
    return output if dropout_rate(dropout) == 0 else apply_dropout(output, dropout)


def packed_feed_forward(
    x: Tensor,
    gate_up_proj: Layer,
    activation: Layer,
    down_proj: Layer,
    dropout: nn.Module | float = 0.0,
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
    limits = limits_of(clamp)
    if _must_call_layers(x):
        gate, up = halves(packed, gate_up_proj(x))
        activated = activation(held_gate(limits, gate))
        return apply_dropout(down_proj(gate_product(limits, activated, up)), dropout)
    between = _bind(activation, 0.0, packed, limits)
    output = _fused(x, gate_up_proj, None, between, down_proj, recompute)
    return output if dropout_rate(dropout) == 0 else apply_dropout(output, dropout)


def apply_dropout(x: Tensor, dropout: nn.Module | float) -> Tensor:
    """A dropout that stands by itself, through the kernels where it is plain."""
    rate = dropout_rate(dropout)
    if rate is not None and _suits_kernels(x):
        return activate(Op("identity", dropout=rate), x) if rate else x
    if isinstance(dropout, nn.Module):
        output: Tensor = dropout(x)
        return output
    return nn.functional.dropout(x, dropout) if dropout else x


@dataclass(slots=True)
class _Pass:
    """What comes between the projections."""

    op: Op
    table: Tensor | None
    called: Layer | None  # an activation that cannot be fused, and is called before the kernel
    seed: Tensor | None = None


@dataclass
class _InTurn:
    """A dropout that has to be called, and the projection after it."""

    dropout: nn.Module
    projection: Layer

    def __call__(self, x: Tensor) -> Tensor:
        return self.projection(self.dropout(x))


def _bind(activation: Layer, rate: float = 0.0, packed: int = 0, limits: Limits = ()) -> _Pass:
    binding = gate_binding(activation, limits)
    (op, table), called = binding or (IDENTITY, None), None if binding else activation
    if rate or packed or limits:
        op = op._replace(dropout=rate, packed=packed, clamp=limits)
    return _Pass(op, table, called)


def _with_traced(
    between: _Pass, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> _Pass:
    """A module from `fuse` tells its functor only for an input like the projection's output."""
    found = fuse.binding(between.called, shape, dtype, device, between.op)
    return between if found is None else _Pass(*found, None, between.seed)


def _spans_ranks(x: Tensor, first: Layer) -> bool:
    return is_distributed(x) or distributed_weight(first) is not None


def _on_ranks(
    function: Callable[..., Tensor], x: Tensor, layers: tuple[Any, ...], recompute: bool
) -> Tensor:
    if not recompute:
        return function(x, *layers)
    return recomputed(lambda x, _: function(x, *layers), x, layers, may_tile=False)


def _must_call_layers(x: Tensor) -> bool:
    """Exporters, torch.fx and tensor subclasses get to see the layers one by one."""
    return not is_ordinary(x) or exporting()


def _suits_kernels(x: Tensor) -> bool:
    return not _must_call_layers(x) and x.dtype in COMPUTE_DTYPE


def _check_input(x: Tensor, weight: Tensor) -> None:
    check_floating("x", x)
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x must have {weight.shape[1]} channels on its last axis, got shape {tuple(x.shape)}"
        )
    if x.device != weight.device:
        raise ValueError(f"x must be on the block's device, {weight.device}, got {x.device}")


def _fused(
    x: Tensor, first: Layer, up_proj: Layer | None, between: _Pass, last: Layer, recompute: bool
) -> Tensor:
    """The block owns the matrix products of its plain projections, and calls the other layers."""
    firsts, lasts = linear_parameters(first), linear_parameters(last)
    ups = _ABSENT if up_proj is None else linear_parameters(up_proj)
    if firsts is not None:
        _check_input(x, firsts[0])
        if between.called is not None:
            shape = (*x.shape[:-1], len(firsts[0]))
            between = _with_traced(between, shape, product_dtype(firsts[0]), x.device)
    op, table, called, seed = between.op, between.table, between.called, between.seed
    if firsts and ups and called is None and (ups[0] is None or ups[0].shape == firsts[0].shape):
        if lasts and _is_one_token_of_inference(x):
            up = None if ups[0] is None else linear(x, ups[0], ups[1])
            return linear(activate(op, linear(x, *firsts), table, up), *lasts)
        operands = Operands._make((x, table, None, seed, *firsts, *ups, *(lasts or _ABSENT)))
        if lasts:
            return block(op, operands, recompute)
        if not recompute:
            return last(block(op, operands))
    if recompute:
        return _recomputed(x, first, up_proj, between, last)
    return _after_calling(x, first, up_proj, between, last)


def _after_calling(
    x: Tensor, first: Layer, up_proj: Layer | None, between: _Pass, last: Layer
) -> Tensor:
    """Calls the first projections, and fuses what it can of the rest."""
    hidden, up = first(x), None
    if between.called is not None and _suits_kernels(hidden):
        between = _with_traced(between, hidden.shape, hidden.dtype, hidden.device)
    op, table, called, seed = between.op, between.table, between.called, between.seed
    if op.packed and (called is not None or not _suits_kernels(hidden)):
        (hidden, up), op = halves(op.packed, hidden), op._replace(packed=0)
    if called is not None:
        hidden = called(held_gate(op.clamp, hidden))
        op = op._replace(clamp=after_activation(op.clamp))
    if up_proj is not None:
        up = up_proj(x)
    if not _suits_kernels(hidden) or not (up is None or _are_alike(hidden, up)):
        if called is None:
            alone = op._replace(dropout=0.0, clamp=())
            hidden = activate(alone, held_gate(op.clamp, hidden), table)
        value = hidden if up is None else gate_product(op.clamp, hidden, up)
        return last(apply_dropout(value, op.dropout))
    if called is not None and up is None and not op.dropout:
        return last(hidden)
    lasts = linear_parameters(last)
    if lasts and product_dtype(lasts[0]) == hidden.dtype:
        return block(op, Operands(hidden, table, up, seed, *_ABSENT, *_ABSENT, *lasts))
    return last(activate(op, hidden, table, up, seed))


def _is_one_token_of_inference(x: Tensor) -> bool:
    """It has no use for tiles or a choice of product, and choosing would cost a tenth of it."""
    return not (torch.is_grad_enabled() or is_dynamo_compiling()) and x.numel() == x.shape[-1]


def _are_alike(gate: Tensor, up: Tensor) -> bool:
    alike = _suits_kernels(up) and gate.shape == up.shape
    return alike and gate.dtype == up.dtype and gate.device == up.device


def _recomputed(
    x: Tensor, first: Layer, up_proj: Layer | None, between: _Pass, last: Layer
) -> Tensor:
    """All tiles share one seed, so the mask is the one that a single tile would have."""
    op, seed = between.op, prepare(between.op, x, None)[1]

    def on_tile(tile: Tensor, before: int) -> Tensor:
        tile_op = (
            op if tile.shape == x.shape else advanced(op, before // 2 if op.packed else before)
        )
        return _fused(tile, first, up_proj, replace(between, op=tile_op, seed=seed), last, False)

    lasts = (last.dropout, last.projection) if isinstance(last, _InTurn) else (last,)
    layers = [each for each in (first, up_proj, between.called, *lasts) if each is not None]
    return recomputed(on_tile, x, layers, treats_rows_alike(op, x, between.table))
