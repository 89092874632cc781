"""A named activation, or a user's callable, as a function from arrays to arrays."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fourier_act.catalogue import CATALOGUE
from fourier_act.contract.arguments import nearest_name
from fourier_act.curves.curve import Array

Target = Callable[[Array], Array]

# An activation that subtracts its row's mean is not a curve.
NAMES = (*(name for name, definition in CATALOGUE.items() if not definition.centering), "sine")


def named_target(name: str, omega: float) -> Target:
    """The activation at its defaults, in evaluation mode. Sine takes the series' own omega."""
    if name not in NAMES:
        nearest = None if name in CATALOGUE else nearest_name(name, NAMES)
        hint = f" Did you mean {nearest!r}?" if nearest else ""
        raise ValueError(
            f"init must name an activation that is one fixed curve, such as gelu, relu or sine, "
            f"got {name!r}.{hint}"
        )
    if name == "sine":
        return lambda x: np.sin(omega * x)
    definition = CATALOGUE[name]
    columns, constants = (
        [torch.tensor(definition.arguments[n].default, dtype=torch.float64) for n in names]
        for names in (definition.learnable, definition.constants)
    )
    keywords = definition.functor.keywords(columns, constants, None)
    return lambda x: _real(definition.formula(torch.tensor(x), **keywords), x)


def callable_target(function: Callable[[Any], Any], probe: Array) -> tuple[Target, bool]:
    """The first way of calling it that works on `probe`, and whether that is in float64."""
    if isinstance(function, nn.Module):
        function = copy.deepcopy(function).to("cpu", torch.float64).eval()
    ways: dict[str, Callable[[Array], Any]] = {
        "a NumPy array": lambda x: function(x.copy()),
        "a float64 tensor": lambda x: function(torch.tensor(x)),
        "a float32 tensor": lambda x: function(torch.tensor(x).float()),
        "a float64 column": lambda x: function(torch.tensor(x)[:, None]),
        "a float32 column": lambda x: function(torch.tensor(x)[:, None].float()),
        "a float": lambda x: [function(point) for point in x.tolist()],
    }
    failures = []
    for given, way in ways.items():
        target = partial(_evaluate, way)
        try:
            together = target(probe)
        except Exception as error:
            failures.append(f"\n  given {given}: {type(error).__name__}: {error}")
            continue
        apart = np.concatenate([target(part) for part in np.array_split(probe, 3)])
        scale = np.abs(together[np.isfinite(together)]).max(initial=0)
        if not np.allclose(together, apart, rtol=0, atol=1e-5 * scale, equal_nan=True):
            raise ValueError(
                "init must be one fixed curve, but its values are random or depend on each other"
            )
        return target, not np.array_equal(together, together.astype(np.float32))
    raise TypeError(
        "init must map each element of a tensor or an array, or a float, to one real number, "
        f"but {function!r} fails{''.join(failures)}"
    )


def _evaluate(way: Callable[[Array], Any], x: Array) -> Array:
    return _real(way(x), x)


def _real(result: Any, x: Array) -> Array:
    values = np.asarray(result.tolist() if isinstance(result, Tensor) else result)
    if values.dtype.kind not in "biuf" or values.size != x.size:
        raise TypeError(f"{x.size} numbers in gave {values.size} of type {values.dtype} out")
    return values.astype(np.float64).reshape(x.shape)
