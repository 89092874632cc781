"""New activations and PEFT adapters.

PEFT drops the saved entries that a base model has no place for. So a saved adapter's config gets a
record of the base model's new activations, and a task type that PEFT alone refuses.
"""

import copy
import inspect
import json
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from fourier_act.integrations.inspection.residuals import Sharing, owner_of_state
from fourier_act.integrations.inspection.sites import Site, install, placement, site_at
from fourier_act.integrations.inspection.tracing import attributes
from fourier_act.integrations.saving.places import (
    BUILT,
    new_activations,
    places_in,
    replace,
    without_adapters,
)
from fourier_act.integrations.saving.recipes import CUSTOM, build, recipe_of, recipes_for
from fourier_act.integrations.saving.record import RECORD, watch_configs
from fourier_act.modules.base import same_values
from fourier_act.modules.maxout import Maxout
from fourier_act.modules.parameters import is_adapted, is_ours, live_module
from fourier_act.ops.distributed import full_value

Model = TypeVar("Model", bound=nn.Module)
_REFUSED = "fourier_act: load this with fourier_act.load_adapter"


def add_to_adapter(model: Model, adapter_name: str | None = None) -> Model:
    """Give the adapter its own copy of each activation that has parameters."""
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict):
        raise TypeError(f"model must come from peft.get_peft_model, got {type(model).__name__}")
    adapter = _active(model)[0] if adapter_name is None else adapter_name
    if adapter not in configs:
        raise ValueError(f"adapter_name must be one of {list(configs)}, got {adapter!r}")
    curves = _learnable(_base(model))
    if not (curves or new_activations(_base(model))):
        raise ValueError(
            "model has no learnable activation: call fourier_act.patch on the base model first"
        )
    sharing = Sharing()
    for curve, sites in curves.items():
        _add(model, adapter, curve, sites, sharing)
    record_in_configs(model)
    return model


def adopt_trained_curves(model: Any) -> None:
    """Give the active adapter each new curve that trains outside it, and would not be saved."""
    if not has_adapters(model):
        return
    new, sharing, copies = new_activations(_base(model)), Sharing(), dict[int, Any]()
    for curve, sites in _learnable(_base(model)).items():
        trains = any(each.requires_grad for each in curve.parameters())
        if curve in new and trains and not any(is_adapted(site.layer) for site in sites):
            adapter, original = (
                _active(model)[0],
                copy.deepcopy(curve, copies).requires_grad_(False),
            )
            for site in sites:
                site.layer = original
                install(site.owner, site.name, original)
            # The adapter gets the curve itself, which an optimiser may hold.
            _add(model, adapter, original, sites, sharing, curve)
            curve.requires_grad_(True)


def unwrap_curves(model: Model, merged: bool) -> Model:
    """After an adapter is merged or unloaded: PEFT overlooks a curve inside one of its layers."""
    for owner in list(model.modules()):
        for name, held in list(owner.named_children()):
            if is_adapted(held) and name in vars(owner).get(BUILT, ()):
                install(
                    owner,
                    name,
                    live_module(held) if merged else without_adapters(held),
                )
    return model


def has_curves(config: Any, recipes: list[dict[str, Any]]) -> bool:
    """Whether a saved adapter has curves of its own."""
    own = {path.replace(".base_layer", "") for path in config.modules_to_save or ()}
    return any(path.replace(".base_layer", "") in own for each in recipes for path in each["at"])


def has_adapters(model: Any) -> bool:
    """Whether it is a PEFT model, or a transformers model with adapters of its own."""
    return _is_peft_model(model) or bool(vars(model).get("_hf_peft_config_loaded"))


def _is_peft_model(model: Any) -> bool:
    """A user's own class may have a `get_base_model` too."""
    kinds = (kind for kind in type(model).__mro__ if kind.__module__.startswith("peft."))
    return any("get_base_model" in vars(kind) for kind in kinds)


def _base(model: Any) -> Any:
    return model.get_base_model() if _is_peft_model(model) else model


def _active(model: Any) -> list[str]:
    active = model.active_adapters
    return list(active() if callable(active) else active)


def _learnable(base: nn.Module) -> dict[nn.Module, list[Site]]:
    """The places of each activation that has parameters, whether or not PEFT has wrapped it."""
    places: dict[nn.Module, list[Site]] = {}
    new = new_activations(base)
    for names, owner in places_in(base):
        for name, module in attributes(owner):
            inner = without_adapters(module)
            is_new = is_ours(inner) or (inner in new and isinstance(inner, nn.Module))
            if is_new and list(inner.parameters()):
                site = site_at(base, ".".join([*names, name]))
                assert site is not None
                site.layer = module
                places.setdefault(inner, []).append(site)
    return places


