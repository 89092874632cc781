"""What a saved transformers config says of the new activations that its model holds.

It gets a record of them and their places. Some fields get a value that transformers does not know,
so that the model cannot be loaded without this library: the name of the weights' file, which every
loader checks, and for other programs the names of activations and of implementations.
"""

import copy
import sys
from collections.abc import Container, Iterator
from typing import Any
from weakref import WeakSet

from torch import nn

from fourier_act.integrations.inspection.sites import site_at
from fourier_act.integrations.saving.places import new_activations, note_replaced
from fourier_act.integrations.saving.recipes import recipes_for
from fourier_act.integrations.versions import require

RECORD = "fourier_act"
WEIGHTS = "transformers_weights"
_PREFIX = "fourier_act:"
_ADVICE = "call fourier_act.register_with_transformers() first, or use fourier_act.from_pretrained"
_REFUSING = (WEIGHTS, "attn_implementation", "experts_implementation")

# Models with new activations, whose configs may be saved by themselves.
_watched: "WeakSet[nn.Module]" = WeakSet()


def _towers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The transformers models in it, the outermost first, with the prefixes of their paths."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for name, module in model.named_modules():
        if isinstance(module, kind):
            yield f"{name}.".lstrip("."), module


def watch_configs(model: nn.Module) -> None:
    _watched.update(tower for _, tower in _towers(model))


def model_of(config: Any) -> nn.Module | None:
    """The largest patched model that has this config."""
    models = [model for model in _watched if model.config is config]
    return max(models, key=lambda model: len(list(model.modules())), default=None)


def recorded_config(model: Any) -> Any:
    """Its config, or a copy with a record. A tower can be loaded alone, so it gets one too."""
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    originals = {id(copies[id(each)]): each for _, each in _configs(model.config)}
    for inner, record in take_records(config):  # of a model that release 0.1 pickled
        root = root_of(model, originals[id(inner)])
        for path in (path for recipe in record["activations"] for path in recipe["at"]):
            if site := site_at(model, root + path):
                note_replaced(site.owner, site.name)
    towers: dict[int, Any] = {}
    for _, tower in _towers(model):
        if id(tower.config) in copies:
            towers.setdefault(id(copies[id(tower.config)]), tower)
    marked = [
        _mark(copies[id(tower.config)], tower, towers.keys() - {key})
        for key, tower in towers.items()
    ]
    return config if any(marked) or RECORD in vars(model.config) else model.config


def _mark(config: Any, model: Any, others: set[int]) -> bool:
    from transformers.activations import ACT2FN

    recipes = recipes_for(new_activations(model))
    if not recipes:
        return False
    require("transformers", "saving a model with new activations")
    marker, replaced = _PREFIX + recipes[0]["name"], {}
    for prefix, inner in _configs(config, others):
        for field, value in list(vars(inner).items()):
            names_one = isinstance(value, str) and value in ACT2FN
            if names_one and "act" in field and "pool" not in field:
                replaced[prefix + field] = value
                setattr(inner, field, marker)
    vars(config).update(dict.fromkeys(_REFUSING, f"{marker} ({_ADVICE})"))
    vars(config)[RECORD] = {
        "base_model_prefix": model.base_model_prefix,
        "activations": recipes,
        "replaced": replaced,
    }
    return True


def has_record(config: Any) -> bool:
    """In a config or its dict, at any depth."""
    fields = vars(config) if _is_config(config) else config
    return isinstance(fields, dict) and (RECORD in fields or any(map(has_record, fields.values())))


def take_records(root: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Make the config the unpatched model's again. Returns the outermost records, by config."""
    records = [(config, vars(config).pop(RECORD, None)) for _, config in list(_configs(root))]
    for config, record in records:
        inner, fields = dict(_configs(config)), vars(config)
        for path, value in (record or {}).get("replaced", {}).items():
            field = path.rpartition(".")[2]
            setattr(inner[path.removesuffix(field)], field, value)
        for field in _REFUSING:
            if field in fields and (
                fields[field] is None or str(fields[field]).startswith(_PREFIX)
            ):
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
