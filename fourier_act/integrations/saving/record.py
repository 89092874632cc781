"""What a transformers config says of the activations that `patch` has replaced.

It gets a record of them and their places. Two kinds of field get a value that transformers does
not know, so that only `from_pretrained` here can build the model: those that name an activation,
and, for models that have none, the implementations of attention and of experts, which every model
checks. Callers often override the first of those, and without experts never the second.
"""

import copy
import gc
import sys
from collections.abc import Container, Iterator
from itertools import compress
from typing import Any

from torch import nn

from fourier_act.integrations.saving.recipes import recipe_of
from fourier_act.integrations.versions import require

RECORD = "fourier_act"
_PREFIX = "fourier_act:"
_ADVICE = "load it with fourier_act.from_pretrained(model_class, path)"
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def record_activations(activations: set[nn.Module]) -> None:
    """Add them to the config of each transformers model that holds one."""
    for model in _models_holding(activations):
        require("transformers", "recording new activations in a model's config")
        _own_config(model)
        paths = {
            root_of(model, config) + path
            for config, record in take_records(model.config)
            for recipe in record["activations"]
            for path in recipe["at"]
        }
        everywhere = model.named_modules(remove_duplicate=False)
        mark(model, paths | {path for path, module in everywhere if module in activations})


def _models_holding(activations: set[nn.Module]) -> list[Any]:
    """The outermost ones. Only a part may have been patched, and a module knows no parent."""
    kinds = _model_classes()
    alive = gc.get_objects() if kinds else []
    found = compress(alive, map(kinds.__contains__, map(type, alive)))
    models = [each for each in found if "_modules" in vars(each)]
    holders = [each for each in models if not activations.isdisjoint(each.modules())]
    inner = {part for each in holders for part in each.modules() if part is not each}
    return [each for each in holders if each not in inner]


def _model_classes() -> set[type]:
    """Those of transformers that have been imported."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    kinds = [] if base is None else [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return set(kinds)


def _own_config(model: Any) -> None:
    """Other models may have been built from the same config object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        for name, value in vars(module).items():
            if _is_config(value) and id(value) in copies:
                vars(module)[name] = copies[id(value)]


def mark(model: Any, paths: set[str]) -> None:
    """Record the activations at these paths, in configs that have no record.

    A tower with a config of its own can be saved and loaded alone, so it gets a record too.
    """
    kinds, towers = _model_classes(), dict[int, tuple[str, Any]]()
    for name, module in model.named_modules():
        if type(module) in kinds:
            towers.setdefault(id(module.config), (f"{name}.".lstrip("."), module))
    for root, tower in towers.values():
        if inside := {path.removeprefix(root) for path in paths if path.startswith(root)}:
            _mark(tower, inside, towers.keys() - {id(tower.config)})


def _mark(model: Any, paths: set[str], others: set[int]) -> None:
    from transformers.activations import ACT2FN

    places: dict[nn.Module, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if path in paths:
            places.setdefault(module, []).append(path)
    recipes = [{**recipe_of(module), "at": at} for module, at in places.items()]
    marker, replaced = _PREFIX + recipes[0]["name"], {}
    ACT2FN[marker] = _refuse
    for prefix, config in _configs(model.config, others):
        for field, value in list(vars(config).items()):
            names_one = isinstance(value, str) and value in ACT2FN
            if names_one and "act" in field and "pool" not in field:
                replaced[prefix + field] = value
                setattr(config, field, marker)
    vars(model.config).update(dict.fromkeys(_IMPLEMENTATIONS, f"{marker} ({_ADVICE})"))
    vars(model.config)[RECORD] = {
        "base_model_prefix": model.base_model_prefix,
        "activations": recipes,
        "replaced": replaced,
    }


def _refuse() -> nn.Module:
    raise ValueError(f"fourier_act.patch gave the model of this config new activations: {_ADVICE}")


def take_records(root: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Make the config the unpatched model's again. Returns the outermost records, by config."""
    records = [(config, vars(config).pop(RECORD, None)) for _, config in list(_configs(root))]
    for config, record in records:
        inner, fields = dict(_configs(config)), vars(config)
        for path, value in (record or {}).get("replaced", {}).items():
            field = path.rpartition(".")[2]
            setattr(inner[path.removesuffix(field)], field, value)
        for field in _IMPLEMENTATIONS:
            if str(fields.get(field)).startswith(_PREFIX):
                del fields[field]
            if str(fields.get(f"_{field}_internal")).startswith(_PREFIX):
                fields[f"_{field}_internal"] = None
    found = [(config, record) for config, record in records if record]
    nested = {id(inner) for config, _ in found for prefix, inner in _configs(config) if prefix}
    return [(config, record) for config, record in found if id(config) not in nested]


def root_of(model: nn.Module, config: Any) -> str:
    """The prefix of the paths in this config's record. A patched model may be part of another."""
    names = (name for name, each in model.named_modules() if vars(each).get("config") is config)
    return f"{next(names, '')}.".lstrip(".")


def _is_config(value: object) -> bool:
    return hasattr(type(value), "to_diff_dict")


def _configs(config: Any, skip: Container[int] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for name, value in vars(config).items():
        if _is_config(value) and id(value) not in skip:
            yield from _configs(value, skip, f"{prefix}{name}.")
