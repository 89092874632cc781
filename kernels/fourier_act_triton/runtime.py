"""Launching, and all that differs between a GPU and Triton's interpreter."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED: bool = triton.knobs.runtime.interpret

Function = TypeVar("Function", bound=Callable[..., Any])


def device_function(function: Function) -> Function:
    """`triton.jit`, less the millisecond that the interpreter spends on each nested call.

    The interpreter then leaves a number that is assigned to a name as it is, where the compiler
    makes it a float32. Use `tl.full` for those.
    """
    return function if INTERPRETED else cast(Function, triton.jit(function))


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`. Arguments typed `tl.int64` may take any value without a new compilation."""
    counts = [name for name, kind in function.__annotations__.items() if kind is tl.int64]
    return triton.jit(function, do_not_specialize=counts)


if INTERPRETED:
    _interpreter_state = threading.Lock()

    def launch(kernel: Any, programs: int, warps: int, device: int, *arguments: Any) -> None:
        with _interpreter_state, np.errstate(all="ignore"):
            kernel[(programs,)](*arguments)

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

    def launch(kernel: Any, programs: int, warps: int, device: int, *arguments: Any) -> None:
        """Triton takes the current stream of the current device."""
        with torch.cuda.device(device):
            kernel[(programs,)](*arguments, num_warps=warps)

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
