"""What torch.compile records, and when Inductor gets the formula and not the kernel.

Dynamo records each call as one composite operator, and so sets no guards on the code behind it.
That code runs once, on fake tensors, when the graph is traced further.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fourier_act.backends import Backend, inlined
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.contract.formulas import derived, needs_seed
from fourier_act.contract.op import Op
from fourier_act.contract.private import transforming
from fourier_act.ops import dispatch, registered
from fourier_act.toolchain import PACKAGE

# Up to this many elements, the call of a registered operator costs more than any formula.
SMALL = 16384
# A longer series is slow to compile, and no faster than the kernel.
MOST_PARAMETERS = 16


def _digest() -> str:
    folders = [PACKAGE / name for name in ("catalogue", "codegen", "contract", "backends", "ops")]
    sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


# PyTorch's cache on disk knows a graph by its operators' names, and outlives an upgrade of ours.
_OVERLOAD = f"v{_digest()}"


def operator(name: str, operands: Sequence[str], function: Callable[..., Tensor]) -> Any:
    """Takes the operands, a backend's name and an Op's fields; calls function(name, op, ...)."""

    def composite(*arguments: Any) -> Tensor:
        return function(*registered.unpack(arguments[len(operands) :]), *arguments[: len(operands)])

    qualified = f"fourier_act::{name}.{_OVERLOAD}"
    schema = f"({', '.join(operands)}, {registered.SETTINGS}) -> Tensor"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "CompositeImplicitAutograd", composite)
    return getattr(getattr(torch.ops.fourier_act, name), _OVERLOAD)


def takes(*tensors: Tensor | None) -> bool:
    """Under Dynamo: whether these can go to an operator."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) is not Tensor or tensor.is_nested):
            return not transforming() and dispatch.dispatchable(*tensors)
    return not transforming()


def backend_for(
    name: str, op: Op, elements: int, x: Tensor, table: Any, up: Any, in_block: bool = False
) -> Backend:
    """For a recorded call whose pass covers this many elements: the kernel, or the formula."""
    kernel = dispatch.for_forward(name, op, x, table, up)
    if name or needs_seed(op) or not isinstance(kernel, registered.Registered):
        return kernel
    formula = inlined.INLINED if inlined.takes(op) else dispatch.PLAIN
    # A size that may change counts as large, so that no size compiles again.
    if isinstance(elements, int) and elements <= SMALL:
        return formula if table is None or table.shape[-1] <= MOST_PARAMETERS else kernel
    # Between matrix products there are no neighbours to fuse with.
    if in_block or up is not None or op.packed or op.functor not in FUNCTORS:
        return kernel
    return formula if table is None or derived.is_arithmetic(op) else kernel
