"""Finds the plan of a block's call, and sends the call to its Function or to its forward pass."""

from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fourier_act.backends import known, requested
from fourier_act.contract.checks import check_floating
from fourier_act.contract.op import IDENTITY, Op
from fourier_act.contract.private import saved_tensor_hooks
from fourier_act.ops import compiled, dispatch
from fourier_act.ops.blocks import function, onednn, passes, sealed
from fourier_act.ops.blocks.autocast import is_autocast, product_dtype
from fourier_act.ops.blocks.plan import BlockCall, Form, Plan, make_plan
from fourier_act.ops.blocks.products import SEED, TABLE, UP, WEIGHTS, Tensors, X
from fourier_act.ops.dispatch import PLAIN, in_memory
from fourier_act.ops.registered import Registered
from fourier_act.ops.router import new_seed, prepare

_shape_of = attrgetter("shape")


def block(op: Op, form: Form, tensors: list[Any], recompute: bool = False) -> Tensor:
    """With `recompute`, which needs a first projection, only x is kept for backward.

    The tensors are ordinary ones, no transform is active, and the op treats all rows alike.
    """
    if is_dynamo_compiling():
        recorded = _recorded_recomputing if recompute else _recorded
        output: Tensor = recorded(tensors, *sealed.encoded(form), requested.name, *op)
        return output
    x, table, up = tensors[X], tensors[TABLE], tensors[UP]
    if is_autocast(x) or form[0] or form[1] or form[2]:
        _cast(form, tensors)
        x = tensors[X]
    needs = _needs(tensors)
    call = op, form, needs, recompute, bool(needs) and saved_tensor_hooks() is not None
    kind = in_memory(x, table, up) and (
        call,
        requested.name,
        x.shape,
        x.dtype,
        x.device,
        tuple(map(_shape_of, tensors[WEIGHTS::2])),
        None if table is None else (table.shape, table.stride(), table.device),
        None if up is None else (up.shape, up.dtype, up.device),
        onednn.suits(x, tensors[WEIGHTS]),
    )
    plan = known.CALLS.get(kind)
    if plan is None:
        check_floating("x", x)
        backend = dispatch.for_forward(requested.name, op, x, table, up)
        plan = make_plan(backend, BlockCall(*call), tensors)
        if kind:
            known.remember(kind, plan)
    return _run(plan, tensors)


def _when_compiled(
    recompute: bool, name: str, op: Op, given: Tensors, counts: list[int], terms: list[float]
) -> Tensor:
    form, tensors = sealed.decoded(counts, terms), list(given)
    _cast(form, tensors)
    x = tensors[X]
    hidden = x.numel() if form[0] is None else x.numel() // x.shape[-1] * tensors[WEIGHTS].shape[0]
    backend = compiled.backend_for(name, op, hidden, x, tensors[TABLE], tensors[UP], in_block=True)
    call = BlockCall(op, form, _needs(tensors), recompute, is_hooked=False)
    plan = make_plan(backend, call, tensors, may_tile=False)
    plan.is_sealed = recompute and plan.last is not None and isinstance(backend, Registered)
    return _run(plan, tensors)


_recorded = compiled.operator("block", sealed.OPERANDS, partial(_when_compiled, False))
_recorded_recomputing = compiled.operator(
    "recomputing", sealed.OPERANDS, partial(_when_compiled, True)
)


def _cast(form: Form, tensors: list[Any]) -> None:
    """As autocast would for each nn.Linear. Low-rank terms take the dtype of x in any case."""
    if is_autocast(tensors[X]):
        for at in (*([] if form[0] is None else [X]), *range(WEIGHTS, len(tensors))):
            if tensors[at] is not None:
                tensors[at] = tensors[at].to(product_dtype(tensors[at]))
    dtype, at = tensors[X].dtype, WEIGHTS
    for terms in form:
        if terms is not None:
            low_rank = slice(at + 2, at := at + 2 + 2 * len(terms))
            tensors[low_rank] = [t if t.dtype is dtype else t.to(dtype) for t in tensors[low_rank]]


def _run(plan: Plan, tensors: list[Any]) -> Tensor:
    if tensors[TABLE] is not None:
        tensors[TABLE] = prepare(IDENTITY, tensors[X], tensors[TABLE])[0]
    if plan.draws and tensors[SEED] is None:
        tensors[SEED] = new_seed(tensors[X])
    if not plan.call.needs:
        return sealed.forward(plan, tensors) if plan.is_sealed else passes.forward(plan, tensors)
    # If only the last projection trains, its input is less to keep than a gate's two.
    if plan.backend is PLAIN or plan.trains_last_alone:
        return passes.forward(replace(plan, add=torch.addmm), tensors)
    return function.recorded(plan, tensors)


def _needs(tensors: Tensors) -> tuple[bool, ...]:
    """Whether each one needs a gradient. Empty if none does."""
    if not torch.is_grad_enabled():
        return ()
    needs = [each is not None and each.requires_grad for each in tensors]
    return tuple(needs) if True in needs else ()
