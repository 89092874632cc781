"""Tensor parallelism's ordinary tensors, which do not say that they are one rank's part.

ColwiseParallel returns such a shard by default. A shared curve that took it for the whole input
would get a part of its gradient on each rank, and the ranks' curves would drift apart.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fourier_act.contract import private
from fourier_act.contract.op import Op
from fourier_act.ops.distributed import is_distributed, is_fsdp_unit

_HAS_DISTRIBUTED = torch.distributed.is_available()
# Autograd's nodes for operators after which a shard is still split among the ranks as it was.
_KEEP_THE_SPLIT = tuple(
    f"{name}Backward"
    for name in [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Neg",
        "Clamp",
        "Clone",
        "ToCopy",
        "Slice",
        "Split",
        "SplitWithSizes",
    ]
)


def distributed_weight(layer: object) -> Any:
    """A layer's first parameter, if that is a DTensor. It may be in a wrapped layer."""
    if not (_HAS_DISTRIBUTED and torch.distributed.is_initialized()):
        return None
    weight = next(layer.parameters(), None) if isinstance(layer, nn.Module) else None
    return weight if is_distributed(weight) else None


def splits_columns(layer: nn.Module) -> bool:
    """Whether each rank computes some of the layer's output columns."""
    weight = distributed_weight(layer)
    if weight is None or weight.dim() != 2 or not weight.placements[-1].is_shard(0):
        return False
    if any(is_fsdp_unit(type(module)) for module in layer.modules()):
        # FSDP splits rows too, but only in storage. Beside it, ours would be a second split.
        return sum(not placement.is_replicate() for placement in weight.placements) > 1
    return True


def column_mesh(layer: nn.Module) -> Any:
    """The ranks among which such a layer's columns are split."""
    mesh = distributed_weight(layer).device_mesh
    # Beside FSDP, tensor parallelism has the last dimension.
    return mesh[mesh.mesh_dim_names[-1]] if mesh.ndim > 1 else mesh


def with_placement(layer: Any, output: Tensor) -> Tensor:
    """A layer's output, as a DTensor if it is this rank's share of the columns."""
    if is_distributed(output) or not splits_columns(layer):
        return output
    mesh, columns = column_mesh(layer), distributed_weight(layer).shape[0]
    if output.shape[-1] == columns and mesh.size() > 1:  # the layer gathered them
        return output
    from fourier_act.ops.distributed.sharded import from_columns

    return from_columns(output, mesh, columns)


def refuse_misread_shard(op: Op, x: Tensor, table: Tensor | None) -> None:
    """Raises if x comes from to_local(), and a part would pass for the whole."""
    if not (_HAS_DISTRIBUTED and torch.distributed.is_initialized()) or is_dynamo_compiling():
        return
    node = x.grad_fn
    while type(node).__name__.startswith(_KEEP_THE_SPLIT):
        node = node.next_functions[0][0]  # type: ignore[union-attr]
    spec = private.spec_before_to_local(node)
    if spec is None:
        return
    split = {
        placement.dim
        for index, placement in enumerate(spec.placements)
        if placement.is_shard() and spec.mesh.size(index) > 1
    }
    if op.rows and x.dim() - 1 in split:
        problem = "its row statistics would cover only this rank's columns"
    elif table is not None and table.requires_grad and not _from_dtensor(table.grad_fn):
        if not split - ({op.axis % x.dim()} if table.dim() == 2 else set()):
            return
        problem = "its parameters would get only this rank's part of their gradient"
    else:
        return
    raise RuntimeError(
        f"x is one rank's shard of a DTensor, passed to {op.functor} as an ordinary tensor, so "
        f"{problem}. Call fourier_act.parallelize_activations(model) after parallelize_module, "
        "or pass the DTensor itself, as ColwiseParallel(use_local_output=False) does"
    )


def _from_dtensor(node: Any) -> bool:
    """Whether the caller took the table from a DTensor too, and so looks after its gradient."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if private.is_to_local(node):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return False
