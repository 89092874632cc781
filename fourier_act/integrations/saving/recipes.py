"""An activation module's constructor arguments, as JSON."""

import copy
import inspect
from contextvars import ContextVar
from typing import Any

from torch import nn

from fourier_act.fuser import original_of
from fourier_act.integrations.inspection.residuals import as_module, is_residual
from fourier_act.integrations.inspection.traits import known_formula
from fourier_act.integrations.saving.spread import spread_curve
from fourier_act.modules.elementwise import Elementwise
from fourier_act.modules.fourier import FourierActivation
from fourier_act.modules.lookup import ENTRIES
from fourier_act.modules.start import REMEMBERED
from fourier_act.ops.distributed import is_fsdp_unit

CUSTOM = "custom"
RESIDUAL = "residual"  # Not "fourier", which release 0.1 would build without its base.
_NOT_SAVED = ("device", "dtype", "inplace", "base")
# The module that a loader was given, for a recipe of a class from outside the catalogue.
given_activation: ContextVar[nn.Module | None] = ContextVar("given_activation", default=None)


def recipes_for(places: dict[Any, list[str]]) -> list[dict[str, Any]]:
    """For these activations at these paths. Residual curves of one series have the same number.

    The copies of a curve that is spread over devices count as that one curve.
    """
    series: dict[object, int] = {}
    recipes: dict[object, dict[str, Any]] = {}
    for module, paths in places.items():
        recipe, spread = {**recipe_of(module), "at": []}, spread_curve(module)
        if is_residual(module):
            recipe["series"] = series.setdefault(spread or module.state_owner, len(recipes))
        key = (spread, repr(module)) if spread else module
        recipes.setdefault(key, recipe)["at"] += paths
    return list(recipes.values())


def recipe_of(module: Any) -> dict[str, Any]:
    module = original_of(module)
    kind = next(each for each in type(module).__mro__ if not is_fsdp_unit(each))
    name = next((name for name, entry in ENTRIES.items() if entry.module is kind), None)
    if name is None:
        if formula := known_formula(module):
            return recipe_of(formula.module())
        return {"name": CUSTOM, "class": kind.__qualname__}
    values = dict(vars(module))
    if isinstance(module, FourierActivation):
        values.update(init=module._start.coefficients.tolist(), omega=module._start.omega)
        if not module.learn_omega:
            values["omega"] = module.omega
    elif isinstance(module, Elementwise):
        values.update(module._start)
    parameters = inspect.signature(kind).parameters
    arguments = {key: values[key] for key in parameters if key in values and key not in _NOT_SAVED}
    if not is_residual(module):
        start = {"start": values[REMEMBERED]} if REMEMBERED in values else {}
        return {"name": name, "arguments": arguments, **start}
    base = recipe_of(module.base)
    if base["name"] == CUSTOM:
        base["repr"] = repr(original_of(as_module(module.base)))
    return {"name": RESIDUAL, "arguments": arguments, "base": base}


def build(recipe: dict[str, Any], old: Any) -> nn.Module:
    """No class is ever imported by a name from a file: one of the user's own has to be given.

    `old` is what the model's class builds in that place, which may be a residual curve's base.
    """
    name, given = recipe["name"], given_activation.get()
    if name == RESIDUAL:
        return FourierActivation(**recipe["arguments"], base=build(recipe["base"], old))
    if name == CUSTOM and recipe.get("repr") == repr(original_of(as_module(old))):
        return copy.deepcopy(as_module(old))
    if name == CUSTOM:
        if not isinstance(given, nn.Module):
            raise ValueError(
                f"activation must be an instance of {recipe['class']}, got {given!r}: pass one to "
                "fourier_act.from_pretrained or fourier_act.load_adapter"
            )
        return copy.deepcopy(given)
    if name not in ENTRIES:
        raise ValueError(f"the saved activation must be one of {', '.join(ENTRIES)}, got {name!r}")
    module = ENTRIES[name].module(**recipe["arguments"])
    if "start" in recipe:
        vars(module)[REMEMBERED] = recipe["start"]
    return module
