"""For the Functions that call a backend themselves, and not by way of the router."""

import torch
from torch import Tensor

from fourier_act import backends
from fourier_act.contract.op import Op
from fourier_act.ops.registered import Registered
from fourier_act.ops.tensors import in_memory, memory_order


def backend_of(name: str, op: Op, x: Tensor, *others: Tensor | None) -> backends.Backend:
    """The backend for dispatchable operands: called directly, or where a tracer can see it."""
    return backends.choose(name, op, x) if in_memory(x, *others) else Registered(name)


def in_row_major_order(x: Tensor) -> bool:
    """Whether a backend, given x as it is, gives the mask and layout that the router would."""
    return x.is_contiguous() or memory_order(x) == tuple(range(x.dim()))


def specialised(op: Op) -> Op:
    """With dynamic shapes a module's floats are symbolic, which Dynamo fails on in a Function."""
    if not torch.compiler.is_dynamo_compiling():
        return op
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return op._replace(
        constants=tuple([guard_scalar(constant) for constant in op.constants]),
        centering=guard_scalar(op.centering),
        dropout=guard_scalar(op.dropout),
    )
