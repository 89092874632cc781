"""What a saved transformers config says of the new activations that its model holds.

It gets a record of them and their places. Some fields get a value that transformers does not know,
so that it cannot load the model without them: the name of the weights' file, which every loader
checks, and for other programs the names of activations and of implementations. A folder of Fourier
curves also gets a modelling file, which loads it without this library.
"""

import copy
import gc
import sys
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn

from fourier_act.atomic import write_atomically
from fourier_act.integrations.inspection.residuals import ActivationFunction, is_residual
from fourier_act.integrations.inspection.sites import site_at
from fourier_act.integrations.inspection.tracing import INLINE
from fourier_act.integrations.saving.places import new_activations, note_replaced
from fourier_act.integrations.saving.recipes import recipes_for
from fourier_act.integrations.saving.wrapping import check_wrapped, holding

RECORD = "fourier_act"
WEIGHTS = "transformers_weights"
_PREFIX = "fourier_act:"
_ADVICE = (
    "pip install fourier-act, and call fourier_act.register_with_transformers() first or use "
    "fourier_act.from_pretrained"
)
_REFUSING = (WEIGHTS, "attn_implementation", "experts_implementation")
_CODE = "auto_map"
SAVING = "saving a model with new activations"

_being_saved: ContextVar[Any] = ContextVar("being_saved", default=None)


def saving(model: nn.Module) -> AbstractContextManager[None]:
    if new_activations(model):
        check_wrapped("transformers", SAVING)
    return holding(_being_saved, model)


def write_config(write: Any, config: Any, json_file_path: Any, *args: Any, **options: Any) -> Any:
    """`write` is transformers' own `to_json_file`."""
    model = _being_saved.get()
    if getattr(model, "config", None) is not config:
        model = _model_of(config)
    if model is not None and (has_record(config) or new_activations(model)):
        config = recorded_config(model)
    if has_record(config):
        from fourier_act.integrations.saving import modeling_fourier_act as portable

        if vars(config).get(_CODE) == portable.AUTO_MAP:
            code = Path(portable.__file__).read_bytes()
            write_atomically(Path(json_file_path).with_name(portable.FILE), code)
    return write(config, json_file_path, *args, **options)


def _model_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def _towers(model: nn.Module) -> list[Any]:
    """The transformers models in it, the outermost first."""
    return [module for module in model.modules() if isinstance(module, _model_class())]


def _model_of(config: Any) -> nn.Module | None:
    """For a config that is saved by itself, and that any number of models may share."""
    if not _agree(models := _models_of(config)):
        del models
        gc.collect()  # The others may be gone.
        if not _agree(models := _models_of(config)):
            raise RuntimeError(
                "this config belongs to several models whose activations differ, so it cannot be "
                "saved by itself. Call save_pretrained on the model, or build each model from its "
                "own copy.deepcopy(config)"
            )
    return models[0] if models else None


def _models_of(config: Any) -> list[nn.Module]:
    """The outermost ones. Nothing leads from a config to them, so all objects are searched."""
    kind = _model_class()
    models = [each for each in gc.get_objects() if issubclass(type(each), kind)]
    models = [model for model in models if vars(model).get("config") is config]
    inner = {tower for model in models for tower in _towers(model)[1:]}
    return [model for model in models if model not in inner]


def _agree(models: list[nn.Module]) -> bool:
    recipes = [recipes_for(new_activations(model)) for model in models]
    return all(each == recipes[0] for each in recipes)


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
    for tower in _towers(model):
        if id(tower.config) in copies:
            towers.setdefault(id(copies[id(tower.config)]), tower)
    marked = [
        _mark(copies[id(tower.config)], tower, towers.keys() - {key})
        for key, tower in towers.items()
    ]
    return config if any(marked) or RECORD in vars(model.config) else model.config


def _mark(config: Any, model: Any, others: set[int]) -> bool:
    from transformers.activations import ACT2FN

    from fourier_act.integrations.saving import modeling_fourier_act as portable

    recipes = recipes_for(new_activations(model))
    if not recipes:
        return False
    check_wrapped("transformers", SAVING)
    marker, advice = _PREFIX + recipes[0]["name"], _ADVICE
    replaced: dict[str, Any] = {}
    for prefix, inner in _configs(config, others):
        for field, value in list(vars(inner).items()):
            names_one = isinstance(value, str) and value in ACT2FN
            if names_one and "act" in field and "pool" not in field:
                replaced[prefix + field] = value
                setattr(inner, field, marker)
    if _is_portable(config, model, recipes):
        vars(config)[_CODE], replaced[_CODE], advice = dict(portable.AUTO_MAP), {}, portable.ADVICE
    vars(config).update(dict.fromkeys(_REFUSING, f"{marker} ({advice})"))
    vars(config)[RECORD] = {
        "base_model_prefix": model.base_model_prefix,
        "activations": recipes,
        "replaced": replaced,
    }
    return True


def _is_portable(config: Any, model: Any, recipes: list[dict[str, Any]]) -> bool:
    """Whether the modelling file can build it. A model with remote code of its own keeps that."""
    from fourier_act.integrations.saving import modeling_fourier_act as portable

    if vars(config).get(_CODE) or not type(config).__module__.startswith("transformers."):
        return False
    for recipe in recipes:
        if any(path.rpartition(".")[2].startswith(INLINE) for path in recipe["at"]):
            return False
        curve = getattr(site_at(model, recipe["at"][0]), "layer", None)
        base = curve.base if is_residual(curve) else None
        try:
            portable.build(recipe, None if isinstance(base, ActivationFunction) else base)
        except (ImportError, ValueError):
            return False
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
        if record and fields.get(_CODE) == {}:
            del fields[_CODE]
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
