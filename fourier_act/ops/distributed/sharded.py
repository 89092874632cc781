"""A call on DTensors, as a call of the kernels on each rank's shard."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fourier_act.contract import private
from fourier_act.contract.formulas import is_noisy
from fourier_act.contract.op import MAXOUT, Op
from fourier_act.contract.results import dense_strides, memory_order

_LOSES_HIGHER_DERIVATIVES = torch.__version__ < "2.14"


def activate(
    on_shard: Callable[..., Tensor],
    op: Op,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
) -> Tensor:
    """For checked operands, one of which is a DTensor. An ordinary table counts as replicated."""
    x = _on_one_mesh(x, table, up)
    mesh = x.device_mesh
    channel_axis = op.axis % x.dim() if table is not None and table.dim() == 2 else None
    given = list(x.placements)
    if isinstance(up, DTensor):
        given = [
            theirs if _axis(ours) is None else ours
            for ours, theirs in zip(given, up.placements, strict=True)
        ]
    placements = [_workable(placement, op, x, channel_axis) for placement in given]

    if table is not None:
        table = _local_table(op, table, x, placements, channel_axis)
    if isinstance(up, DTensor):
        up = _placed(up, placements).to_local()
    if seed is not None:
        seed = shard_seed(seed, mesh, [_axis(placement) is not None for placement in placements])
    local = on_shard(op, _placed(x, placements).to_local(), table, up, seed)
    if _LOSES_HIGHER_DERIVATIVES and local.requires_grad and not torch.compiler.is_compiling():
        local.register_hook(_refuse_create_graph)  # type: ignore[no-untyped-call]

    if op.functor == MAXOUT:
        last = x.dim() - 1
        placements = [Shard(last - 1) if _axis(p) == last else p for p in placements]
        return _from_shard(local, mesh, placements, [*x.shape[:-2], x.shape[-1]])
    output = _from_shard(local, mesh, placements, x.shape, memory_order(x.shape, x.stride()))
    return _placed(output, [Replicate() if _axis(p) is None else p for p in given])


def _refuse_create_graph(grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True through an activation of a DTensor needs torch 2.14 or later: in "
            f"{torch.__version__}, to_local() silently drops higher derivatives"
        )


def _on_one_mesh(x: Tensor, table: Tensor | None, up: Tensor | None) -> DTensor:
    if up is not None and isinstance(x, DTensor) != isinstance(up, DTensor):
        raise TypeError("up must be a DTensor exactly when the gate is one")
    if not isinstance(x, DTensor):
        raise TypeError(
            "x must be a DTensor, as the activation's parameters are, got an ordinary tensor. "
            "With tensor parallelism, call fourier_act.parallelize_activations(model) after "
            "parallelize_module, or give the layer before it use_local_output=False. With FSDP, "
            "call fourier_act.shard_activations(model) before fully_shard, and outside the "
            "model's forward evaluate activation.freeze()"
        )
    for name, other in (("up", up), ("the activation's parameters", table)):
        if isinstance(other, DTensor) and other.device_mesh != x.device_mesh:
            raise ValueError(
                f"{name} must be on x's device mesh, {x.device_mesh}, got {other.device_mesh}"
            )
    return x


def _axis(placement: Any) -> int | None:
    """The tensor axis that a placement splits."""
    return None if placement.is_replicate() or placement.is_partial() else int(placement.dim)


def _workable(placement: Placement, op: Op, x: Tensor, channel_axis: int | None) -> Placement:
    """The placement, if a kernel can work on such a shard by itself."""
    axis = _axis(placement)
    reduced = x.dim() - 2 if op.functor == MAXOUT else x.dim() - 1 if op.rows else None
    strided = type(placement) is not Shard and (axis == channel_axis or op.functor == MAXOUT)
    return Replicate() if axis is None or axis == reduced or strided else placement


def _placed(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    if list(tensor.placements) == list(placements):
        return tensor
    return tensor.redistribute(tensor.device_mesh, placements)


def _local_table(
    op: Op, table: Tensor, x: DTensor, placements: Sequence[Placement], channel_axis: int | None
) -> Tensor:
    """The rows that this rank needs. Its gradient is a partial sum where the ranks share rows."""
    if not isinstance(table, DTensor):
        if is_noisy(op):
            table = torch.cat([table[..., :-1], from_first_rank(table[..., -1:].detach(), x)], -1)
        table = replicated(table, x)
    gradient = [
        Replicate() if _axis(p) is None else Shard(0) if _axis(p) == channel_axis else Partial()
        for p in placements
    ]
    needed = [Replicate() if p.is_partial() else p for p in gradient]
    return _placed(table, needed).to_local(grad_placements=gradient)


def _from_shard(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    order: tuple[int, ...] | None = None,
) -> DTensor:
    """The DTensor of this shape, dense in this order of axes. Its shards may be uneven."""
    pieces = [1] * len(shape)
    for index, placement in enumerate(placements):
        if (axis := _axis(placement)) is not None:
            pieces[axis] *= mesh.size(index)
    if all(size % count == 0 for size, count in zip(shape, pieces, strict=True)):
        return DTensor.from_local(local, mesh, placements)  # Dynamo takes no symbolic shape here
    strides = dense_strides(tuple(shape), tuple(range(len(shape))) if order is None else order)
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)


def from_columns(local: Tensor, mesh: DeviceMesh, columns: int) -> DTensor:
    """The DTensor with this many columns, of which this rank has `local`."""
    return _from_shard(local, mesh, [Shard(local.dim() - 1)], [*local.shape[:-1], columns])


def local_columns(tensor: Any) -> Tensor:
    """The inverse of `from_columns`."""
    return _placed(tensor, [Shard(tensor.dim() - 1)]).to_local()


def replicated(tensor: Tensor, like: Any) -> DTensor:
    """A tensor that every rank of a DTensor's mesh has, as a DTensor."""
    mesh = like.device_mesh
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def from_first_rank(tensor: Tensor, like: Any) -> Tensor:
    """The value that the first rank of a DTensor's mesh has."""
    for index in range(like.device_mesh.ndim):
        tensor = _from_first(tensor, like.device_mesh, index)
    return tensor


def _from_first(tensor: Tensor, mesh: DeviceMesh, index: int) -> Tensor:
    return tensor if mesh.size(index) == 1 else private.broadcast(tensor, mesh.get_group(index))


def shard_seed(seed: Tensor, mesh: DeviceMesh, split: Sequence[bool]) -> Tensor:
    """A seed that differs between shards and agrees between replicas, however ranks were seeded."""
    shard = 0
    for index, is_split in enumerate(split):
        if is_split:
            shard = shard * mesh.size(index) + mesh.get_local_rank(index)
        else:
            seed = _from_first(seed, mesh, index)
    return seed ^ shard
