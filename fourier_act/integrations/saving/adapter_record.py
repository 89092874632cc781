"""What an adapter's config says of the new activations of its base model.

PEFT drops the saved entries that a base model has no place for. So the saved config gets a record
of those activations, and a task type that PEFT alone refuses.
"""

import copy
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fourier_act.integrations.inspection.residuals import Sharing, is_residual, owner_of_state
from fourier_act.integrations.inspection.sites import Site, placement, site_at
from fourier_act.integrations.saving.places import (
    leave_to_base,
    new_activations,
    plain_path,
    replace_and_note,
)
from fourier_act.integrations.saving.recipes import CUSTOM, build, recipe_of, recipes_for
from fourier_act.integrations.saving.record import RECORD
from fourier_act.modules.adapted import is_adapted
from fourier_act.modules.base import same_values
from fourier_act.modules.maxout import Maxout
from fourier_act.modules.parameters import is_ours
from fourier_act.ops.distributed import full_value

_REFUSED = (
    "fourier_act: load this with fourier_act.load_adapter, or call "
    "fourier_act.register_with_transformers() first (pip install fourier-act)"
)
_ATTRIBUTE = "_fourier_act"  # of a config in memory
_LISTED = "modules_to_save"


class AdapterRecord(NamedTuple):
    """Pickled configs name this class."""

    recipes: Sequence[dict[str, Any]] = ()
    own: Sequence[str] = ()  # the paths of the curves that the adapter has a copy of
    is_applied: bool = True  # False in a config that was read, and has met no model yet


def record_in(config: Any) -> AdapterRecord | None:
    record: AdapterRecord | None = vars(config).get(_ATTRIBUTE)
    return record


def own_paths(config: Any) -> Sequence[str]:
    """A config that release 0.2 pickled lists them among PEFT's own."""
    if (record := record_in(config)) is not None:
        return record.own
    return (getattr(config, _LISTED, None) or ()) if "to_dict" in vars(config) else ()


def with_record(config: Any, record: AdapterRecord) -> Any:
    """A copy, since the caller may use the same config for other models."""
    config = copy.copy(config)
    vars(config).pop("to_dict", None)
    vars(config)[_ATTRIBUTE] = record
    return config


def record_for(base: nn.Module, own: Sequence[str]) -> AdapterRecord:
    new, plain = new_activations(base), set(map(plain_path, own))
    recipes, by_path = recipes_for(new), {paths[0]: module for module, paths in new.items()}
    for recipe in recipes:
        module = by_path[recipe["at"][0]]
        if _needs_state(module, recipe["at"][0] in plain):
            state = module.state_dict().items()
            recipe["state"] = {name: full_value(each).tolist() for name, each in state}
    return AdapterRecord(recipes, tuple(dict.fromkeys(own)))


def _needs_state(module: Any, adapter_has_a_copy: bool) -> bool:
    # A maxout's matrices are weights of the base model, as all its others are.
    if not isinstance(module, nn.Module) or isinstance(module, Maxout):
        return False
    if any(each.is_meta for each in module.state_dict().values()):
        return False
    # Without its adapter, a model returns to the series that the patch brought.
    return not adapter_has_a_copy or (
        is_residual(module) and bool(full_value(module.coefficients).any())
    )


def written(fields: dict[str, Any], record: AdapterRecord | None) -> dict[str, Any]:
    """A config's fields as they are saved."""
    if record is None or not record.recipes:
        return fields
    saved = {"activations": list(record.recipes), "replaced": {"task_type": fields["task_type"]}}
    listed = {_LISTED: list(dict.fromkeys([*(fields.get(_LISTED) or ()), *record.own]))}
    return {**fields, **(listed if record.own else {}), "task_type": _REFUSED, RECORD: saved}


def taken(fields: dict[str, Any]) -> tuple[dict[str, Any], AdapterRecord]:
    """The fields as PEFT would have saved them, and the record."""
    fields = dict(fields)
    saved = fields.pop(RECORD)
    recipes = saved["activations"]
    places = {plain_path(path) for recipe in recipes for path in recipe["at"]}
    listed = fields.pop(_LISTED, None) or ()
    own = tuple(path for path in listed if plain_path(path) in places)
    if others := [path for path in listed if path not in own]:
        fields[_LISTED] = others
    return fields | saved.get("replaced", {}), AdapterRecord(recipes, own, is_applied=False)


