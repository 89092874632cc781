"""The limits of a clamped gate: (gate_max, activation_max, up_limit, up_softcap, up_offset).

An absent limit is NaN here, which nothing reaches.
"""

import triton.language as tl

from fourier_act_triton.primitives import tanh, tanh_slope
from fourier_act_triton.runtime import device_function


@device_function
def limited(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(x >= limit, limit, x)


@device_function
def clamped_up(up: tl.tensor, limits: tl.tuple) -> tl.tuple:
    """What the activation is multiplied by, its slope in `up`, and where `up` is at its limit."""
    _, _, limit, softcap, offset = limits
    clipped = -limited(-limited(up, limit), limit)
    slope = tl.full(up.shape, 1.0, up.dtype)
    if softcap > 0.0:
        scaled = clipped * (1.0 / softcap)
        clipped, slope = tanh(scaled) * softcap, tanh_slope(scaled)
    return clipped + offset, slope, tl.abs(up) >= limit
