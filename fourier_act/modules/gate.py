"""The gate, activation(gate) * up, as one kernel each way."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fourier_act.catalogue.variants import softcapped_silu
from fourier_act.contract import private
from fourier_act.contract.arguments import canonical, checked_flag
from fourier_act.contract.checks import check_floating
from fourier_act.contract.clamp import Clamp, Limits, gate_product, held_gate, limits_of
from fourier_act.contract.op import GATE_FIRST, INTERLEAVED, MAXOUT, Op, halves
from fourier_act.modules import lookup
from fourier_act.modules.base import Activation
from fourier_act.modules.elementwise import Elementwise
from fourier_act.modules.layers import (
    Layer,
    TracedActivation,
    check_activation,
    is_fusable,
    is_ordinary,
)
from fourier_act.modules.tables import constant_table
from fourier_act.ops import proxies
from fourier_act.ops.router import activate

__all__ = ["SoftcappedSiLU", "gated"]


class SoftcappedSiLU(Elementwise):
    """cap tanh(x / cap) s(x): SiLU with a soft cap on its linear factor, for a clamped gate."""

    definition = softcapped_silu
    cap: float

    def __init__(self, cap: float = 4.0) -> None:
        self._set_up({"cap": cap}, None, None)


def gated(
    gate: Tensor,
    up: Tensor | None = None,
    activation: str | nn.Module = "silu",
    *,
    clamp: Clamp | None = None,
    interleaved: bool = False,
) -> Tensor:
    """activation(gate) * up, keeping only gate and up for backward.

    They have one shape and dtype. Without `up`, they are the two halves of `gate`'s last axis, and
    their gradients are written into one tensor; with `interleaved` they alternate there, the gate
    first. A name stands for that activation as it starts and in eval mode; to learn its parameters,
    pass a module. `clamp` puts limits on both, in the same kernel.
    """
    limits = limits_of(clamp)
    packed = 0 if up is not None else INTERLEAVED if interleaved else GATE_FIRST
    if checked_flag("interleaved", interleaved) and not packed:
        raise ValueError("interleaved is for a gate that holds `up` too, so up must be None")
    is_proxy = proxies.is_proxy(gate)
    if is_proxy and isinstance(activation, str):
        return proxies.record(gated, gate, up, activation, clamp=clamp, interleaved=interleaved)
    if not is_proxy:
        check_floating("gate", gate)
        check_floating("up", gate if up is None else up)
    if isinstance(activation, str):
        fields, start = _starting_curve(activation)
        op, table = Op(*fields), constant_table(start, gate) if start else None
    elif is_fusable(activation) and not is_proxy:
        op, table = activation.bind_for(gate)
    elif not is_proxy and (found := _traced(activation, gate, up, packed)):
        op, table = found
    else:
        check_activation(activation)
        return _in_steps(activation, gate, up, packed, limits)
    if limits and op.rows:  # A kernel would take the statistics before it limits the gate.
        return _in_steps(partial(activate, op, table=table), gate, up, packed, limits)
    op = op._replace(packed=packed, clamp=limits) if packed or limits else op
    return activate(op, gate, table, up)


def _traced(
    activation: object, gate: Tensor, up: Tensor | None, packed: int
) -> tuple[Op, Tensor | None] | None:
    """For a module from `fuse`. Calling it also takes an `up` that broadcasts or promotes."""
    if not isinstance(activation, TracedActivation) or not is_ordinary(gate):
        return None
    if up is not None and (up.shape, up.dtype) != (gate.shape, gate.dtype):
        return None
    around = Op("identity", packed=packed)
    return activation.fused_binding(gate.shape, gate.dtype, gate.device, around)


def _in_steps(
    activation: Layer, gate: Tensor, up: Tensor | None, packed: int, limits: Limits
) -> Tensor:
    gate, up = halves(packed, gate) if up is None else (gate, up)
    return gate_product(limits, activation(held_gate(limits, gate)), up)


@private.constant_result
def _starting_curve(name: str) -> tuple[tuple[Any, ...], tuple[float, ...]]:
    """The fields of a name's Op, and its parameters."""
    return _look_up(name)


@cache
def _look_up(name: str) -> tuple[tuple[Any, ...], tuple[float, ...]]:
    from concurrent.futures import ThreadPoolExecutor

    def read() -> tuple[tuple[Any, ...], tuple[float, ...]]:
        if canonical(name) == MAXOUT:
            raise ValueError("activation 'maxout' has random weights; pass a Maxout module instead")
        module = lookup.build(name, dtype=torch.float64).eval()
        assert isinstance(module, Activation)
        op, table = module.bind()
        return tuple(op), () if table is None else tuple(table.tolist())

    # A new thread has none of the caller's tracers, transforms and fake or meta tensor modes.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read).result()
