"""Checks a call, and sends it to a fused backend or to the plain formula."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from fourier_act import backends
from fourier_act.backends.fused import Fused
from fourier_act.contract.checks import check_floating, check_operands
from fourier_act.contract.formulas import needs_seed, plain
from fourier_act.contract.op import COMPUTE_DTYPE, MAXOUT, Op
from fourier_act.ops import autograd, nested
from fourier_act.ops.distributed import is_distributed
from fourier_act.ops.distributed.local_shards import TO_LOCAL, refuse_misread_shard
from fourier_act.ops.registered import Registered
from fourier_act.ops.tensors import dispatchable, in_memory, memory_order, transforming


def activate(
    op: Op,
    x: Tensor,
    table: Tensor | None = None,
    up: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """dropout(f(x; table) * up), for the functor f that `op` names."""
    direct = in_memory(x, table, up)
    if not direct:
        if not isinstance(x, Tensor) and hasattr(x, "__torch_function__"):  # a torch.fx proxy
            return handle_torch_function(activate, (x,), op, x, table, up)
        if isinstance(x, Tensor) and x.is_nested:
            return nested.activate(activate, op, x, table, up)
    table, seed = prepare(op, x, table, up, seed)
    if not direct and (is_distributed(x) or is_distributed(table) or is_distributed(up)):
        from fourier_act.ops.distributed import sharded

        return sharded.activate(activate, op, x, table, up, seed)
    if transforming() or not (direct or dispatchable(x, table, up)):
        return plain.forward(op, x, table, up, seed)
    if x.is_contiguous() or op.functor == MAXOUT:
        return _fused(op, x, table, up, seed, direct)

    # Backends walk the axes in their logical order, so make that the order in memory.
    order = memory_order(x)
    if order == tuple(range(x.dim())):
        return _fused(op, x, table, up, seed, direct)
    if op.rows and order[-1] != x.dim() - 1:
        return torch.empty_like(x).copy_(_fused(op, x, table, up, seed, direct))
    if table is not None and table.dim() == 2:
        op = Op(*op[:3], order.index(op.axis % x.dim()), *op[4:])
    up = None if up is None else up.permute(order)
    output = _fused(op, x.permute(order), table, up, seed, direct)
    return output.permute([order.index(axis) for axis in range(x.dim())])


def prepare(
    op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """After checking the operands: the table in the compute dtype, and a seed if one is needed."""
    check_operands(op, x, table, up)
    if table is not None and table.dtype is not COMPUTE_DTYPE[x.dtype]:
        check_floating("the activation's parameters", table)
        table = table.to(COMPUTE_DTYPE[x.dtype])
    if seed is None and needs_seed(op):
        seed = torch.randint(2**63 - 1, (), device=x.device)
    return table, seed


def _fused(
    op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None, direct: bool
) -> Tensor:
    name = backends.requested.name
    if not direct:
        return Registered(name).forward(op, x, table, up, seed)
    backend = backends.choose(name, op, x)
    if torch.is_grad_enabled() and (
        x.requires_grad
        or (table is not None and table.requires_grad)
        or (up is not None and up.requires_grad)
    ):
        if (table is not None or op.rows) and type(x.grad_fn).__name__ == TO_LOCAL:
            refuse_misread_shard(op, x, table)
        if (
            up is None
            and seed is None
            and type(backend) is Fused
            and not (op.rows or op.functor == MAXOUT)
            and (table is None or (table.dim() == 1 and table.is_contiguous()))
            and x.is_contiguous()
            and x.numel()
        ):
            return autograd.apply_flat(x, table, backend, op)
        return autograd.apply(x, table, up, seed, backend, op)
    return backend.forward(op, x, table, up, seed)
