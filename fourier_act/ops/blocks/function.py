"""The blocks' autograd Function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourier_act.backends import Backend
from fourier_act.contract.op import COMPUTE_DTYPE, Op
from fourier_act.contract.private import quick_apply
from fourier_act.ops import higher
from fourier_act.ops.blocks import passes, sealed
from fourier_act.ops.blocks.passes import Kept, Operands
from fourier_act.ops.blocks.products import without_autocast
from fourier_act.ops.saved import as_saved


class BlockSettings(NamedTuple):
    backend: Backend
    op: Op
    rows: int  # of a tile, or 0 for one tile
    recompute: bool
    is_sealed: bool


class Block(torch.autograd.Function):
    """The hidden tensors that it keeps are outputs too, which gives higher derivatives a way in."""

    @staticmethod
    def forward(ctx: Any, settings: BlockSettings, *tensors: Tensor | None) -> tuple[Any, ...]:
        backend, op, rows, recompute, is_sealed = settings
        operands, needs = Operands(*tensors), Operands(*ctx.needs_input_grad[1:])
        keep = operands.first_weight is not None and not recompute
        kept: list[passes.Hidden] = []
        if is_sealed:
            output = sealed.forward(backend.name, op, operands)
        else:
            output, kept = passes.forward(passes.checked(backend), op, operands, rows, keep)
        # Detached, so as to be no view: changing one in place is refused, or loses FSDP's hook.
        hidden = [None if each is None else each.detach() for tile in kept for each in tile]
        if keep:
            x = operands.x if needs.first_weight or needs.up_weight else None
            operands = operands._replace(x=x, first_bias=None, up_bias=None)
        ctx.save_for_backward(*operands._replace(last_bias=None), *hidden)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.shape, ctx.dtype = settings, output.shape, output.dtype
        return output.detach(), *hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *hidden_grads: Any) -> tuple[Any, ...]:
        backend, op, rows, _, is_sealed = ctx.settings
        needs = Operands(*ctx.needs_input_grad[1:])
        operands, hidden = _saved(ctx)
        if grad is None:
            grad = (hidden or operands)[0].new_zeros(ctx.shape)
        if is_sealed:
            return None, *sealed.backward(backend.name, op, operands, grad, needs)
        pairs = range(0, len(hidden), 2)
        kept = [Kept(hidden[i : i + 2], hidden_grads[i : i + 2]) for i in pairs]
        backend = higher.for_backward(backend, op, grad, *operands[:3])
        with without_autocast(grad):
            return None, *passes.backward(backend, op, operands, rows, grad, needs, kept)


def _saved(ctx: Any) -> tuple[Operands, tuple[Any, ...]]:
    x, table, up, seed, *rest = ctx.saved_tensors
    x, up, *rest = [as_saved(tensor, ctx.dtype) for tensor in (x, up, *rest)]
    table, seed = as_saved(table, COMPUTE_DTYPE[ctx.dtype]), as_saved(seed, torch.int64)
    return Operands(x, table, up, seed, *rest[:6]), tuple(rest[6:])


apply = quick_apply(Block)
