"""Loads a transformers model whose config has a record of new activations."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.integrations.inspection.copies import quietly
from fourier_act.integrations.inspection.residuals import Sharing, owner_of_state
from fourier_act.integrations.inspection.sites import Site, install, placement, site_at
from fourier_act.integrations.inspection.traits import traits_of
from fourier_act.integrations.saving.places import leave_to_base, replace_and_note
from fourier_act.integrations.saving.recipes import build
from fourier_act.integrations.saving.record import (
    RECORD,
    WEIGHTS,
    has_record,
    root_of,
    take_records,
)
from fourier_act.integrations.saving.spread import mark_as_spread
from fourier_act.integrations.saving.wrapping import by_name
from fourier_act.integrations.versions import require
from fourier_act.modules.base import same_values

Group = tuple[dict[str, Any], list[Site]]  # a recipe, and the places that share its activation
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_PATH, _ADAPTER = "pretrained_model_name_or_path", "_adapter_model_path"


class _Receiver(nn.Module):
    """Takes one place's entries of the checkpoint. transformers would split a shared curve."""

    def __init__(self, like: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in like.items():
            child, dot, _ = name.partition(".")
            if not dot:
                dtype = COMPUTE_DTYPE.get(tensor.dtype, tensor.dtype)  # so that nothing is rounded
                self.register_buffer(name, torch.zeros_like(tensor, device="cpu", dtype=dtype))
            elif not hasattr(self, child):
                inside = [key for key in like if key.startswith(child + dot)]
                self.add_module(child, _Receiver({k.partition(".")[2]: like[k] for k in inside}))


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}


def load_model(load: Callable[..., Any], model_class: Any, *args: Any, **options: Any) -> Any:
    """`load` is transformers' own `from_pretrained`, which takes the class first."""
    if _PATH not in (given := by_name(load, model_class, *args, **options)):
        return load(model_class, *args, **options)
    path, config, hub = given[_PATH], options.get("config"), hub_options(options)
    adapter = (options.get("adapter_kwargs") or {}).get(_ADAPTER)
    saved = _config_fields(path, hub)
    if not saved and (base := _adapter_fields(path, hub).get("base_model_name_or_path")):
        path, adapter, saved = base, path, _config_fields(base, hub)
    if not hasattr(config, "to_dict"):  # It may be a path.
        config = _config_fields(config, hub)
    if not (has_record(saved) or has_record(config)):
        return load(model_class, *args, **options)

    require("transformers", "loading a model with new activations")
    if _adapter_fields(path, hub):
        raise ValueError(
            f"{path} holds both a model with new activations and an adapter: "
            "move the adapter_* files to a folder of their own"
        )
    options.pop(_PATH, None)
    # transformers would load an adapter before the curves are in their places.
    for_adapter = {**(options.pop("adapter_kwargs", None) or {})}
    for_adapter.pop(_ADAPTER, None)
    name = options.pop("adapter_name", "default")
    model, info = _load_recorded(load, model_class, path, saved, *args[1:], **options)
    if adapter is not None:
        model.load_adapter(adapter, adapter_name=name, adapter_kwargs=hub | for_adapter)
    return (model, info) if options.get("output_loading_info") else model


def build_model(
    construct: Callable[..., Any], model_class: Any, config: Any, **options: Any
) -> Any:
    """`construct` is transformers' own `_from_config`. Each curve is at its start."""
    if not has_record(config):
        return construct(model_class, config, **options)
    require("transformers", "building a model with new activations")
    records = take_records(config := copy.deepcopy(config))
    model, sharing = construct(model_class, config, **options), Sharing()
    for owner, record in records:
        for recipe, sites in _reserve(model, root_of(model, owner), record):
            _put(build(recipe, sites[0].layer), recipe, sites, sharing)
    return model


def _config_fields(path: Any, hub: dict[str, Any]) -> dict[str, Any]:
    from transformers import PretrainedConfig

    if path is not None:
        with suppress(OSError, TypeError, ValueError):  # transformers will say what is wrong
            return PretrainedConfig.get_config_dict(path, **hub)[0]
    return {}


def _adapter_fields(path: Any, hub: dict[str, Any]) -> dict[str, Any]:
    from transformers.utils.peft_utils import find_adapter_config_file

    with suppress(OSError, TypeError, ValueError):
        if path is not None and (file := find_adapter_config_file(path, **hub)):
            return dict(json.loads(Path(file).read_bytes()))
    return {}


def _load_recorded(
    load: Callable[..., Any],
    model_class: Any,
    path: Any,
    saved: dict[str, Any],
    *arguments: Any,
    **options: Any,
) -> tuple[Any, Any]:
    groups: list[Group] = []

    def construct(_: type, config: Any, *arguments: Any, **keywords: Any) -> nn.Module:
        # The record describes the weights, so a config from elsewhere gets their folder's.
        records = take_records(config) or _saved_record(config, saved)
        keywords.pop(WEIGHTS, None)
        model: nn.Module = model_class(config, *arguments, **keywords)
        for owner, record in records:
            groups.extend(_reserve(model, root_of(model, owner), record))
        return model

    # transformers builds the model and fills it in one call, so this is the way in between.
    members = {"__new__": construct, "__module__": model_class.__module__}
    loader = type(model_class.__name__, (model_class,), members)
    changed = {**_without_refusal(options), "output_loading_info": True}
    model, info = load(loader, path, *arguments, **changed)
    # `ignore_mismatched_sizes` leaves an entry of another shape as unfilled as a missing one.
    reshaped = (each if isinstance(each, str) else each[0] for each in info["mismatched_keys"])
    missing = {*info["missing_keys"], *reshaped}
    sharing, copies = Sharing(), dict[object, list[nn.Module]]()
    for recipe, sites in groups:
        module = _filled(recipe, sites, missing, path)
        curve = recipe["series"] if "base" in recipe else sites[0]
        copies.setdefault(curve, []).extend(_put(module, recipe, sites, sharing))
    for modules in copies.values():
        if len(set(map(owner_of_state, modules))) > 1:
            mark_as_spread(modules)
    _check_all_used(model, info["unexpected_keys"], path)
    return model, info


