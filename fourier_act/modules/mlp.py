"""The blocks as functions of their layers, fused as far as those layers allow.

`dropout` is a module, or the rate to apply now. Any block that has these layers can call them.
"""

from torch import Tensor, nn

from fourier_act.contract.checks import check_floating
from fourier_act.contract.op import COMPUTE_DTYPE, IDENTITY, Op
from fourier_act.contract.private import exporting
from fourier_act.modules import parallel
from fourier_act.modules.layers import (
    Layer,
    dropout_rate,
    is_fusable,
    is_ordinary,
    linear_parameters,
)
from fourier_act.ops.block import block
from fourier_act.ops.distributed import is_distributed
from fourier_act.ops.distributed.local_shards import distributed_weight
from fourier_act.ops.router import activate


def feed_forward(
    x: Tensor, fc1: Layer, activation: Layer, fc2: Layer, dropout: nn.Module | float = 0.0
) -> Tensor:
    """fc2(dropout(activation(fc1(x))))."""
    if _spans_ranks(x, fc1):
        return parallel.feed_forward(x, fc1, activation, fc2, dropout)
    if _must_call_layers(x):
        return fc2(apply_dropout(activation(fc1(x)), dropout))
    rate = dropout_rate(dropout)
    if rate is None:
        return fc2(apply_dropout(_fused(x, fc1, None, activation, 0.0, None), dropout))
    return _fused(x, fc1, None, activation, rate, fc2)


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
    if _must_call_layers(x):
        return apply_dropout(down_proj(activation(gate_proj(x)) * up_proj(x)), dropout)
    return apply_dropout(_fused(x, gate_proj, up_proj, activation, 0.0, down_proj), dropout)


def apply_dropout(x: Tensor, dropout: nn.Module | float) -> Tensor:
    """A dropout that stands by itself, through the kernels where it is plain."""
    rate = dropout_rate(dropout)
    if rate is not None and _suits_kernels(x):
        return activate(Op("identity", dropout=rate), x) if rate else x
    if isinstance(dropout, nn.Module):
        output: Tensor = dropout(x)
        return output
    return nn.functional.dropout(x, dropout) if dropout else x


def _spans_ranks(x: Tensor, first: Layer) -> bool:
    return is_distributed(x) or distributed_weight(first) is not None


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
    x: Tensor,
    first: Layer,
    up_proj: Layer | None,
    activation: Layer,
    rate: float,
    last: Layer | None,
) -> Tensor:
    """last(dropout(activation(first(x)) * up_proj(x))). A layer that is None is left out."""
    first_parameters = linear_parameters(first)
    if first_parameters is not None:
        _check_input(x, first_parameters[0])
    up_parameters = (None, None) if up_proj is None else linear_parameters(up_proj)
    if (
        first_parameters is not None
        and up_parameters is not None
        and is_fusable(activation)
        and (up_parameters[0] is None or up_parameters[0].shape == first_parameters[0].shape)
    ):
        op, table = activation.bind()
        return _finish(op, rate, (x, table, None, *first_parameters, *up_parameters), last)

    hidden = first(x)
    if is_fusable(activation):
        op, table = activation.bind()
    else:
        op, table, hidden = IDENTITY, None, activation(hidden)
    up = None if up_proj is None else up_proj(x)
    has_work = op is not IDENTITY or up is not None or rate
    if has_work and _suits_kernels(hidden) and (up is None or _are_alike(hidden, up)):
        return _finish(op, rate, (hidden, table, up, None, None, None, None), last)
    value = hidden if op is IDENTITY else activate(op, hidden, table)
    value = apply_dropout(value if up is None else value * up, rate)
    return value if last is None else last(value)


def _are_alike(gate: Tensor, up: Tensor) -> bool:
    alike = _suits_kernels(up) and gate.shape == up.shape
    return alike and gate.dtype == up.dtype and gate.device == up.device


def _finish(op: Op, rate: float, operands: tuple[Tensor | None, ...], last: Layer | None) -> Tensor:
    """Runs the pass and the last projection, given the block's operands that come before that."""
    if rate:
        op = op._replace(dropout=rate)
    parameters = linear_parameters(last)
    if parameters is not None:
        return block(op, *operands, *parameters)
    x, table, up, first_weight = operands[:4]
    value = activate(op, x, table, up) if first_weight is None else block(op, *operands, None, None)
    return value if last is None else last(value)
