"""Kernels for settings that a class takes from its torch.nn namesake. No name selects them."""

from fourier_act.catalogue.definition import activation
from fourier_act.catalogue.definitions import softplus
from fourier_act.catalogue.primitives import Value, sigmoid, where


def _scaled_softplus_slope(x: Value, beta: Value, threshold: Value) -> Value:
    return where(beta * x > threshold, 1, sigmoid(beta * x))


@activation(beta=1.0, threshold=20.0, slope_formula=_scaled_softplus_slope)
def scaled_softplus(x: Value, beta: Value, threshold: Value) -> Value:
    """x if beta x > threshold, else softplus(beta x) / beta."""
    return where(beta * x > threshold, x, softplus.formula(beta * x) / beta)