def _saved_record(config: Any, saved: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """The folder's record for a model of this type, which may be one of its towers."""
    alike = (each for each in _nested(saved) if each.get("model_type") == config.model_type)
    fields = next(alike, saved)
    return [(config, fields[RECORD])] if RECORD in fields else []


def _nested(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield fields
    for value in fields.values():
        if isinstance(value, dict):
            yield from _nested(value)


def _without_refusal(options: dict[str, Any]) -> dict[str, Any]:
    """transformers looks for the weights before it builds the model."""
    config = options.get("config")
    if not hasattr(config, "to_dict"):
        return {**options, WEIGHTS: None}
    vars(config := copy.deepcopy(config)).pop(WEIGHTS, None)
    return {**options, "config": config}


def _reserve(model: Any, root: str, record: dict[str, Any]) -> list[Group]:
    """Put a receiver in each place. The model may have another head than the one that was saved."""
    base, groups = record["base_model_prefix"] + ".", []
    kinds: dict[str, bool] = {}  # of places, whatever their layer: whether the model has one
    for recipe in record["activations"]:
        sites = []
        for saved in recipe["at"]:
            spellings = (saved, saved.removeprefix(base), f"{model.base_model_prefix}.{saved}")
            found = [site for each in spellings if (site := site_at(model, root + each))][:1]
            kind = re.sub(r"\d+", "*", saved)
            kinds[kind] = kinds.get(kind, False) or bool(found)
            sites += found
        if sites:
            # Each tower of a model numbers its own series.
            groups.append(({**recipe, "series": (root, recipe.get("series"))}, sites))
    if not groups:
        raise ValueError(
            f"{type(model).__name__} has none of the saved activations' places, "
            f"such as {record['activations'][0]['at'][0]}"
        )
    if type(model).__name__ in (model.config.architectures or ()) and not all(kinds.values()):
        raise ValueError(
            f"{type(model).__name__} has no {min(kinds, key=kinds.__getitem__)}, where an "
            "activation was saved. Load it with the release of transformers that config.json names"
        )
    with quietly():
        built = [(build(recipe, sites[0].layer), sites) for recipe, sites in groups]
    modules = {site: module for module, sites in built for site in sites}
    replace_and_note(model, modules)
    for site, module in modules.items():
        install(site.owner, site.name, _Receiver(module.state_dict()))
    return groups


def _filled(recipe: dict[str, Any], sites: list[Site], missing: set[str], source: Any) -> nn.Module:
    states = {site: _received(getattr(site.owner, site.name)) for site in sites}
    whole = [s for s in sites if missing.isdisjoint(f"{s.path}.{name}" for name in states[s])]
    if not whole:
        raise ValueError(f"{source} lacks the coefficients of the activation at {sites[0].path}")
    first = states[whole[0]]
    for site in whole[1:]:
        if not all(same_values(first[name], states[site][name]) for name in first):
            raise ValueError(
                f"{source} holds different curves at {whole[0].path} and {site.path}, "
                "which share one"
            )
    with quietly():
        module = build(recipe, sites[0].layer)
    module.load_state_dict(first, assign=True)  # A base of the model's own has no memory yet.
    return module


def _put(
    module: nn.Module, recipe: dict[str, Any], sites: list[Site], sharing: Sharing
) -> list[nn.Module]:
    """Returns its copies: one for each device that the places are on."""
    on_device: dict[torch.device, nn.Module] = {}
    for site in sites:
        device, dtype = placement(site.modules)
        if device not in on_device:
            placed = copy.deepcopy(module).to(device, dtype)
            on_device[device] = sharing.joined(placed, (recipe["series"], device))
        install(site.owner, site.name, on_device[device])
        leave_to_base(site.owner, site.name)
    return list(on_device.values())


def _received(receiver: nn.Module) -> dict[str, Tensor]:
    """What a `device_map` has left on disk is fetched through accelerate's hook."""
    entries = receiver.state_dict()
    for prefix, module in receiver.named_modules():
        offloaded: Any = getattr(vars(module).get("_hf_hook"), "weights_map", None)
        if offloaded is None:
            continue
        for name, tensor in module.named_buffers(recurse=False):
            on_disk = offloaded.dataset.index.get(offloaded.prefix + name, {})
            if "safetensors_file" in on_disk:
                on_disk.pop("dtype", None)  # the model's, which may have 16 bits
            if on_disk or tensor.is_meta:
                entries[f"{prefix}.{name}".lstrip(".")] = offloaded[name]
    return entries


def _check_all_used(model: Any, unexpected: Iterable[str], source: Any) -> None:
    """An activation may have been saved with entries, or in a place, that the record has not."""
    base = f"{model.base_model_prefix}."  # which, under another head, either name may have
    for key in sorted(unexpected):
        owner = key.rpartition(".")[0].removeprefix(base)
        site = site_at(model, owner) or site_at(model, base + owner)
        if site and isinstance(site.layer, nn.Module) and traits_of(site.layer):
            raise ValueError(
                f"{source} holds {key}, for which its activation has no place. "
                'Correct its arguments under "fourier_act" in config.json'
            )
