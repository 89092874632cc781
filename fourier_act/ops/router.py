"""Checks a call, and sends it to a fused backend or to the plain formula."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fourier_act.backends import Backend, known, requested
from fourier_act.backends.kernel_backend import KernelBackend
from fourier_act.contract.checks import check_floating, check_operands
from fourier_act.contract.formulas import needs_seed
from fourier_act.contract.op import COMPUTE_DTYPE, IDENTITY, Op, halves
from fourier_act.contract.results import memory_order
from fourier_act.ops import compiled, dispatch, nested, proxies
from fourier_act.ops.activate import apply
from fourier_act.ops.dispatch import PLAIN
from fourier_act.ops.distributed import is_distributed
from fourier_act.ops.distributed.local_shards import refuse_misread_shard


class _Observer(threading.local):
    """If set, it is told the result and the arguments of each kernel call that autograd records."""

    note: Callable[..., None] | None = None


observer = _Observer()


def activate(
    op: Op,
    x: Tensor,
    table: Tensor | None = None,
    up: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """dropout(f(x; table) * up), for the functor f that `op` names."""
    if is_dynamo_compiling():
        if compiled.takes(x, table, up):
            # An error from inside the operator would lose its type. Each check costs guards.
            if table is not None or up is not None or not (x.is_floating_point() and x.dim()):
                check_operands(op, x, table, up)
            output: Tensor = _recorded(x, table, up, seed, requested.name, *op)
            return output
        return _without_kernels(op, x, table, up, seed)
    kind = dispatch.kind_of_call(op, x, table, up)
    backend = known.CALLS.get(kind)
    if backend is not None:
        return _run(backend, op, x, table, up, seed)
    backend = dispatch.for_forward(requested.name, op, x, table, up)
    if backend is PLAIN:
        return _without_kernels(op, x, table, up, seed)
    output = _check_and_run(backend, op, x, table, up, seed)
    is_ready = not needs_seed(op) and (table is None or table.dtype is COMPUTE_DTYPE[x.dtype])
    if type(backend) is KernelBackend and is_ready:
        known.remember(kind, backend.planned_for(op, x, table, up))
    return output


def _without_kernels(
    op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
) -> Tensor:
    """For operands that no kernel takes as they are. Their dense or local parts may do."""
    if proxies.is_proxy(x):
        return proxies.record(activate, op, x, table, up)
    if op.packed and isinstance(x, Tensor) and (x.is_nested or is_distributed(x)):
        gate, up = halves(op.packed, x)
        return activate(op._replace(packed=0), gate, table, up, seed)
    if isinstance(x, Tensor) and x.is_nested:
        return nested.activate(activate, op, x, table, up)
    if is_distributed(x) or is_distributed(table) or is_distributed(up):
        from fourier_act.ops.distributed import sharded

        check_operands(op, x, table, up)
        table, seed = prepare(op, x, table, seed)
        return sharded.activate(activate, op, x, table, up, seed)
    return _check_and_run(PLAIN, op, x, table, up, seed)


def prepare(
    op: Op, x: Tensor, table: Tensor | None, seed: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """The table in the dtype that x is computed in, and a seed if one is needed."""
    if table is not None and table.dtype is not COMPUTE_DTYPE[x.dtype]:
        check_floating("the activation's parameters", table)
        table = table.to(COMPUTE_DTYPE[x.dtype])
    if seed is None and needs_seed(op):
        seed = new_seed(x)
    return table, seed


def new_seed(x: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, (), device=x.device)


def _check_and_run(
    backend: Backend,
    op: Op,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
) -> Tensor:
    check_operands(op, x, table, up)
    table, seed = prepare(op, x, table, seed)
    if seed is not None and not (x.is_contiguous() or op.packed):
        order = memory_order(x.shape, x.stride())
        if order != tuple(range(x.dim())) and not (op.rows and order[-1] != x.dim() - 1):
            return _run_permuted(backend, op, x, table, up, seed, order)
    return _run(backend, op, x, table, up, seed)


def _run(
    backend: Backend,
    op: Op,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
) -> Tensor:
    if torch.is_grad_enabled() and (
        x.requires_grad
        or (table is not None and table.requires_grad)
        or (up is not None and up.requires_grad)
    ):
        if table is not None or op.rows:
            refuse_misread_shard(op, x, table)
        if backend is not PLAIN:
            output: Tensor = apply(x, table, up, seed, (backend, op))
            if observer.note:
                observer.note(output, op, x, table, up, seed)
            return output
    return backend.forward(op, x, table, up, seed)


def _run_permuted(
    backend: Backend,
    op: Op,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor,
    order: tuple[int, ...],
) -> Tensor:
    """Random bits go by the logical index, so make that the index in memory, and copy nothing."""
    if table is not None and table.dim() == 2:
        op = op._replace(axis=order.index(op.axis % x.dim()))
    up = None if up is None else up.permute(order)
    output = _run(backend, op, x.permute(order), table, up, seed)
    return output.permute([order.index(axis) for axis in range(x.dim())])


def _when_compiled(name: str, op: Op, x: Tensor, *others: Tensor | None) -> Tensor:
    table, up, seed = others
    if op == IDENTITY and up is None and not name:
        check_floating("x", x)
        return x
    backend = compiled.backend_for(name, op, x.numel(), x, table, up)
    return _check_and_run(backend, op, x, table, up, seed)


_recorded = compiled.operator(
    "activate", ["Tensor x", "Tensor? table", "Tensor? up", "Tensor? seed"], _when_compiled
)