def are_alike(one: AdapterRecord, other: AdapterRecord) -> bool:
    """Whether the two adapters differ only in their weights."""

    def essence(record: AdapterRecord) -> list[object]:
        own = set(map(plain_path, record.own))
        return [
            (_settings(each), each["at"], each["at"][0] in own or each.get("state"))
            for each in record.recipes
        ]

    return essence(one) == essence(other)


def apply_record(base: nn.Module, record: AdapterRecord, has_others: bool) -> None:
    """Patch the base model as it was when the adapter was saved, unless it is so already.

    If it `has_others`, their outputs must stay as they are. Nothing changes before every check.
    """
    there = {path: module for module, paths in new_activations(base).items() for path in paths}
    own, sharing, series = set(map(plain_path, record.own)), Sharing(), dict[object, object]()
    modules, states = dict[Site, nn.Module](), dict[nn.Module, dict[str, Tensor]]()
    for index, recipe in enumerate(record.recipes):
        made, is_own = None, plain_path(recipe["at"][0]) in own
        for path in recipe["at"]:
            if (site := site_at(base, path)) is None:
                raise ValueError(
                    f"the adapter has an activation at {path}, where the model has none"
                )
            held = there.get(plain_path(path), site.layer)
            if plain_path(path) not in there and not is_ours(held) and not is_adapted(held):
                made = made or _built(recipe, site, sharing)
                if has_others and not _changes_nothing(made, held):
                    raise ValueError(
                        f"the adapter would change the activation at {path} for the model's other "
                        "adapters: load it onto a base model of its own"
                    )
                modules[site] = made
                continue
            _check_settings(recipe, held, path)
            number = recipe.get("series", recipe["at"][0] if is_own else index)
            if is_own and series.setdefault(owner_of_state(held), number) != number:
                raise ValueError(
                    f"the adapter holds a different curve for each layer that shares {path}: "
                    "patch the base model with share=False, or not at all"
                )
            if not is_own and not _holds(held, state := _state(recipe, held)):
                if has_others:
                    raise ValueError(
                        "the adapter was trained on another curve than the model's adapters"
                    )
                states[held] = state
    for module, state in states.items():
        module.load_state_dict(state)
    replace_and_note(base, modules)
    for site in modules:
        if plain_path(site.path) not in own:
            leave_to_base(site.owner, site.name)


def _built(recipe: dict[str, Any], site: Site, sharing: Sharing) -> nn.Module:
    module = build(recipe, site.layer).to(*placement(site.modules))
    if state := _state(recipe, module):
        module.load_state_dict(state)
    return sharing.joined(module.requires_grad_(False), recipe.get("series"))


def _state(recipe: dict[str, Any], module: nn.Module) -> dict[str, Tensor]:
    saved = recipe.get("state", {})
    now = module.state_dict() if saved else {}
    return {name: torch.tensor(values, dtype=now[name].dtype) for name, values in saved.items()}


def _holds(module: nn.Module, state: dict[str, Tensor]) -> bool:
    return all(same_values(module.state_dict()[name], each) for name, each in state.items())


def _changes_nothing(new: nn.Module, old: Any) -> bool:
    if not is_residual(new) or new.coefficients.any():
        return False
    return recipe_of(new.base) == recipe_of(old)


def _check_settings(recipe: dict[str, Any], held: Any, path: str) -> None:
    if _settings(recipe_of(held)) != _settings(recipe):
        raise ValueError(
            f"the adapter was trained with {_settings(recipe)} at {path}, where the model has "
            f"{held}: load it onto a base model that is not patched"
        )


def _settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """As JSON returns them, less the starting curve, which the adapter's replaces."""
    settings = {**recipe.get("arguments", {}), "name": recipe["name"]}
    if "base" in recipe:
        settings["base"] = _settings(recipe["base"])
    if recipe["name"] == CUSTOM:
        settings["class"] = recipe["class"]
    kept = {key: value for key, value in settings.items() if key not in ("init", "approx_func")}
    return dict(json.loads(json.dumps(kept)))
