"""The one place that picks how a call reaches a backend: directly, or by a registered operator."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fourier_act import backends
from fourier_act.backends import Backend
from fourier_act.backends.inlined import INLINED
from fourier_act.contract.formulas import plain
from fourier_act.contract.op import Gradients, Op, Wanted
from fourier_act.contract.private import (
    TRANSPARENT_SUBCLASSES,
    count_dispatch_modes,
    has_storage,
    is_lazy_zero,
    transforming,
)
from fourier_act.ops.registered import Registered

ORDINARY_TYPES = (Tensor, torch.nn.Parameter)


class _Plain:
    """The plain formula in the caller's own graph, where autograd and any tracer can see it."""

    name = "reference"

    def forward(
        self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        return plain.forward(op, x, table, up, seed)

    def backward(
        self,
        op: Op,
        x: Tensor,
        table: Tensor | None,
        up: Tensor | None,
        seed: Tensor | None,
        grad: Tensor,
        wanted: Wanted,
    ) -> Gradients:
        return plain.gradients(op, x, table, up, seed, grad, wanted)


PLAIN = _Plain()


def for_forward(name: str, op: Op, x: Tensor, *others: Tensor | None) -> Backend:
    """The way to the named backend, or the default one for "". PLAIN if there is none."""
    if transforming() or x is None:
        return PLAIN
    if in_memory(x, *others):
        return backends.choose(name, op, x)
    return Registered(name) if dispatchable(x, *others) else PLAIN


def for_backward(forward: Backend, op: Op, grad: Tensor, *saved: Tensor | None) -> Backend:
    """The way back for a call that went to `forward`."""
    if torch.is_grad_enabled() or transforming():  # A kernel's results are not differentiable.
        return PLAIN
    if forward is INLINED or (type(forward) is not Registered and in_memory(grad)):
        return forward
    return for_forward(forward.name, op, grad, *saved)


def kind_of_call(op: Op, x: Tensor, table: Tensor | None, up: Tensor | None) -> Any:
    """All that the checks and the plan of a direct call depend on. None if it cannot be direct."""
    if transforming() or x is None or not in_memory(x, table, up):
        return None
    return (
        backends.requested.name,
        op,
        x.shape,
        x.stride(),
        x.dtype,
        x.device,
        None if table is None else (table.shape, table.stride(), table.dtype, table.device),
        None if up is None else (up.shape, up.stride(), up.dtype, up.device),
    )


def in_memory(*tensors: Tensor | None) -> bool:
    """Whether the values are what data_ptr points at, and no tracer needs to see the call."""
    if is_dynamo_compiling() or count_dispatch_modes():
        return False
    for t in tensors:
        if t is not None and (
            type(t) not in ORDINARY_TYPES
            or not has_storage(t)
            or t.is_neg()
            or is_lazy_zero(t)
            or t.is_nested
        ):
            return False
    return True


def dispatchable(*tensors: Tensor | None) -> bool:
    """Whether the registered operators can take these; the dispatcher resolves lazy views."""
    for t in tensors:
        if t is None:
            continue
        if not isinstance(t, Tensor) or t.is_nested:
            return False
        if type(t).__name__ in TRANSPARENT_SUBCLASSES:
            continue
        if type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return False
        if not is_compiling() and not has_storage(t):  # sparse, or batched by the old vmap
            return False
    return True
