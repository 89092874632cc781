"""Whether a layer is an activation and what it computes, found by calling it on a few numbers."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fourier_act.backends import use_backend
from fourier_act.integrations.inspection.sandbox import quietly, shallow_copy
from fourier_act.modules.base import Activation
from fourier_act.modules.lookup import ENTRIES
from fourier_act.modules.maxout import Maxout

_IN_F = ("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish")
FUNCTIONS = frozenset(
    [getattr(F, name) for name in (*_IN_F, "hardswish", "softplus")]
    + [torch.relu, torch.tanh, torch.sigmoid]
)
FUNCTION_NAMES = frozenset(function.__name__ for function in FUNCTIONS)
# Samples cannot show what arbitrary code does elsewhere, so only these classes get an equivalent.
_LIBRARIES = ("torch.nn.modules.activation", "transformers.activations", "timm.layers.activations")
_NAMED_LIKE_ONE = re.compile(r"(ELU|eLU|iLU|Swish|Activation)$")
_FIXED = ("gelu", "gelu_tanh", "silu", "relu", "relu6", "selu", "mish", "hardswish", "softplus")


class Formula(NamedTuple):
    """An activation of the catalogue that has no parameters."""

    name: str
    arguments: tuple[tuple[str, float], ...] = ()

    def module(self) -> nn.Module:
        return ENTRIES[self.name].module(**dict(self.arguments))


class Traits(NamedTuple):
    formula: Formula | None = None  # the one that it agrees with
    exact: bool = False  # whether that formula can stand in for it
    bounded: bool = False  # as tanh and sigmoid are
    composite: bool = False  # several PyTorch operators, each of which keeps its operands
    inplace: bool = False

    def equivalent(self) -> nn.Module:
        assert self.formula is not None
        return self.formula.module()


def is_ours(layer: object) -> bool:
    return isinstance(layer, Activation | Maxout)


def is_function(value: object) -> bool:
    function = value.func if isinstance(value, partial) else value
    return any(function is known for known in FUNCTIONS)


def traits_of(layer: Any) -> Traits | None:
    """None if the module or function is not an activation."""
    if is_ours(layer):
        name = getattr(getattr(layer, "definition", None), "name", None)
        formula = Formula(name) if name in (*_FIXED, "tanh", "sigmoid") else None
        return Traits(formula, bounded=name in ("tanh", "sigmoid"))
    if not isinstance(layer, nn.Module):
        return _probed(layer, layer, is_function(layer))
    home = type(layer).__module__
    if layer._modules or (home.startswith("torch.") and home not in _LIBRARIES):
        return None
    if layer._parameters or layer._buffers:
        return Traits() if _NAMED_LIKE_ONE.search(type(layer).__name__) else None
    return _probed(_unhooked(layer, False), _unhooked(layer, True), home in _LIBRARIES)


def _unhooked(layer: nn.Module, training: bool) -> Callable[[Tensor], Tensor]:
    twin = shallow_copy(layer)
    twin.training = training
    return partial(type(twin).forward, twin)


@cache
def _points() -> Tensor:
    far = torch.logspace(-6, 30, 19, dtype=torch.float64)
    near = torch.arange(-100, 100, dtype=torch.float64) / 8
    return torch.cat([near, far, -far]).view(2, -1)


@cache
def _values(formula: Formula) -> Tensor:
    with use_backend("reference"):
        values: Tensor = formula.module()(_points())
    return values


def _agree(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-8, atol=1e-8, equal_nan=True)


def _probed(f: Callable[[Tensor], Tensor], in_training: Any, known: bool) -> Traits | None:
    with quietly(), torch.inference_mode(False), torch.enable_grad():
        points = _points()
        x = points.clone().requires_grad_().clone()
        source = x.grad_fn
        try:
            y = f(x)
            slopes = y[0, :100].diff()
            at = partial(_value_at, f)
            linear = _agree(slopes, torch.full_like(slopes, (at(2.0) - at(1.0)) / 8))
            elementwise = y.shape == x.shape and _agree(f(points[:1, 5:90].clone()), y[:1, 5:90])
            if linear or not elementwise:
                return None
            steady = _agree(in_training(points.clone()), y)
            candidates = [
                *map(Formula, (*_FIXED, "tanh", "sigmoid", "softsign")),
                Formula("swish", (("beta", 1.702),)),
                Formula("leaky_relu", (("slope", -at(-1.0)),)),
                *(Formula(name, (("alpha", -at(-1e30)),)) for name in ("elu", "celu")),
            ]
            bounded = max(abs(at(1e4)), abs(at(-1e4))) < 2
        except Exception:  # Any module may come here, and most take other input.
            return None
        formula = next((each for each in candidates if _computes(each, y)), None)
        before = [node for node, _ in y.grad_fn.next_functions] if y.grad_fn else []
        composite = any(node not in (source, None) for node in before)
        exact = known and steady and formula is not None
        return Traits(formula, exact, bounded, composite, x.grad_fn is not source)


def _value_at(f: Callable[[Tensor], Tensor], x: float) -> float:
    return float(f(torch.full((1, 1), x, dtype=torch.float64)))


def _computes(formula: Formula, y: Tensor) -> bool:
    try:
        return _agree(y, _values(formula))
    except ValueError:  # an argument out of the formula's range
        return False
