"""What a skeleton is told about a call, beside its tensors."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from fourier_act_triton.runtime import device_function, source_key


@dataclass(frozen=True, eq=False, repr=False)
class DeviceFunctor:
    """A formula with no loop, dtype or layout, as two device functions:

        value(x, arguments, PLAN)
        backward(x, grad, arguments, sums, PLAN), which returns grad * slope, and the sums

    `arguments` is (parameters, constants, noise). `sums` is empty unless parameter gradients are
    wanted, and `sums = add(sums, j, term, PLAN)` adds a term to that of parameter j. A backward
    pass that needs the value calls both, and the compiler shares their common steps.
    """

    value: Callable[..., Any]
    backward: Callable[..., Any]
    width: int  # columns of the parameter table
    sizes: tuple[int, ...] = ()
    noisy: bool = False
    # It loops over its parameters at run time, so it gets a pointer to them and not a tuple.
    looped: bool = False

    def __repr__(self) -> str:
        """Triton's cache of compiled kernels tells functors apart by this."""
        return f"DeviceFunctor({source_key(self.value)}, {source_key(self.backward)})"


class Call:
    """A functor and the numbers of a call. Changing a number compiles nothing."""

    def __init__(
        self,
        functor: DeviceFunctor,
        constants: tuple[float, ...],
        statistics: int,
        centering: float,
        threshold: int | None,
        keep_scale: float,
        packed: int = 0,
        first: int = 0,
        clamp: tuple[float, ...] = (),
    ) -> None:
        self.packed, self.first_counter = packed, first // 8
        self.functor, self.statistics, self.clamps = functor, statistics, bool(clamp)
        limits = [math.nan if limit == math.inf else limit for limit in clamp]
        self.drops, self.threshold = threshold is not None, threshold or 0
        # Triton passes a float as float32, so float64 kernels get each as two 32-bit words. Bits
        # 0 and 33 are set, or Triton would compile anew for words that are 1, small or round.
        self.narrow = tuple(map(float, (keep_scale, centering, *constants, *limits)))
        count = len(self.narrow)
        words = struct.unpack(f"<{2 * count}I", struct.pack(f"<{count}d", *self.narrow))
        self.wide = tuple(1 << 33 | word << 1 | 1 for word in words)


@device_function
def unpack(numbers: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    """(keep_scale, centering, constants), from `Call.wide` for float64 and else `Call.narrow`.

    A clamp's limits are the last of the constants.
    """
    found: tl.tuple = ()
    if dtype.is_fp64():
        for j in tl.static_range(0, len(numbers), 2):
            bits = (numbers[j + 1] >> 1 << 32) | ((numbers[j] >> 1) & 0xFFFFFFFF)
            found += (bits.to(tl.float64, bitcast=True),)
    else:
        for j in tl.static_range(len(numbers)):
            found += (tl.full((), numbers[j], tl.float32),)
    return found[0], found[1], found[2:]
