"""The autograd Functions of the activations. They keep their inputs and nothing else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fourier_act.backends import Backend
from fourier_act.backends.fused import Fused
from fourier_act.contract.formulas import plain
from fourier_act.contract.op import COMPUTE_DTYPE, Gradients, Op, Wanted
from fourier_act.ops import registered
from fourier_act.ops.tensors import as_saved, dispatchable, in_memory, transforming


def gradients(
    backend: Backend,
    op: Op,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
    grad: Tensor,
    wanted: Wanted,
) -> Gradients:
    """One fused backward pass, or the plain formula's where the result must be differentiable."""
    x = as_saved(x, grad.dtype)
    table = None if table is None else as_saved(table, COMPUTE_DTYPE[grad.dtype])
    up = None if up is None else as_saved(up, grad.dtype)
    seed = None if seed is None else as_saved(seed, torch.int64)
    if not (torch.is_grad_enabled() or transforming()):
        if in_memory(grad):
            return backend.backward(op, x, table, up, seed, grad, wanted)
        if dispatchable(grad):
            return registered.Registered(backend.name).backward(
                op, x, table, up, seed, grad, wanted
            )
    return plain.gradients(op, x, table, up, seed, grad, wanted)


def _input_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    x, table, up, seed = ctx.saved_tensors
    found = gradients(ctx.backend, ctx.op, x, table, up, seed, grad, Wanted(*needs[:3]))
    return found[:3] + (None,) * (len(needs) - 3)


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor | None,
        up: Tensor | None,
        seed: Tensor | None,
        backend: Backend,
        op: Op,
    ) -> Tensor:
        ctx.save_for_backward(x, table, up, seed)
        ctx.backend, ctx.op = backend, op
        return backend.forward(op, x, table, up, seed)

    backward = staticmethod(_input_gradients)


class ActivateFlat(torch.autograd.Function):
    """The commonest call, which needs no plan: contiguous x, a shared table, and nothing else."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor | None, backend: Fused, op: Op) -> Tensor:
        ctx.save_for_backward(x, table)
        size, output = x.numel(), torch.empty_like(x)
        layout = (1, 1, size, size, size, size)
        ctx.call = backend, op, layout
        backend.forward_kernel(op, layout, x, table, None, None, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, table), (backend, op, layout) = ctx.saved_tensors, ctx.call
        wants_dx, wants_dtable = ctx.needs_input_grad[:2]
        if (
            torch.is_grad_enabled()
            or transforming()
            or not (in_memory(grad) and grad.is_contiguous())
            # A saved-tensor hook may hand back another layout or dtype.
            or not (x.is_contiguous() and x.dtype is grad.dtype)
            or not (table is None or table.is_contiguous())
            or not (table is None or table.dtype is COMPUTE_DTYPE[x.dtype])
        ):
            wanted = Wanted(wants_dx, wants_dtable)
            return *gradients(backend, op, x, table, None, None, grad, wanted)[:2], None, None
        dx = torch.empty_like(x) if wants_dx else None
        dtable = torch.empty_like(table) if wants_dtable else None
        backend.backward_kernel(
            op, layout, x, table, None, None, grad, dx, dtable, None, None, None, None
        )
        return dx, dtable, None, None


def _unwrapped(function: Any) -> Callable[..., Tensor]:
    """Its `apply`, without the Python wrappers that serve torch.func: a tenth of a small call."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


apply, apply_flat = _unwrapped(Activate), _unwrapped(ActivateFlat)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    name, ctx.op = registered.unpack(inputs[4:])
    ctx.backend = registered.Registered(name)


torch.library.register_autograd(
    "fourier_act::forward", _input_gradients, setup_context=_keep_inputs
)
