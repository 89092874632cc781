"""The blocks as functions of their layers, fused as far as those layers allow.

`dropout` is a module, or the rate to apply now. Any block that has these layers can call them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fourier_act.contract.checks import check_floating
from fourier_act.contract.op import COMPUTE_DTYPE, Op
from fourier_act.modules import parallel
from fourier_act.modules.layers import dropout_rate, is_fusable, is_ordinary, linear_parameters
from fourier_act.ops import block
from fourier_act.ops.block import Projected
from fourier_act.ops.direct import in_row_major_order
from fourier_act.ops.distributed import is_distributed
from fourier_act.ops.distributed.local_shards import distributed_weight
from fourier_act.ops.dropout import dropout as fused_dropout
from fourier_act.ops.router import activate
from fourier_act.ops.tensors import dispatchable, exporting, transforming

Layer = Callable[[Tensor], Tensor]


def feed_forward(
    x: Tensor, fc1: Layer, activation: Layer, fc2: Layer, dropout: nn.Module | float = 0.0
) -> Tensor:
    """fc2(dropout(activation(fc1(x))))."""
    if _spans_ranks(x, fc1):
        return parallel.feed_forward(x, fc1, activation, fc2, dropout)
    if _as_written(x):
        return fc2(apply_dropout(activation(fc1(x)), dropout))
    hidden = _activated(x, fc1, activation)
    rate = dropout_rate(dropout)
    if rate is None or not _suits_kernels(hidden.x.output):
        return fc2(apply_dropout(_evaluate(hidden), dropout))
    if rate:
        hidden = _Pass(hidden.op._replace(dropout=rate), hidden.x, hidden.table)
    return _evaluate(hidden, fc2)


def gated_feed_forward(
    x: Tensor,
    gate_proj: Layer,
    up_proj: Layer,
    activation: Layer,
    down_proj: Layer,
    dropout: nn.Module | float = 0.0,
) -> Tensor:
    """dropout(down_proj(activation(gate_proj(x)) * up_proj(x)))."""
    if _spans_ranks(x, gate_proj):
        return parallel.gated_feed_forward(x, gate_proj, up_proj, activation, down_proj, dropout)
    if _as_written(x):
        return apply_dropout(down_proj(activation(gate_proj(x)) * up_proj(x)), dropout)
    gate = _activated(x, gate_proj, activation)
    up = _projected(x, up_proj)
    if _are_alike(gate.x.output, up.output):
        output = _evaluate(_Pass(gate.op, gate.x, gate.table, up), down_proj)
    else:
        output = down_proj(_evaluate(gate) * up.reattached())
    return apply_dropout(output, dropout)


def apply_dropout(x: Tensor, dropout: nn.Module | float) -> Tensor:
    """A dropout that stands by itself, through the kernels where it is plain."""
    rate = dropout_rate(dropout)
    if rate is not None and _suits_kernels(x):
        return fused_dropout(x, rate)
    if isinstance(dropout, nn.Module):
        output: Tensor = dropout(x)
        return output
    return nn.functional.dropout(x, dropout) if dropout else x


class _Pass(NamedTuple):
    """A kernel call that is yet to be made: dropout(f(x; table) * up)."""

    op: Op
    x: Projected
    table: Tensor | None = None
    up: Projected | None = None


def _spans_ranks(x: Tensor, first: Layer) -> bool:
    return is_distributed(x) or distributed_weight(first) is not None


def _as_written(x: Tensor) -> bool:
    """Exporters, torch.fx and tensor subclasses get to see the layers one by one."""
    return not is_ordinary(x) or exporting()


def _suits_kernels(x: Tensor) -> bool:
    return not _as_written(x) and x.dtype in COMPUTE_DTYPE


def _are_alike(gate: Tensor, up: Tensor) -> bool:
    if not (_suits_kernels(gate) and _suits_kernels(up)):
        return False
    return gate.shape == up.shape and gate.dtype == up.dtype and gate.device == up.device


def _check_input(x: Tensor, weight: Tensor) -> None:
    check_floating("x", x)
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x must have {weight.shape[1]} channels on its last axis, got shape {tuple(x.shape)}"
        )
    if x.device != weight.device:
        raise ValueError(f"x must be on the block's device, {weight.device}, got {x.device}")


def _projected(x: Tensor, projection: Layer, feeds_kernel: bool = True) -> Projected:
    parameters = linear_parameters(projection)
    if parameters is not None:
        _check_input(x, parameters[0])
        if feeds_kernel:
            return block.project(x, *parameters)
    return Projected(projection(x))


def _activated(x: Tensor, projection: Layer, activation: Layer) -> _Pass:
    if not is_fusable(activation):
        called = activation(_projected(x, projection, feeds_kernel=False).output)
        return _Pass(Op("identity"), Projected(called))
    hidden = _projected(x, projection)
    op, table = activation.bind()
    return _Pass(op, hidden, table)


def _evaluate(hidden: _Pass, last: Layer | None = None) -> Tensor:
    """The pass and then the last projection, keeping as little for backward as can be."""
    op, x, table, up = hidden
    biased = x.detached_bias is not None or (up is not None and up.detached_bias is not None)
    if op.functor == "identity" and up is None and not (biased or op.dropout):
        value = x.output
    else:
        trained = _trains_on_kernels(hidden)
        parameters = _trained_parameters(last, x.output) if trained and last is not None else None
        if parameters is not None:
            return block.activate_projected(op, x, table, up, *parameters)
        if trained and biased:
            value = block.activate_projected(op, x, table, up)
        elif op.functor == "identity" and up is None:
            value = fused_dropout(x.reattached(), op.dropout)
        else:
            value = activate(op, x.reattached(), table, None if up is None else up.reattached())
    return value if last is None else last(value)


def _trains_on_kernels(hidden: _Pass) -> bool:
    """Whether the pass has a backward, and the blocks' Function can take its operands."""
    _, x, table, up = hidden
    if not torch.is_grad_enabled() or transforming() or not _suits_kernels(x.output):
        return False
    operands = (table, *x) if up is None else (table, *x, *up)
    return (
        any(tensor is not None and tensor.requires_grad for tensor in operands)
        and in_row_major_order(x.output)
        and dispatchable(table)
    )


def _trained_parameters(projection: Layer, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """A plain projection's parameters as it would apply them to x, unless its weight is frozen."""
    parameters = linear_parameters(projection)
    if parameters is None or not parameters[0].requires_grad:
        return None
    weight, bias = parameters
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        if x.dtype != dtype:
            return None
        return weight.to(dtype), None if bias is None else bias.to(dtype)
    return parameters
