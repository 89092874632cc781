"""The ways to load a model with new activations, the model libraries' own among them.

Those libraries have no hook around saving or loading, and a patched block does not know the model
that it is in. So a few of their public methods are wrapped. For a model or a folder without new
activations, a wrapper calls the method as it is.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from torch import nn

from fourier_act.integrations.saving import adapters
from fourier_act.integrations.saving.places import new_activations
from fourier_act.integrations.saving.pretrained import load_recorded
from fourier_act.integrations.saving.recipes import given_activation
from fourier_act.integrations.saving.record import has_record, model_of, recorded_config
from fourier_act.integrations.saving.wrapping import Wrappers, extend_libraries, wrap_when_imported
from fourier_act.integrations.versions import require

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_being_saved: ContextVar[Any] = ContextVar("being_saved", default=None)


def register_with_transformers() -> None:
    """Let transformers' own loaders bring back a model that was saved with new activations.

    `patch` and the loaders here do this too, so it is needed only where none of them has run.
    """
    require("transformers", "register_with_transformers")
    importlib.import_module("transformers.modeling_utils")
    extend_libraries()


def from_pretrained(
    model_class: Any,
    path: str | os.PathLike[str],
    *,
    activation: nn.Module | None = None,
    **options: Any,
) -> Any:
    """A transformers model that was saved after `patch`, with its curves and their sharing.

    `model_class` is a model class or an Auto class, and `options` go to its `from_pretrained`.
    `activation` is needed only if the model was patched with a module from outside the catalogue:
    pass one like it. A model that was saved without new activations is loaded as it is.
    """
    require("transformers", "from_pretrained")
    if not isinstance(model_class, type) or not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class must be a transformers model class, got {model_class!r}")
    register_with_transformers()
    with _holding(given_activation, activation):
        return model_class.from_pretrained(path, **options)


def add_to_adapter(model: adapters.Model, adapter_name: str | None = None) -> adapters.Model:
    """Make the activations of a PEFT model train, stay shared, and be saved with the adapter.

    Call it after `get_peft_model`, and load what it saves with `load_adapter`. Each adapter has its
    own curve. The default is the active adapter.
    """
    require("peft", "add_to_adapter")
    extend_libraries()
    return adapters.add_to_adapter(model, adapter_name)


def load_adapter(
    model: nn.Module,
    path: str | os.PathLike[str],
    adapter_name: str = "default",
    *,
    activation: nn.Module | None = None,
    **options: Any,
) -> Any:
    """A PEFT model with a saved adapter, and with the activations that it was trained with.

    `model` is the base model, which is patched as the adapter records, or a PEFT model that gets a
    further adapter. `options`, such as `is_trainable`, are those of `PeftModel.from_pretrained`.
    `activation` is as for `from_pretrained`.
    """
    require("peft", "load_adapter")
    from peft import PeftModel

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, PeftModel) and adapter_name in model.peft_config:
        raise ValueError(f"adapter_name must be none of {list(model.peft_config)}")
    extend_libraries()
    config, recipes = adapters.read_config(path := os.fspath(path), options)
    with _holding(given_activation, activation):
        adapters.apply_record(model, recipes, path)
    has_curves = adapters.has_curves(config, recipes)
    # PEFT refuses to wrap a module inside one of its own layers, as a mixture's activation is.
    nested = [each for each in config.modules_to_save or () if ".base_layer." in each]
    if nested:
        config.modules_to_save = [each for each in config.modules_to_save if each not in nested]
    if isinstance(model, PeftModel):
        config.inference_mode = not options.get("is_trainable")
        model.add_adapter(adapter_name, config)
        model.load_adapter(path, adapter_name, **options)
    else:
        model = PeftModel.from_pretrained(model, path, adapter_name, config=config, **options)
    if has_curves:
        adapters.add_to_adapter(model, adapter_name)
    if nested:
        model.load_adapter(path, adapter_name, **options)
    return model


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


# Each wrapper gets the library's own method first.


def _load_model(
    load: Any, model_class: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    path, config = pretrained_model_name_or_path, options.get("config")
    if not hasattr(config, "to_dict"):
        from transformers import PretrainedConfig

        hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
        try:
            config, _ = PretrainedConfig.get_config_dict(config or path, **hub)
        except (OSError, TypeError, ValueError):  # transformers will say what is wrong
            config = {}
    if not has_record(config):
        return load(model_class, path, *args, **options)
    require("transformers", "loading a model with new activations")
    return load_recorded(load, model_class, path, *args, **options)


def _save_model(save: Any, model: Any, *args: Any, **options: Any) -> Any:
    if adapters.has_adapters(model):
        adapters.adopt_trained_curves(model)
        adapters.record_in_configs(model)
    with _holding(_being_saved, model):
        return save(model, *args, **options)


def _write_config(write: Any, config: Any, *args: Any, **options: Any) -> Any:
    model = _being_saved.get()
    if getattr(model, "config", None) is not config:
        model = model_of(config)
    is_patched = model is not None and (has_record(config) or new_activations(model))
    return write(recorded_config(model) if is_patched else config, *args, **options)


def _resume_adapter(load: Any, model: Any, *args: Any, **options: Any) -> Any:
    adapters.adopt_trained_curves(model)
    return load(model, *args, **options)


def _load_own_adapter(
    load: Any,
    model: Any,
    peft_model_id: Any = None,
    adapter_name: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    """For transformers' adapters, which have no PEFT model around them."""
    recipes: list[Any] = []
    if peft_model_id is not None and not args and options.get("peft_config") is None:
        hub = {**options, **(options.get("adapter_kwargs") or {})}
        with suppress(ImportError, OSError, ValueError):  # transformers will say what is wrong
            config, recipes = adapters.read_config(os.fspath(peft_model_id), hub)
    if not recipes:
        return load(model, peft_model_id, adapter_name, *args, **options)
    adapters.apply_record(model, recipes, peft_model_id)
    result = load(model, peft_model_id, adapter_name, **{**options, "peft_config": config})
    if adapters.has_curves(config, recipes):
        adapters.add_to_adapter(model, adapter_name or "default")
    return result


def _merge(merge: Any, *args: Any, **options: Any) -> Any:
    return adapters.unwrap_curves(merge(*args, **options), merged=True)


def _unload(unload: Any, *args: Any, **options: Any) -> Any:
    return adapters.unwrap_curves(unload(*args, **options), merged=False)


def _refuse_diffusers(save: Any, model: Any, *args: Any, **options: Any) -> Any:
    if new_activations(model):
        raise RuntimeError(
            "diffusers would load this model without its new activations. Save "
            "model.state_dict() instead, and load it into a model that is patched in the same way"
        )
    return save(model, *args, **options)


_WRAPPERS: Wrappers = {
    ("transformers.modeling_utils", "PreTrainedModel", "from_pretrained"): _load_model,
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"): _save_model,
    ("transformers.modeling_utils", "PreTrainedModel", "load_adapter"): _load_own_adapter,
    ("transformers.configuration_utils", "PretrainedConfig", "to_json_file"): _write_config,
    ("peft.peft_model", "PeftModel", "save_pretrained"): _save_model,
    ("peft.peft_model", "PeftModel", "load_adapter"): _resume_adapter,
    ("peft.tuners.tuners_utils", "BaseTuner", "merge_and_unload"): _merge,
    ("peft.tuners.tuners_utils", "BaseTuner", "unload"): _unload,
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained"): _refuse_diffusers,
    ("diffusers.loaders.peft", "PeftAdapterMixin", "save_lora_adapter"): _refuse_diffusers,
}
wrap_when_imported(_WRAPPERS)
