"""Kernels that no name selects.

They serve the settings that a class takes from its torch.nn namesake, a soft-capped gate, and the
modules that `fuse` is given, whose work on parameters is done by the time that it reaches a kernel.
"""

from fourier_act.catalogue.definition import Constant, Learnable, activation
from fourier_act.catalogue.definitions import softplus
from fourier_act.catalogue.primitives import (
    Value,
    low_expm1,
    negative_part,
    sigmoid,
    sin,
    tanh,
    where,
)


def _scaled_softplus_slope(x: Value, beta: Value, threshold: Value) -> Value:
    return where(beta * x > threshold, 1, sigmoid(beta * x))


@activation(beta=1.0, threshold=20.0, slope_formula=_scaled_softplus_slope)
def scaled_softplus(x: Value, beta: Value, threshold: Value) -> Value:
    """x if beta x > threshold, else softplus(beta x) / beta."""
    return where(beta * x > threshold, x, softplus.formula(beta * x) / beta)


@activation(frequency=Learnable(1.0), gain=Learnable(1.0))
def sine_squared(x: Value, frequency: Value, gain: Value) -> Value:
    """x + gain sin^2(frequency x): any Snake."""
    return x + gain * sin(frequency * x) ** 2


@activation(p=Learnable(0.8), n=Learnable(0.8), beta=Learnable(0.5), eps=Learnable(-1e-6))
def general_xielu(x: Value, p: Value, n: Value, beta: Value, eps: Value) -> Value:
    """xIELU as Apertus writes it, where torch.min splits the gradient at a tie."""
    lower = negative_part(x)
    lower = where(lower < eps, lower, where(lower > eps, eps, 0.5 * lower + 0.5 * eps))
    return beta * x + where(x > 0, p * x * x, n * (low_expm1(lower) - x))


@activation("SoftcappedSiLU", cap=Constant(4.0, above=0))
def softcapped_silu(x: Value, cap: Value) -> Value:
    """cap tanh(x / cap) s(x)."""
    return cap * tanh(x / cap) * sigmoid(x)
