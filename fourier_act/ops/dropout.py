"""Dropout alone, through the kernels. It keeps a seed for backward, and no mask."""

from typing import Any

import torch
from torch import Tensor

from fourier_act import backends
from fourier_act.contract.formulas import plain
from fourier_act.contract.op import Op
from fourier_act.ops.direct import backend_of, in_row_major_order, specialised
from fourier_act.ops.router import activate, prepare
from fourier_act.ops.tensors import as_saved, dispatchable, transforming


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    op = specialised(Op("identity", dropout=rate))
    if not in_row_major_order(x):
        return activate(op, x)
    _, seed = prepare(op, x, None, None)
    return _masked(x, seed, backends.requested.name, op)


def _masked(x: Tensor, seed: Tensor | None, name: str, op: Op) -> Tensor:
    if transforming() or not dispatchable(x):
        return plain.forward(op, x, None, None, seed)
    if torch.is_grad_enabled() and x.requires_grad:
        output: Tensor = _Dropout.apply(x, seed, name, op)
        return output
    return backend_of(name, op, x).forward(op, x, None, None, seed)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Tensor, name: str, op: Op) -> Tensor:
        ctx.save_for_backward(seed)
        ctx.name, ctx.op = name, op
        return backend_of(name, op, x).forward(op, x, None, None, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        seed = as_saved(ctx.saved_tensors[0], torch.int64)
        # Masking is its own transpose, so this is differentiable to any order.
        return _masked(grad, seed, ctx.name, ctx.op), None, None, None