def _add(
    model: Any,
    adapter: str,
    original: nn.Module,
    sites: list[Site],
    sharing: Sharing,
    own: nn.Module | None = None,
) -> None:
    """One copy of the curve for the adapter, in all of its places."""
    from peft.utils import ModulesToSaveWrapper

    # The caller may use the same config object for other models.
    config = model.peft_config[adapter] = copy.copy(model.peft_config[adapter])
    holders = [site.layer.modules_to_save for site in sites if is_adapted(site.layer)]
    copies = [holder[adapter] for holder in holders if adapter in holder]
    _check_alike(copies, sites[0].path)
    own = own or next(iter(copies), None) or copy.deepcopy(original)
    own = sharing.joined(own, owner_of_state(original))
    for site in sites:
        wrapper = site.layer
        if not is_adapted(wrapper):
            wrapper = ModulesToSaveWrapper(original, adapter)  # type: ignore[no-untyped-call]
            install(site.owner, site.name, wrapper)
        wrapper.update(adapter)
        wrapper.modules_to_save[adapter] = own.requires_grad_(False)
        active = [name for name in _active(model) if name in wrapper.modules_to_save]
        wrapper.set_adapter(active[:1], inference_mode=config.inference_mode)
    paths = [site.path for site in sites]
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *paths]))


def _check_alike(copies: list[nn.Module], path: str) -> None:
    states = [each.state_dict() for each in copies]
    for state in states[1:]:
        if not all(same_values(states[0][name], state[name]) for name in state):
            raise ValueError(
                f"the adapter holds a different curve for each layer that shares {path}: "
                "patch the base model with share=False"
            )


def record_in_configs(model: Any) -> None:
    """Make each adapter's config, when it is saved, say what the base model holds now."""
    base = _base(model)
    new = new_activations(base)
    for adapter, config in list(model.peft_config.items()):
        recipes = recipes_for(new)
        for module, recipe in zip(new, recipes, strict=True):
            held = getattr(site_at(base, recipe["at"][0]), "layer", None)
            is_its_own = is_adapted(held) and adapter in held.modules_to_save  # type: ignore[union-attr]
            # A maxout's matrices are weights of the base model, as all its others are.
            if isinstance(module, nn.Module) and not (is_its_own or isinstance(module, Maxout)):
                state = module.state_dict().items()
                recipe["state"] = {name: full_value(each).tolist() for name, each in state}
        if recipes or "to_dict" in vars(config):
            config = model.peft_config[adapter] = copy.copy(config)
            config.to_dict = partial(_with_record, config, recipes)


def _with_record(config: Any, recipes: list[dict[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = type(config).to_dict(config)
    record = {"activations": recipes, "replaced": {"task_type": config.task_type}}
    return {**fields, "task_type": _REFUSED, RECORD: record} if recipes else fields


def read_config(path: str, options: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
    """The config as PEFT would have saved it, and the recipes of its record."""
    from huggingface_hub import hf_hub_download
    from peft import PeftConfig

    recipes = []

    def take_record(**fields: Any) -> dict[str, Any]:
        record = fields.pop(RECORD, {})
        recipes.extend(record.get("activations", ()))
        return {**fields, **record.get("replaced", {})}

    reader: Any = type("Reader", (PeftConfig,), {"check_kwargs": staticmethod(take_record)})
    hub = inspect.signature(hf_hub_download).parameters
    return reader.from_pretrained(path, **{k: v for k, v in options.items() if k in hub}), recipes


def apply_record(model: Any, recipes: list[dict[str, Any]], source: str) -> None:
    """Patch the base model as it was when the adapter was saved, unless it is so already."""
    base = _base(model)
    new, modules, states = new_activations(base), dict[Site, nn.Module](), []
    sharing = Sharing()
    for recipe in recipes:
        made = None
        for path in recipe["at"]:
            site = site_at(base, path)
            if site is None:
                raise ValueError(f"{source} has an activation at {path}, where the model has none")
            held = without_adapters(site.layer)
            if not (held in new or is_ours(held) or has_adapters(model)):
                made = made or build(recipe, held).to(*placement(site.modules))
                held = made = modules[site] = sharing.joined(made, recipe.get("series"))
            elif _settings(recipe_of(held)) != _settings(recipe):
                raise ValueError(
                    f"{source} was trained with {_settings(recipe)} at {path}, where the model has "
                    f"{held}: load it onto a base model that is not patched"
                )
            states.append((held, recipe.get("state", {})))
    for module, state in states:
        now = module.state_dict()
        state = {
            name: torch.tensor(values, dtype=now[name].dtype) for name, values in state.items()
        }
        if not all(same_values(now[name], state[name]) for name in state):
            if has_adapters(model):
                raise ValueError(f"{source} was trained on another curve than the model's adapters")
            module.load_state_dict(state)
    replace(base, modules)
    watch_configs(base)


def _settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """As JSON returns them, less the starting curve, which the adapter's replaces."""
    settings = {**recipe.get("arguments", {}), "name": recipe["name"]}
    if "base" in recipe:
        settings["base"] = _settings(recipe["base"])
    if recipe["name"] == CUSTOM:
        settings["class"] = recipe["class"]
    kept = {key: value for key, value in settings.items() if key not in ("init", "approx_func")}
    return dict(json.loads(json.dumps(kept)))
