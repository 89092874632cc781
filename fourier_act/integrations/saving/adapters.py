"""Learnable activations as part of a PEFT adapter.

PEFT drops the saved entries that a base model has no place for. So a saved adapter's config gets a
record of its activations, and a task type that PEFT refuses: only `load_adapter` here reads it.
"""

import copy
import inspect
import json
import os
from functools import partial
from typing import Any, TypeVar

from torch import nn

from fourier_act.integrations.inspection.sites import install
from fourier_act.integrations.inspection.traits import is_ours
from fourier_act.integrations.saving.recipes import recipe_of
from fourier_act.integrations.saving.record import RECORD
from fourier_act.integrations.versions import require
from fourier_act.modules.base import same_values

Model = TypeVar("Model", bound=nn.Module)
_REFUSED = "fourier_act: patch the base model, and load this with fourier_act.load_adapter"


def add_to_adapter(model: Model, adapter_name: str | None = None) -> Model:
    """Make the activations of a PEFT model train, stay shared, and be saved with the adapter.

    Call it after `get_peft_model`, and load what it saves with `load_adapter`. Each adapter has its
    own curve. The default is the active adapter.
    """
    require("peft", "add_to_adapter")
    from peft.utils import ModulesToSaveWrapper

    peft: Any = model
    if not isinstance(getattr(peft, "peft_config", None), dict):
        raise TypeError(f"model must come from peft.get_peft_model, got {type(model).__name__}")
    active = peft.active_adapters() if callable(peft.active_adapters) else peft.active_adapters
    adapter = active[0] if adapter_name is None else adapter_name
    if adapter not in peft.peft_config:
        raise ValueError(f"adapter_name must be one of {list(peft.peft_config)}, got {adapter!r}")

    base = _base(peft)
    places = _places(base)
    if not places:
        raise ValueError(
            "model has no learnable activation: call fourier_act.patch on the base model first"
        )

    # The caller may use the same config object for other models.
    config = peft.peft_config[adapter] = copy.copy(peft.peft_config[adapter])
    if base is not peft:  # transformers' own adapters report what they drop, and need no record
        recipes = [{**_settings(module), "at": at} for module, at in places.items()]
        config.to_dict = partial(_with_record, config, recipes)
    for original, paths in places.items():
        found = [base.get_submodule(path) for path in paths]
        copies = [
            each.modules_to_save[adapter]
            for each in found
            if isinstance(each, ModulesToSaveWrapper) and adapter in each.modules_to_save
        ]
        _check_alike(copies, paths[0])
        for path, wrapper in zip(paths, found, strict=True):
            if wrapper is original:
                owner, _, name = path.rpartition(".")
                wrapper = ModulesToSaveWrapper(original, adapter)  # type: ignore[no-untyped-call]
                install(base.get_submodule(owner), name, wrapper)
            else:
                wrapper.update(adapter)
            copies.append(wrapper.modules_to_save[adapter])
            wrapper.modules_to_save[adapter] = copies[0]
            copies[0].requires_grad_(False)
            own = [name for name in active if name in wrapper.modules_to_save]
            wrapper.set_adapter(own[:1], inference_mode=config.inference_mode)
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *paths]))
    return model


def load_adapter(
    model: nn.Module, path: str | os.PathLike[str], adapter_name: str = "default", **options: Any
) -> Any:
    """A PEFT model with the adapter that was saved after `add_to_adapter`, and its shared curve.

    `model` is the base model, patched as it was then, or a PEFT model that gets a further adapter.
    `options`, such as `is_trainable`, are those of `PeftModel.from_pretrained`.
    """
    require("peft", "load_adapter")
    from peft import PeftModel

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    config, recipes = _read_config(os.fspath(path), options)
    here = {at: _settings(each) for each, paths in _places(_base(model)).items() for at in paths}
    for recipe in recipes:
        for at in recipe.pop("at"):
            if here.get(at) != recipe:
                raise ValueError(
                    f"{path} was trained with {recipe} at {at}, where the model has "
                    f"{here.get(at, 'no learnable activation')}: call fourier_act.patch on the "
                    "base model as it was called then"
                )
    if isinstance(model, PeftModel):
        if adapter_name in model.peft_config:
            raise ValueError(f"adapter_name must be none of {list(model.peft_config)}")
        config.inference_mode = not options.get("is_trainable")
        model.add_adapter(adapter_name, config)
        model.load_adapter(os.fspath(path), adapter_name, **options)
    else:
        model = PeftModel.from_pretrained(model, path, adapter_name, config=config, **options)
    return add_to_adapter(model, adapter_name) if recipes else model


def _base(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _places(base: nn.Module) -> dict[nn.Module, list[str]]:
    """The paths of each learnable activation, whether or not PEFT has wrapped it."""
    from peft.utils import ModulesToSaveWrapper

    places: dict[nn.Module, list[str]] = {}
    for path, module in base.named_modules(remove_duplicate=False):
        inner = module.original_module if isinstance(module, ModulesToSaveWrapper) else module
        wrapped = not {"original_module", "modules_to_save"}.isdisjoint(path.split("."))
        if is_ours(inner) and list(inner.parameters()) and not wrapped:
            places.setdefault(inner, []).append(path)
    return places


def _settings(module: nn.Module) -> dict[str, Any]:
    """Its recipe as JSON returns it, less the starting curve, which the adapter's replaces."""
    recipe: dict[str, Any] = json.loads(json.dumps(recipe_of(module)))
    recipe.get("arguments", {}).pop("init", None)
    return recipe


def _with_record(config: Any, recipes: list[dict[str, Any]]) -> dict[str, Any]:
    record = {"activations": recipes, "replaced": {"task_type": config.task_type}}
    return {**type(config).to_dict(config), "task_type": _REFUSED, RECORD: record}


def _read_config(path: str, options: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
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


def _check_alike(copies: list[nn.Module], path: str) -> None:
    states = [each.state_dict() for each in copies]
    for state in states[1:]:
        if not all(same_values(states[0][name], state[name]) for name in state):
            raise ValueError(
                f"the adapter holds a different curve for each layer that shares {path}: "
                "patch the base model with share=False"
            )
