"""Checks of a call's tensors. Kernels take raw pointers, so nothing reaches one unchecked."""

import torch
from torch import Tensor

from fourier_act.contract.arguments import checked_dropout
from fourier_act.contract.clamp import check_limits
from fourier_act.contract.formulas import needs_seed, signature
from fourier_act.contract.op import (
    COMPUTE_DTYPE,
    GATE_FIRST,
    GATE_LAST,
    INTERLEAVED,
    MAXOUT,
    ROWS_CENTERED,
    ROWS_SCALED,
    Op,
    Wanted,
)
from fourier_act.contract.results import output_shape

# Without its storage, a view's address is its offset. Few real addresses are as low, and an
# address is quicker to ask for than a storage.
_ABOVE_ANY_OFFSET = 2**40


def check_floating(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in COMPUTE_DTYPE:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def _check_like(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    check_floating(name, tensor)
    if tensor.shape != shape or tensor.dtype != x.dtype or tensor.device != x.device:
        raise ValueError(
            f"{name} must have shape {tuple(shape)}, {x.dtype} and device {x.device}, "
            f"got {tuple(tensor.shape)}, {tensor.dtype} and {tensor.device}"
        )


def _gate_shape(op: Op, x: Tensor, up: Tensor | None) -> tuple[int, ...]:
    is_known = op.packed in (GATE_FIRST, GATE_LAST, INTERLEAVED)
    if not is_known or op.functor == MAXOUT or up is not None:
        raise ValueError(f"packed must be 0, or 1 to 3 for a gate with no up, got {op.packed}")
    if x.dim() == 0 or x.shape[-1] % 2:
        raise ValueError(
            f"x must hold the gate and up side by side on its last axis, got shape {tuple(x.shape)}"
        )
    return output_shape(op, x)


def check_operands(op: Op, x: Tensor, table: Tensor | None, up: Tensor | None) -> None:
    """What a caller of a module or function can get wrong."""
    check_floating("x", x)
    if up is not None:
        _check_like("up", up, x.shape, x)
    shape = _gate_shape(op, x, up) if op.packed else x.shape
    if op.clamp and (op.rows or not (op.packed or up is not None)):
        raise ValueError("clamp must be empty for a call with no gate, or with row statistics")
    if op.rows and x.dim() == 0:
        raise ValueError("x must have a last axis to take row statistics over, got a 0-d tensor")
    if table is None:
        return
    if table.device != x.device:
        raise ValueError(
            f"x is on device {x.device} and the activation's parameters are on {table.device}; "
            "they must be on the same device"
        )
    if table.dim() == 2:
        if not -x.dim() <= op.axis < x.dim():
            raise ValueError(f"axis {op.axis} is out of range for x of shape {tuple(x.shape)}")
        if shape[op.axis] != table.shape[0]:
            raise ValueError(
                f"x must have {table.shape[0]} channels on axis {op.axis}, got shape {tuple(shape)}"
            )


def check_memory(first: Tensor, *others: Tensor | None) -> None:
    """What can change after a kind of call was checked, or between forward and backward.

    FSDP frees a storage and leaves its tensors as they were. Offloading moves a saved tensor.
    """
    index = first.get_device()
    if first.data_ptr() < _ABOVE_ANY_OFFSET:
        _check_closely(first, first)
    for t in others:
        if t is not None and (t.data_ptr() < _ABOVE_ANY_OFFSET or t.get_device() != index):
            _check_closely(t, first)


def _check_closely(t: Tensor, first: Tensor) -> None:
    check_device(t, first.device)
    if first.numel() and not (t.is_meta or t.untyped_storage().data_ptr()):
        raise RuntimeError(f"a tensor of shape {tuple(t.shape)} has had its storage freed")


def check_device(saved: Tensor | None, device: torch.device) -> None:
    if saved is not None and saved.device != device:
        raise RuntimeError(
            f"a tensor that was saved for backward must stay on {device}, and is on {saved.device}"
        )


def check_call(
    op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
) -> None:
    """All that kernels assume, for a direct call of a registered op."""
    check_operands(op, x, table, up)
    checked_dropout(op.dropout)
    if op.first < 0 or op.first % 8:
        raise ValueError(f"first must be a multiple of 8, and not negative, got {op.first}")
    if op.clamp:
        check_limits(op.clamp)
    expected = signature(op)
    if len(op.constants) != expected.constants:
        raise ValueError(f"{op.functor} takes {expected.constants} constants, got {op.constants}")
    if op.rows and (op.rows not in (ROWS_CENTERED, ROWS_SCALED) or op.rows != expected.rows):
        raise ValueError(f"rows must be 0 or {expected.rows} for {op.functor}, got {op.rows}")
    if table is None:
        if expected.width:
            raise ValueError(f"{op.functor} needs a table of {expected.width} parameters")
    elif not 1 <= table.dim() <= 2 - bool(op.rows) or not 0 < table.shape[-1] == expected.width:
        raise ValueError(
            f"table must hold {expected.width} parameters for {op.functor}, shared or (without "
            f"row statistics) per channel, got shape {tuple(table.shape)}"
        )
    elif table.dtype != COMPUTE_DTYPE[x.dtype]:
        raise TypeError(f"table must be {COMPUTE_DTYPE[x.dtype]} for {x.dtype}, got {table.dtype}")
    if needs_seed(op) != (seed is not None):
        raise ValueError("seed must be given exactly when there is dropout or training noise")
    if seed is not None and (seed.dtype, seed.shape, seed.device) != (torch.int64, (), x.device):
        raise ValueError(f"seed must be a 0-d int64 tensor on {x.device}")
    if op.functor == MAXOUT and (x.dim() < 2 or not x.shape[-2] or up is not None or op.dropout):
        raise ValueError("maxout takes x of shape (..., pieces, dim), with no gate or dropout")


def check_backward(
    op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, grad: Tensor, wanted: Wanted
) -> None:
    selects = op.functor == MAXOUT
    _check_like("grad", grad, output_shape(op, x), x)
    possible = Wanted(
        dx=True,
        dtable=table is not None,
        dup=up is not None,
        value=not selects,
        dx_sums=wanted.dx and x.dim() > 0 and not selects,
        dup_sums=wanted.dup and x.dim() > 0,
    )
    for name, want, can in zip(Wanted._fields, wanted, possible, strict=True):
        if want and not can:
            raise ValueError(f"wanted asks for {name}, which this call does not have")
