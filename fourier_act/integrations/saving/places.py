"""Puts new activations into a model, and tells later which ones its class would not build."""

import json
from collections.abc import Iterator
from typing import Any

from torch import nn

from fourier_act.integrations.inspection.sites import WRAPPED, Site, install, leave_fast_paths
from fourier_act.integrations.inspection.tracing import attributes
from fourier_act.integrations.inspection.traits import Traits, traits_of
from fourier_act.integrations.methods.planning import Treatment, treat
from fourier_act.integrations.saving.recipes import CUSTOM, recipe_of
from fourier_act.integrations.saving.spread import release
from fourier_act.integrations.saving.wrapping import extend_libraries
from fourier_act.modules.adapted import is_adapted
from fourier_act.modules.parameters import is_ours

# The attribute in which a module notes, by name, the activations that it had before any patch.
BUILT = "_built_activations"
# The one in which it names those that a new adapter leaves alone, since they were loaded.
_OF_THE_BASE = "_activations_of_the_base"
_FUNCTION = "a function"


def replace_and_note(
    model: nn.Module, modules: dict[Site, nn.Module], recompute: bool | None = None
) -> dict[Site, Treatment]:
    """Puts new activations into these sites, and notes for saving what was there."""
    for site, module in modules.items():
        note_replaced(site.owner, site.name, None if module is site.layer else site.layer)
        release(module)
        vars(site.owner).get(_OF_THE_BASE, set()).discard(site.name)
    return put_in(model, modules, recompute)


def put_in(
    model: nn.Module, modules: dict[Site, nn.Module], recompute: bool | None
) -> dict[Site, Treatment]:
    """Installs the activations, and patches the methods around them."""
    now = {}
    for site, module in modules.items():
        if module is not site.layer:
            install(site.owner, site.name, module)
        now[site] = Site(
            site.lineage, site.name, module, traits_of(module) or Traits(), site.inline
        )
    leave_fast_paths(model, {site.owner for site in modules})
    treatments = treat(model, list(now.values()), recompute)
    return {site: treatments[now[site]] for site in modules}


class _Built(dict[str, str]):
    """Any process that has one, if only from a pickle, must record activations when it saves."""

    def __init__(self, descriptions: dict[str, str]) -> None:
        super().__init__(descriptions)
        extend_libraries()

    def __reduce__(self) -> Any:
        return _Built, (dict(self),)


def note_replaced(owner: nn.Module, name: str, old: Any = None) -> None:
    """`old` is None where it is no longer known."""
    description = "" if old is None else _description(old)
    vars(owner)[BUILT] = _Built({name: description, **vars(owner).get(BUILT, {})})


def _description(layer: Any) -> str:
    """By what it computes, where that is known: torch's SiLU is the same as transformers'."""
    is_module = isinstance(layer, nn.Module)
    if not (is_module and layer.state_dict()) and (recipe := recipe_of(layer))["name"] != CUSTOM:
        return json.dumps(recipe, default=repr)
    return repr(layer) if is_module else _FUNCTION


def _is_as_built(layer: Any, built: str) -> bool:
    """Release 0.2 noted the repr of every module."""
    return built != _FUNCTION and built in (repr(layer), _description(layer))


def leave_to_base(owner: nn.Module, name: str) -> None:
    vars(owner).setdefault(_OF_THE_BASE, set()).add(name)


def belongs_to_base(owner: nn.Module, name: str) -> bool:
    return name in vars(owner).get(_OF_THE_BASE, ())


def places_in(module: nn.Module, *names: str) -> Iterator[tuple[tuple[str, ...], nn.Module]]:
    """The modules that may hold an activation, with their paths in the model without PEFT."""
    yield names, module
    for name, held in attributes(module):
        if isinstance(child := without_adapters(held), nn.Module) and not is_ours(child):
            yield from places_in(child, *names, *([] if name in WRAPPED else [name]))


def plain_path(path: str) -> str:
    """The path in the model without any wrappers."""
    return ".".join(name for name in path.split(".") if name not in (*WRAPPED, "original_module"))


def without_adapters(layer: Any) -> Any:
    """The base model's own, where PEFT holds a copy for each adapter."""
    return layer.original_module if is_adapted(layer) else layer


def new_activations(model: nn.Module) -> dict[Any, list[str]]:
    """The paths of each activation that `patch`, or the user after it, has put into the model.

    They are those of the model without PEFT's wrappers. A curve that an adapter has is among them.
    """
    builds_none = type(model).__module__.startswith(("transformers.", "diffusers."))
    found: dict[Any, list[str]] = {}
    for names, owner in places_in(model):
        built = vars(owner).get(BUILT, {})
        for name, held in attributes(owner):
            layer = without_adapters(held)
            if name in built:
                is_new = not _is_as_built(layer, built[name])
            else:
                is_new = is_ours(layer) and (builds_none or is_adapted(held))
            if is_new:
                found.setdefault(layer, []).append(".".join([*names, name]))
    return found
