"""The activations' autograd Function. It keeps its inputs and nothing else."""

from typing import Any

import torch
from torch import Tensor

from fourier_act.backends import Backend
from fourier_act.contract.op import COMPUTE_DTYPE, Op, Wanted
from fourier_act.contract.private import quick_apply
from fourier_act.ops import higher, registered
from fourier_act.ops.saved import as_saved


def _keep(ctx: Any, operands: tuple[Tensor | None, ...], backend: Backend, op: Op) -> None:
    x, table, up, seed = operands
    # Dropout alone is its own transpose, and needs only the seed.
    only_masks = op.dropout and op.functor == "identity" and up is None and not op.packed
    ctx.save_for_backward(None if only_masks else x, table, up, seed)
    ctx.call = backend, op


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor | None,
        up: Tensor | None,
        seed: Tensor | None,
        call: tuple[Backend, Op],
    ) -> Tensor:
        backend, op = call
        _keep(ctx, (x, table, up, seed), backend, op)
        return backend.forward(op, x, table, up, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (backend, op), needs, dtype = ctx.call, ctx.needs_input_grad, grad.dtype
        x, table, up, seed = ctx.saved_tensors
        backend = higher.for_backward(backend, op, grad, x, table, up)
        seed = None if seed is None else as_saved(seed, torch.int64)
        if x is None:
            return backend.forward(op, grad, None, None, seed), *[None] * (len(needs) - 1)
        x = x if x.dtype is dtype else as_saved(x, dtype)
        up = None if up is None else as_saved(up, dtype)
        table = None if table is None else as_saved(table, COMPUTE_DTYPE[dtype])
        found = backend.backward(op, x, table, up, seed, grad, Wanted(*needs[:3]))
        return found[:3] + (None,) * (len(needs) - 3)


apply = quick_apply(Activate)


def _keep_operator_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    name, op = registered.unpack(inputs[4:])
    _keep(ctx, inputs[:4], registered.Registered(name), op)


# For those who call the registered operator themselves.
torch.library.register_autograd(
    "fourier_act::forward", Activate.backward, setup_context=_keep_operator_inputs
)
