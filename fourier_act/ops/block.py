"""A block as one autograd Function: its matrix products, and the fused pass between them."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from fourier_act.backends import Backend, requested
from fourier_act.contract.checks import check_operands
from fourier_act.contract.formulas.plain import column_sums
from fourier_act.contract.op import COMPUTE_DTYPE, Op, Wanted
from fourier_act.contract.private import quick_apply
from fourier_act.ops import compiled, dispatch
from fourier_act.ops.activate import as_saved
from fourier_act.ops.dispatch import PLAIN
from fourier_act.ops.router import activate, prepare


class Operands(NamedTuple):
    """Of last(dropout(f(first(x); table) * up)), where `up` is given or is a projection of x.

    A projection without a weight is left out.
    """

    x: Any
    table: Any = None
    up: Any = None
    first_weight: Any = None
    first_bias: Any = None
    up_weight: Any = None
    up_bias: Any = None
    last_weight: Any = None
    last_bias: Any = None


def block(op: Op, *tensors: Tensor | None) -> Tensor:
    """Takes all of the `Operands`."""
    if is_dynamo_compiling() and compiled.takes(*tensors):
        output: Tensor = _recorded(*tensors, requested.name, *op)
        return output
    if not torch.is_grad_enabled():
        return _forward(activate, op, tensors, None)[0]
    operands = Operands(*tensors)
    return _run(dispatch.for_forward(requested.name, op, *operands[:3]), op, operands)


def _when_compiled(name: str, op: Op, *tensors: Tensor | None) -> Tensor:
    operands = Operands(*tensors)
    x, weight = operands.x, operands.first_weight
    hidden = x.numel() if weight is None else x.numel() // x.shape[-1] * weight.shape[0]
    return _run(compiled.backend_for(name, op, hidden, *operands[:3], in_block=True), op, operands)


_recorded = compiled.operator(
    "block", [f"Tensor? {name}" for name in Operands._fields], _when_compiled
)


def _run(backend: Backend, op: Op, operands: Operands) -> Tensor:
    table, seed = prepare(op, operands.x, operands.table)
    if table is not operands.table:
        operands = operands._replace(table=table)
    trains = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in operands
    )
    if backend is PLAIN or not trains:
        return _forward(partial(_checked, backend), op, operands, seed)[0]
    output: Tensor = _apply((backend, op), seed, *_autocast(operands))[0]
    return output


def _checked(backend: Backend, op: Op, x: Tensor, table: Any, up: Any, seed: Any) -> Tensor:
    check_operands(op, x, table, up)
    return backend.forward(op, x, table, up, seed)


def _is_autocast(x: Tensor) -> bool:
    device = x.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _autocast(operands: Operands) -> Operands:
    """The products' operands, as autocast would give them to each nn.Linear."""
    if not _is_autocast(operands.x):
        return operands
    dtype = torch.get_autocast_dtype(operands.x.device.type)
    names = [*Operands._fields[3:], *["x"] * (operands.first_weight is not None)]
    given = {name: getattr(operands, name) for name in names}
    return operands._replace(
        **{n: t.to(dtype) for n, t in given.items() if t is not None and t.dtype != torch.float64}
    )


def _forward(
    fused_pass: Any, op: Op, operands: Operands, seed: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, and the two operands of the fused pass."""
    x, table, up, first_weight, first_bias, up_weight, up_bias, last_weight, last_bias = operands
    hidden = x if first_weight is None else linear(x, first_weight, first_bias)
    if up_weight is not None:
        up = linear(x, up_weight, up_bias)
    value = fused_pass(op, hidden, table, up, seed)
    return value if last_weight is None else linear(value, last_weight, last_bias), hidden, up


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _weight_gradient(grad: Tensor, given: Tensor, weight: Tensor) -> Tensor:
    """Laid out as the weight is, so that autograd can adopt it without a copy."""
    grad, given = _rows(grad), _rows(given)
    return grad.t().mm(given) if weight.is_contiguous() else given.t().mm(grad).t()


class Block(torch.autograd.Function):
    """What it projects is also an output, through which a higher derivative reaches the inputs."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Backend, Op], seed: Tensor | None, *tensors: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (backend, op), operands = call, Operands(*tensors)
        output, hidden, up = _forward(partial(_checked, backend), op, operands, seed)
        needs = Operands(*ctx.needs_input_grad[2:])
        ctx.set_materialize_grads(False)
        ctx.call, ctx.output = call, (output.shape, output.dtype)
        projects = operands.first_weight is not None
        if projects:
            hidden, up = hidden.detach(), None if up is None else up.detach()
        x = operands.x if needs.first_weight or needs.up_weight else None
        weights = operands.first_weight, operands.up_weight, operands.last_weight
        ctx.save_for_backward(seed, operands.table, x, hidden, up, *weights)
        # Detached, so as to be no view: changing one in place is refused, or loses FSDP's hook.
        return (output.detach(), hidden, up) if projects else (output.detach(),)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *through: Tensor | None) -> tuple[Any, ...]:
        (backend, op), (shape, dtype) = ctx.call, ctx.output
        needs = Operands(*ctx.needs_input_grad[2:])
        seed, table, *kept = ctx.saved_tensors
        x, hidden, up, first_weight, up_weight, last_weight = [as_saved(t, dtype) for t in kept]
        seed, table = as_saved(seed, torch.int64), as_saved(table, COMPUTE_DTYPE[dtype])
        if grad is None:
            grad = hidden.new_zeros(shape)
        with (
            torch.autocast(grad.device.type, enabled=False) if _is_autocast(grad) else nullcontext()
        ):
            wanted = Wanted(
                dx=needs.x or needs.first_weight or needs.first_bias,
                dtable=needs.table,
                dup=up is not None
                and (
                    needs.up
                    or needs.up_weight
                    or needs.up_bias
                    or (needs.x and up_weight is not None)
                ),
                value=needs.last_weight,
                dx_sums=needs.first_bias,
                dup_sums=needs.up_bias,
            )
            upstream = (
                grad if last_weight is None else _rows(grad).mm(last_weight).view(hidden.shape)
            )
            backend = dispatch.for_backward(backend, op, grad, hidden, table, up)
            found = backend.backward(op, hidden, table, up, seed, upstream, wanted)
            del upstream
            dhidden, dtable, dup, value, first_bias, up_bias = found
            if through and through[0] is not None and dhidden is not None:
                dhidden = dhidden + through[0]
                first_bias = column_sums(dhidden) if needs.first_bias else None
            if through and through[1] is not None and dup is not None:
                dup = dup + through[1]
                up_bias = column_sums(dup) if needs.up_bias else None
            dx = dhidden if needs.x else None
            if needs.x and first_weight is not None:
                dx = _rows(dhidden).mm(first_weight)
                if up_weight is not None:
                    dx = dx.addmm(_rows(dup), up_weight)
                dx = dx.view(*hidden.shape[:-1], first_weight.shape[1])
            return (
                None,
                None,
                *Operands(
                    dx,
                    dtable,
                    dup if needs.up else None,
                    _weight_gradient(dhidden, x, first_weight) if needs.first_weight else None,
                    first_bias,
                    _weight_gradient(dup, x, up_weight) if needs.up_weight else None,
                    up_bias,
                    _weight_gradient(grad, value, last_weight) if needs.last_weight else None,
                    _rows(grad).sum(0) if needs.last_bias else None,
                ),
            )


_apply = quick_apply(Block)
