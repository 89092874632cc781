"""Loads a transformers model whose activations `patch` has replaced."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fourier_act.integrations.fusion.apply import fuse_around
from fourier_act.integrations.inspection.sandbox import quietly
from fourier_act.integrations.inspection.sites import (
    find_sites,
    install,
    leave_fast_paths,
    placement,
)
from fourier_act.integrations.inspection.tracing import INLINE
from fourier_act.integrations.saving.recipes import build
from fourier_act.integrations.saving.record import mark, root_of, take_records
from fourier_act.integrations.versions import require
from fourier_act.modules.base import same_values

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


class _Stored(nn.Module):
    """Receives one place's entries of the checkpoint, with their own dtypes."""

    def __init__(self, like: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in like.items():
            child, dot, _ = name.partition(".")
            if not dot:
                self.register_buffer(name, torch.empty_like(tensor, device="meta"))
            elif child not in self._modules:
                inside = [key for key in like if key.startswith(child + dot)]
                self.add_module(child, _Stored({k.partition(".")[2]: like[k] for k in inside}))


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
    concrete = _concrete_class(model_class, path, options)
    groups: list[tuple[nn.Module, list[str]]] = []

    def construct(_: type, config: Any, *arguments: Any, **keywords: Any) -> nn.Module:
        records = take_records(config)
        model: nn.Module = concrete(config, *arguments, **keywords)
        for owner, record in records:
            groups.extend(_reserve(model, owner, record, activation))
        return model

    # transformers builds the model and fills it in one call, so this is the way in between.
    members = {"__new__": construct, "__module__": concrete.__module__}
    loader: Any = type(concrete.__name__, (concrete,), members)
    model, info = loader.from_pretrained(path, **{**options, "output_loading_info": True})
    # `ignore_mismatched_sizes` leaves an entry of another shape as unfilled as a missing one.
    missing = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    for module, paths in groups:
        _fill(model, module, paths, missing, path)
    if places := {place for _, paths in groups for place in paths}:
        _check_all_used(model, places, info["unexpected_keys"], path)
        _finish(model, places, path)
    return (model, info) if options.get("output_loading_info") else model


def _check_all_used(model: Any, paths: set[str], unexpected: Iterable[str], source: Any) -> None:
    """An activation that was changed after `patch` may have entries that its record has not."""
    base = f"{model.base_model_prefix}."  # which, under another head, either name may have
    owners = {path.removeprefix(base) for path in paths}
    for key in sorted(unexpected):
        if key.rpartition(".")[0].removeprefix(base) in owners:
            raise ValueError(
                f"{source} holds {key}, for which its activation has no place: it was changed "
                'after patch. Correct its arguments under "fourier_act" in config.json'
            )


def _finish(model: nn.Module, paths: set[str], source: Any) -> None:
    """What `patch` does once the activations are in their places."""
    sites = [site for site in find_sites(model) if site.path in paths]
    leave_fast_paths(model, {site.owner for site in sites})
    called = {site.path for site in fuse_around(sites)}
    if unused := sorted(path for path in paths - called if INLINE in path):
        raise ValueError(f"{source} has activations at {unused}, where the model calls none")
    mark(model, paths)


def _concrete_class(model_class: Any, path: Any, options: dict[str, Any]) -> Any:
    if issubclass(model_class, nn.Module):
        return model_class
    from transformers import AutoConfig

    trust = {name: options[name] for name in ("trust_remote_code",) if name in options}
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config = options.get("config") or AutoConfig.from_pretrained(path, **hub, **trust)
    take_records(config := copy.deepcopy(config))
    with quietly(), torch.device("meta"):
        return type(model_class.from_config(config, **trust))


def _reserve(
    model: Any, config: Any, record: dict[str, Any], given: nn.Module | None
) -> Iterator[tuple[nn.Module, list[str]]]:
    """Put a receiver in each place. The model may have another head than the one that was saved."""
    modules = dict(model.named_modules(remove_duplicate=False))
    root, base, found = root_of(model, config), record["base_model_prefix"] + ".", False
    for recipe in record["activations"]:
        with quietly():
            module = build(recipe, given)
        paths = []
        for saved in recipe["at"]:
            spellings = (saved, saved.removeprefix(base), f"{model.base_model_prefix}.{saved}")
            for path in (root + each for each in spellings):
                owner, _, name = path.rpartition(".")
                if owner in modules and (hasattr(modules[owner], name) or INLINE in name):
                    install(modules[owner], name, _Stored(module.state_dict()))
                    paths.append(path)
                    break
        if paths:
            found = True
            yield module, paths
    if not found:
        raise ValueError(
            f"{type(model).__name__} has none of the saved activations' places, "
            f"such as {record['activations'][0]['at'][0]}"
        )


def _fill(
    model: nn.Module, module: nn.Module, paths: list[str], missing: set[str], source: Any
) -> None:
    states = {path: model.get_submodule(path).state_dict() for path in paths}
    whole = [p for p in paths if missing.isdisjoint(f"{p}.{name}" for name in states[p])]
    if not whole:
        raise ValueError(f"{source} lacks the coefficients of the activation at {paths[0]}")
    first = states[whole[0]]
    for path in whole[1:]:
        if not all(same_values(first[name], states[path][name]) for name in first):
            raise ValueError(
                f"{source} holds different curves at {whole[0]} and {path}, which share one"
            )
    module.load_state_dict(first)
    on_device: dict[torch.device, nn.Module] = {}
    for path in paths:
        owner, _, name = path.rpartition(".")
        holder = model.get_submodule(owner)
        device, dtype = placement([model, holder])
        device = next((tensor.device for tensor in states[path].values()), device)
        if device not in on_device:
            on_device[device] = copy.deepcopy(module).to(device, dtype)
        install(holder, name, on_device[device])
    if len(on_device) > 1:
        warnings.warn("a shared curve has one copy on each device; they train apart", stacklevel=3)
