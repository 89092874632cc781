"""The public ways to load a model or an adapter with new activations."""

import os
from typing import Any, TypeVar

from torch import nn

from fourier_act.integrations.saving import adapters
from fourier_act.integrations.saving.places import new_activations
from fourier_act.integrations.saving.recipes import given_activation
from fourier_act.integrations.saving.wrappers import WRAPPERS
from fourier_act.integrations.saving.wrapping import declare, extend_libraries, holding
from fourier_act.integrations.versions import require

Model = TypeVar("Model", bound=nn.Module)

declare(WRAPPERS)


def register_with_transformers() -> None:
    """Let the loaders of transformers and PEFT bring back what was saved with new activations.

    A `patch` that names an activation and the loaders here do this too, so it is needed only where
    none of them has run.
    """
    require("transformers", "register_with_transformers")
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
    extend_libraries()
    with holding(given_activation, activation):
        return model_class.from_pretrained(path, **options)


def add_to_adapter(model: Model, adapter_name: str | None = None) -> Model:
    """Give an adapter its own copy of each curve, which then trains and is saved with it.

    A new adapter gets the curves that `patch` added without this. Call it for those that came with
    a loaded base model. The default is the active adapter.
    """
    require("peft", "add_to_adapter")
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict):
        raise TypeError(f"model must come from peft.get_peft_model, got {type(model).__name__}")
    adapter = adapters.active_adapters(model)[0] if adapter_name is None else adapter_name
    if adapter not in configs:
        raise ValueError(f"adapter_name must be one of {list(configs)}, got {adapter!r}")
    base = adapters.base_of(model)
    curves = adapters.curves_in(base)
    if not (curves or new_activations(base)):
        raise ValueError(
            "model has no learnable activation: call fourier_act.patch on the base model first"
        )
    adapters.give(model, adapter, curves)
    return model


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
    with holding(given_activation, activation):
        if not isinstance(model, PeftModel):
            return PeftModel.from_pretrained(model, os.fspath(path), adapter_name, **options)
        model.load_adapter(os.fspath(path), adapter_name, **options)
        return model
