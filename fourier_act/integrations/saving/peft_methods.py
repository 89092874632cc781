"""What runs around PEFT's methods. Each function gets the library's own method first."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

from fourier_act.integrations.saving import adapter_record, adapters
from fourier_act.integrations.saving.adapter_record import AdapterRecord, own_paths, record_in
from fourier_act.integrations.saving.adapters import ADAPTERS, at_paths, base_of, curves_in
from fourier_act.integrations.saving.places import new_activations, without_adapters
from fourier_act.integrations.saving.pretrained import hub_options
from fourier_act.integrations.saving.record import RECORD
from fourier_act.integrations.saving.wrapping import by_name, check_wrapped, holding
from fourier_act.modules.adapted import is_adapted, live_module

CONVERTING = "converting an adapter that has a curve"
# The adapter whose curves an outer wrapper sees to, as PEFT's methods call one another.
_in_hand: ContextVar[str | None] = ContextVar("in_hand", default=None)
# The record of the folder that is being loaded.
_loading: ContextVar[AdapterRecord | None] = ContextVar("loading", default=None)


# Configs


def write_config(to_dict: Any, config: Any) -> Any:
    return adapter_record.written(to_dict(config), record_in(config))


def read_config(read: Any, config_class: type, **fields: Any) -> Any:
    if RECORD not in fields:
        return read(config_class, **fields)
    check_wrapped("peft", ADAPTERS)
    fields, record = adapter_record.taken(fields)
    return adapter_record.with_record(read(config_class, **fields), record)


# Making an adapter


def inject(method: Any, tuner: Any, *args: Any, **options: Any) -> Any:
    given = by_name(method, tuner, *args, **options)
    name, saved = given["adapter_name"], _loading.get()
    if saved is None and given.get("state_dict") is not None:  # as diffusers loads an adapter
        places = [place for each in curves_in(given["model"]).values() for place in each]
        own = [p.path for p in places if any(f"{p.path}." in key for key in given["state_dict"])]
        saved = record_in(tuner.peft_config[name]) or AdapterRecord(own=own)
    call = partial(method, tuner, *args, **options)
    with holding(_loading, saved):
        return _making(call, tuner, given["model"], name, tuner.peft_config)


def start(method: Any, model: Any, *args: Any, **options: Any) -> Any:
    given = by_name(method, model, *args, **options)
    name, call = given.get("adapter_name", "default"), partial(method, model, *args, **options)
    if not given.keys() >= {"model", "peft_config"}:  # PEFT will say what is wrong
        return call()
    return _making(call, model, given["model"], name, {name: given["peft_config"]})


def add(method: Any, model: Any, *args: Any, **options: Any) -> Any:
    given = by_name(method, model, *args, **options)
    name, call = given.get("adapter_name"), partial(method, model, *args, **options)
    if name is None or name == _in_hand.get() or name in model.peft_config:
        return call()
    adapters.adopt_trained_curves(model)
    configs = {**model.peft_config, name: given.get("peft_config")}
    return _making(call, model, base_of(model), name, configs)


def _making(
    call: Callable[[], Any], model: Any, base: Any, name: str, configs: dict[str, Any]
) -> Any:
    """A saved adapter gets the curves that it was saved with. A new one gets those of the patch."""
    if name == _in_hand.get() or not isinstance(base, nn.Module):
        return call()
    base, config = base_of(base), configs[name]
    saved, noted = _loading.get(), record_in(config)
    if saved is None and noted is not None and not noted.is_applied:
        saved = noted
    if not (noted or new_activations(base) or curves_in(base) or (saved and saved.recipes)):
        return call()
    check_wrapped("peft", ADAPTERS)
    if config.is_adaption_prompt and len(configs) > 1 and curves_in(base):
        raise ValueError("PEFT cannot switch curves between adaption prompts: give each a model")
    if len(configs) == 1:
        adapters.note_frozen_curves(base)
    if saved is not None:
        adapter_record.apply_record(base, saved, has_others=len(configs) > 1)
    holders = [module for module in base.modules() if is_adapted(module)]
    trained = {p: p.requires_grad for holder in holders for p in holder.parameters()}
    with holding(_in_hand, name):
        result = call()
    for parameter, trains in trained.items():  # PEFT gives them all the new adapter's mode.
        parameter.requires_grad_(trains)
    curves = at_paths(curves_in(base), own_paths(config) if saved is None else saved.own)
    # A config that was copied from another adapter's, as for a reference, has just its curves.
    if saved is None and (noted is None or len(configs) == 1):
        curves |= adapters.added_by_patch(base) | adapters.copied_by_peft(base, name)
    model.peft_config[name] = adapter_record.with_record(model.peft_config[name], AdapterRecord())
    adapters.give(model, name, curves)
    return result


def add_weighted(method: Any, tuner: Any, *args: Any, **options: Any) -> Any:
    given = by_name(method, tuner, *args, **options)
    name, base = given.get("adapter_name"), base_of(tuner)
    if name is None or name in tuner.peft_config or not new_activations(base):
        return method(tuner, *args, **options)
    with adapters.holders_hidden(tuner), holding(_in_hand, name):
        result = method(tuner, *args, **options)
    weights = list(zip(given["adapters"], given["weights"], strict=False))
    adapters.add_weighted(tuner, name, weights)
    return result


@contextmanager
def disable(method: Any, model: Any) -> Iterator[None]:
    config = model.peft_config[model.active_adapter]
    is_a_prompt = config.is_prompt_learning or config.is_adaption_prompt
    places = at_paths(curves_in(base_of(model)), own_paths(config)) if is_a_prompt else {}
    held = [place.held for each in places.values() for place in each]
    enabled = [each for each in held if is_adapted(each) and not each.disable_adapters]
    with method(model):
        try:
            for holder in enabled:
                holder.enable_adapters(False)
            yield
        finally:
            for holder in enabled:
                holder.enable_adapters(True)


# Loading


def load_first(method: Any, model_class: type, *args: Any, **options: Any) -> Any:
    with holding(_loading, _read_record(by_name(method, model_class, *args, **options))):
        return method(model_class, *args, **options)


def load(method: Any, model: Any, *args: Any, **options: Any) -> Any:
    """For PEFT's models, and for transformers' own adapters, which have none around them."""
    given = by_name(method, model, *args, **options)
    name, saved = given.get("adapter_name") or "default", _read_record(given)
    adapters.adopt_trained_curves(model)
    resumes = name in getattr(model, "peft_config", ())
    if saved is not None and resumes:
        _prepare_to_resume(model, name, saved)
    with holding(_loading, saved):
        result = method(model, *args, **options)
    if saved is None:
        return result
    if given.get("is_trainable"):
        # An adapter of a stock model meets the patch for the first time, as a new one does.
        if not saved.recipes and (curves := adapters.added_by_patch(base_of(model))):
            adapters.give(model, name, curves)
    elif saved.own and not resumes:  # transformers makes every parameter that it loads train.
        adapters.freeze(model, name)
    return result


def _read_record(given: dict[str, Any]) -> AdapterRecord | None:
    """Of the folder that a loader was given. None if it has no config that can be read."""
    folder = given.get("model_id") or given.get("peft_model_id")
    if not isinstance(folder, str | os.PathLike):
        return None
    try:
        from peft import PeftConfig

        hub = hub_options({**given, **(given.get("adapter_kwargs") or {})})
        config = PeftConfig.from_pretrained(os.fspath(folder), **hub)
    except (ImportError, OSError, ValueError):  # The loader will say what is wrong.
        return None
    return record_in(config) or AdapterRecord()


def _prepare_to_resume(model: Any, name: str, saved: AdapterRecord) -> None:
    base = base_of(model)
    curves = curves_in(base)
    has = at_paths(curves, own_paths(model.peft_config[name]))
    if has.keys() - at_paths(curves, saved.own).keys():
        raise ValueError(
            f"the adapter {name!r} has a curve, and the saved one has none: "
            "load it under another name, or patch the model and then, in a later statement, "
            "call PeftModel.from_pretrained"
        )
    if saved.recipes:
        adapter_record.apply_record(base, saved, has_others=len(model.peft_config) > 1)
        adapters.give(model, name, at_paths(curves_in(base), saved.own))


def check_hotswap(method: Any, *args: Any, **options: Any) -> Any:
    present, new = map(record_in, list(by_name(method, *args, **options).values())[:2])
    if new and new.recipes:
        # Only transformers' `load_adapter` swaps an adapter's own curves too.
        drops_curves = new.own and _loading.get() is None
        if drops_curves or not (present and adapter_record.are_alike(present, new)):
            raise ValueError(
                "a hot swap cannot bring the activations that this adapter was trained with: "
                "use load_adapter"
            )
    return method(*args, **options)


# Saving and merging


def save(method: Any, model: Any, *args: Any, **options: Any) -> Any:
    if adapters.has_adapters(model):
        adapters.adopt_trained_curves(model)
        is_patched = bool(new_activations(base_of(model)))
        for name, config in list(model.peft_config.items()):
            if is_patched or record_in(config):
                check_wrapped("peft", ADAPTERS)
                adapters.note_in_config(model, name)
        given = by_name(method, model, *args, **options)
        if is_patched and given.get("path_initial_model_for_weight_conversion"):
            check_wrapped("peft", CONVERTING)
    return method(model, *args, **options)


def convert(method: Any, tuner: Any, *args: Any, **options: Any) -> Any:
    entries = by_name(method, tuner, *args, **options)["output_state_dict"]
    paths = [f".{place.path}." for each in curves_in(base_of(tuner)).values() for place in each]
    curves = {key: entry for key, entry in entries.items() if any(path in key for path in paths)}
    return curves | method(tuner, *args, **options)


def merge(method: Any, tuner: Any, *args: Any, **options: Any) -> Any:
    names = by_name(method, tuner, *args, **options).get("adapter_names")

    def merged(holder: Any) -> Any:
        if not names:
            return live_module(holder)
        name = holder.check_set_adapter(names)  # It refuses two that both have a curve.
        return holder.modules_to_save[name] if name else holder.original_module

    with adapters.holders_replaced(tuner, merged):
        return method(tuner, *args, **options)


def unload(method: Any, tuner: Any, *args: Any, **options: Any) -> Any:
    with adapters.holders_replaced(tuner, without_adapters):
        return method(tuner, *args, **options)
