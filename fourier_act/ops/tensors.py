"""Which tensors a kernel may be given, and in which order of axes."""

from functools import lru_cache

import torch
from torch import Tensor, compiler
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_HAS_FLAG = hasattr(compiler, "_is_exporting_flag")
_PENDING = "AsyncCollectiveTensor"
_has_storage = torch._C._has_storage
_in_func_transform = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_trace = torch._C._get_tracing_state


def in_memory(*tensors: Tensor | None) -> bool:
    """Whether the values are what data_ptr points at, and no tracer needs to see the call."""
    if is_compiling() or _dispatch_modes():
        return False
    for t in tensors:
        if t is not None and (
            type(t) not in _ORDINARY_TYPES
            or not _has_storage(t)
            or t.is_neg()
            or t._is_zerotensor()
            or t.is_nested
        ):
            return False
    return True


def exporting() -> bool:
    # Under torch.compile, torch 2.11 answers True to is_exporting(). The flag itself is right.
    return compiler._is_exporting_flag if _HAS_FLAG else compiler.is_exporting()


def transforming() -> bool:
    """Whether an exporter, torch.func or forward-mode AD needs to see standard operators."""
    if _in_func_transform() or forward_ad._current_level >= 0 or exporting():
        return True
    return _jit_trace() is not None


def dispatchable(*tensors: Tensor | None) -> bool:
    """Whether the registered operators can take these; the dispatcher resolves lazy views."""
    for t in tensors:
        if t is None:
            continue
        if t.is_nested:
            return False
        # The dispatcher waits for a collective's result.
        if isinstance(t, FakeTensor | FunctionalTensor) or type(t).__name__ == _PENDING:
            continue
        if type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return False
        if not is_compiling() and not _has_storage(t):  # sparse, or batched by the old vmap
            return False
    return True


def memory_order(x: Tensor) -> tuple[int, ...]:
    """The axes from the largest stride to the smallest. Broadcast and unit axes stay in place."""
    # A tracer's sizes may be symbolic, and cannot key a cache.
    return (_remembered_order if in_memory(x) else _order)(x.shape, x.stride())


def _order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    movable = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis] != 0]
    order = list(range(len(shape)))
    # Counted and not sorted, because strides may be symbolic.
    for axis in movable:
        place = 0
        for other in movable:
            if strides[other] > strides[axis] or (other < axis and strides[other] == strides[axis]):
                place += 1
        order[movable[place]] = axis
    return tuple(order)


_remembered_order = lru_cache(maxsize=1024)(_order)


def as_saved(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """In its own dtype. A saved-tensor hook may hand back another, which a kernel misreads."""
    if tensor.dtype == dtype:
        return tensor
    if not dtype.is_floating_point:
        raise TypeError(f"a saved-tensor hook must keep the seed {dtype}, got {tensor.dtype}")
    return tensor.to(dtype)
