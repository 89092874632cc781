"""The blocks where their layers or input are DTensors.

Between the projections a shard is a DTensor, whichever form the layers prefer, so that shared
parameters get their whole gradient and each shard gets a mask of its own.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from fourier_act.contract.clamp import Limits, after_activation, gate_product, held_gate
from fourier_act.contract.op import Op
from fourier_act.modules.base import Activation
from fourier_act.modules.layers import Layer, dropout_rate, gate_binding
from fourier_act.modules.maxout import Maxout
from fourier_act.ops.distributed import is_distributed
from fourier_act.ops.distributed.local_shards import (
    column_mesh,
    distributed_weight,
    splits_columns,
    with_placement,
)
from fourier_act.ops.router import activate, prepare


class Hidden:
    """A block's first projection, and its activation, which is yet to be applied."""

    def __init__(
        self, x: Tensor, projection: Layer | None, activation: Layer, limits: Limits
    ) -> None:
        given = x if projection is None else projection(x)
        self.projection, self.x = projection, with_placement(projection, given)
        self.local = self.x is not given
        self.op, self.table, self.limits = Op("identity"), None, after_activation(limits)
        if binding := gate_binding(activation, limits, self.x):
            (self.op, self.table), self.limits = binding, limits
        elif isinstance(activation, Activation | Maxout):
            self.x = activation(held_gate(limits, self.x))
        else:  # another library's module gets what it would get without us
            self.x = self._placed(activation(held_gate(limits, given)))

    def _placed(self, tensor: Tensor) -> Tensor:
        return with_placement(self.projection, tensor) if self.local else tensor

    def value(self, up: Tensor | None = None, rate: float = 0.0) -> Tensor:
        """The result, in the form that the projection gave its output."""
        if up is None or (up.shape == self.x.shape and up.dtype == self.x.dtype):
            op = self.op._replace(dropout=rate, clamp=self.limits)
            value = activate(op, self.x, self.table, up)
        else:
            activated = activate(self.op, held_gate(self.limits, self.x), self.table)
            value = gate_product(self.limits, activated, up)
            value = activate(Op("identity", dropout=rate), value) if rate else value
        if not self.local:
            return value
        from fourier_act.ops.distributed.sharded import local_columns

        return local_columns(value)


def run_block(
    x: Tensor,
    first: Layer | None,
    up_proj: Layer | None,
    activation: Layer,
    dropout: Any,
    last: Layer | None,
    output_dropout: Any,
    limits: Limits,
) -> Tensor:
    gate, rate = Hidden(x, first, activation, limits), dropout_rate(dropout)
    up = None if up_proj is None else with_placement(up_proj, up_proj(x))
    value = dropout(gate.value(up)) if rate is None else gate.value(up, rate)
    output, rate = value if last is None else last(value), dropout_rate(output_dropout)
    if rate is None:
        output = output_dropout(output)
    if not rate:
        return output
    op = Op("identity", dropout=rate)
    _, seed = prepare(op, output, None)
    if seed is not None and is_distributed(gate.x) and not is_distributed(output):
        seed = _output_seed(seed, gate.x, output)
    return activate(op, output, seed=seed)


def suits_any_shard(activation: nn.Module) -> bool:
    """Whether it has no parameters, noise or row statistics, to which a shard would matter."""
    if [*activation.parameters(), *activation.buffers()]:
        return False
    return not isinstance(activation, Activation) or not activation.bind()[0].rows


def on_columns_of(projection: Any, activation: Layer, x: Tensor, parts: int = 1) -> Tensor:
    """activation(x), where x has the projection's columns, or those of one of its equal `parts`."""
    if is_distributed(x) or not splits_columns(projection):
        return activation(x)
    from fourier_act.ops.distributed.sharded import from_columns, local_columns

    mesh, columns = column_mesh(projection), distributed_weight(projection).shape[0] // parts
    if x.shape[-1] == columns:  # the projection gathered them
        return activation(x)
    return local_columns(activation(from_columns(x, mesh, columns)))


def for_a_packed_gate(projection: Any, activation: Layer) -> Layer:
    """The activation, which has to know that it gets one rank's columns of half of the output."""
    if not isinstance(activation, Activation | Maxout) or suits_any_shard(activation):
        return activation
    return partial(on_columns_of, projection, activation, parts=2)


def _output_seed(seed: Tensor, hidden: Any, output: Tensor) -> Tensor:
    """The ranks' outputs are replicas that need one mask, unless they were scattered by rows."""
    from fourier_act.ops.distributed.sharded import from_first_rank, shard_seed

    mesh = hidden.device_mesh
    # On every rank, though uneven shards may disagree on the rest.
    seed = from_first_rank(seed, hidden)
    scattered = output.shape[:-1] != hidden.shape[:-1]
    return shard_seed(seed, mesh, [True] * mesh.ndim) if scattered else seed
