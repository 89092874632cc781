"""The blocks' autograd Function."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fourier_act.contract.checks import check_device
from fourier_act.contract.private import quick_apply
from fourier_act.ops import higher
from fourier_act.ops.blocks import passes, sealed
from fourier_act.ops.blocks.autocast import is_autocast, without_autocast
from fourier_act.ops.blocks.plan import Plan
from fourier_act.ops.blocks.products import SEED, Tensors, X
from fourier_act.ops.saved import as_saved


def recorded(plan: Plan, tensors: Tensors) -> Tensor:
    """The block's output, with autograd's record of it."""
    results = _block(plan, *tensors)
    if plan.saves_first:
        return _finish(results[0], (plan, tensors, results[1:]))  # type: ignore[no-any-return]
    return results[0]  # type: ignore[no-any-return]


class Block(torch.autograd.Function):
    """The hidden tensors that it keeps are outputs too, which gives higher derivatives a way in."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Any) -> tuple[Any, ...]:
        hidden: passes.Hidden = []
        if plan.saves_first:
            hidden = passes.first_projections(plan, tensors) if plan.keeps_hidden else []
            output = tensors[X].new_empty(()).expand(plan.output_shape)
        elif plan.is_sealed:
            output = sealed.forward(plan, tensors)
        else:
            output = passes.forward(plan, tensors, (), hidden if plan.keeps_hidden else None)
        saved = [*tensors, *hidden]
        for at in plan.unsaved:
            saved[at] = None
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.plan = plan
        # Detached, so as to be no view: changing one in place is refused, or loses FSDP's hook.
        return output.detach(), *hidden

    @staticmethod
    def backward(ctx: Any, grad: Any, *dkept: Any) -> tuple[Any, ...]:
        plan, tensors = ctx.plan, ctx.saved_tensors
        if plan.call.is_hooked:
            tensors = tuple(map(as_saved, tensors, plan.dtypes))
            # A forward kernel may run first, and cannot tell if all of its operands have moved.
            for each in () if grad is None else tensors:
                check_device(each, grad.device)
        count = len(plan.call.needs)
        tensors, kept = tensors[:count], list(tensors[count:])
        if grad is None:
            grad = (kept or tensors)[0].new_zeros(plan.output_shape)
        if plan.is_sealed:
            return None, *sealed.backward(plan, tensors, grad)
        backend = higher.for_backward(plan.backend, plan.call.op, grad, *tensors[:SEED])
        if backend is not plan.backend:  # Autograd or a tracer is watching.
            plan = replace(plan, backend=backend, add=torch.addmm)
            if torch.is_grad_enabled() and plan.last:  # Only a backward pass is differentiable.
                plan.wanted = plan.wanted._replace(value=plan.last.trains_a_matrix)
        if not is_autocast(grad):
            return None, *passes.backward(plan, tensors, grad, kept, dkept)
        with without_autocast(grad):
            return None, *passes.backward(plan, tensors, grad, kept, dkept)


class Finish(torch.autograd.Function):
    """The rest of a forward pass, in the place of the blank output that `Block` gave.

    A checkpoint's replay stops as soon as the last tensor is saved, and a Function saves after its
    forward. In this way the replay skips all that comes after the kept tensors.
    """

    @staticmethod
    def forward(ctx: Any, blank: Tensor, call: tuple[Plan, Tensors, Tensors]) -> Tensor:
        return passes.forward(*call).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


_block, _finish = quick_apply(Block), quick_apply(Finish)
