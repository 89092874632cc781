"""Launching, and all that differs between a GPU and Triton's interpreter."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

INTERPRETED: bool = triton.knobs.runtime.interpret

Queue = tuple[int, int]  # a device's index, and its stream
Tensors = tuple[Tensor | None, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


def device_function(function: Function) -> Function:
    """`triton.jit`, less the millisecond that the interpreter spends on each nested call.

    The interpreter then leaves a number that is assigned to a name as it is, where the compiler
    makes it a float32. Use `tl.full` for those.
    """
    return function if INTERPRETED else cast(Function, triton.jit(function))


def source_key(function: Callable[..., Any]) -> str:
    """A hash of a device function's source, with all that it calls."""
    return str(id(function)) if INTERPRETED else str(cast(Any, function).cache_key)


def compiler_options(plan: Any) -> dict[str, Any]:
    """Unless it is asked to fuse multiply and add, Triton 3.9 warns, and 3.10 will not fuse."""
    return {"num_warps": plan.warps, "enable_fp_fusion": True}


class Kernel:
    """`triton.jit`, with a quicker launch.

    The parameters are tensors, then numbers that may take any value without a new compilation, and
    last one constexpr, which must also settle the warps and the length of any tuple.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        counts = [name for name, kind in function.__annotations__.items() if kind is tl.int64]
        self.jit = triton.jit(function, do_not_specialize=counts)
        self._compiled: dict[tuple[object, ...], Any] = {}

    def launch(
        self, queue: Queue, programs: int, plan: Any, tensors: Tensors, numbers: tuple[object, ...]
    ) -> None:
        """The queue's device must be the current one."""
        if INTERPRETED:
            with _interpreter_state, np.errstate(all="ignore"):
                self.jit[(programs,)](*tensors, *numbers, plan)
            return
        # Triton takes longer to find its compiled kernel than a GPU may take to run it. All that it
        # specialises on, beside the plan, is each tensor's dtype and alignment.
        addresses: list[int | None] = []
        device, stream = queue
        key: list[object] = [plan, device]
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                key.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                key.append((tensor.dtype, address % 16 == 0))
        compiled, hooks = self._compiled.get(tuple(key)), triton.knobs.runtime
        is_watched = _is_set(hooks.launch_enter_hook) or _is_set(hooks.launch_exit_hook)
        if compiled is None or is_watched:
            compiled = self.jit[(programs,)](*tensors, *numbers, plan, **compiler_options(plan))
            # A profiler may have instrumented it, and ROCm also specialises on a storage's size.
            if not (is_watched or torch.version.hip):
                self._compiled[tuple(key)] = compiled
        else:
            compiled.run(
                programs, 1, 1, stream, compiled.function, compiled.packed_metadata,
                None, None, None,  # the hooks, and what they are told
                *addresses, *numbers, plan,
            )  # fmt: skip


def _is_set(hook: object) -> bool:
    """It is a chain of functions, unless a profiler has put its own or None in its place."""
    return bool(getattr(hook, "calls", hook))


if INTERPRETED:
    _interpreter_state = threading.Lock()

    def loop_bound(count: tl.tensor) -> Any:
        """Triton 3.6's interpreter cannot count up to a tensor with NumPy 2.4."""
        return count.handle.data.item()

    def fast_reciprocal(x: tl.tensor) -> tl.tensor:
        return 1.0 / x

    def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        """The interpreter's own bfloat16 conversions truncate, and mistake subnormals."""
        if x.dtype.is_bf16():
            bits = x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
            return bits.to(tl.float32, bitcast=True)
        if not dtype.is_bf16():
            return x.to(dtype)
        bits = x.to(tl.uint32, bitcast=True).to(tl.int64)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(x == x, nearest_even, 0x7FFF).to(tl.uint16).to(dtype, bitcast=True)

else:

    @device_function
    def loop_bound(count: tl.tensor) -> tl.tensor:
        # Not annotated with Any, which on Python 3.10 Triton takes for a function, and refuses.
        return count.to(tl.int32)

    @device_function
    def fast_reciprocal(x: tl.tensor) -> tl.tensor:
        """One instruction, within 2 ulps of float32. It takes subnormals for zero."""
        return libdevice.fast_dividef(tl.full(x.shape, 1.0, tl.float32), x)

    @device_function
    def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return x.to(dtype)
