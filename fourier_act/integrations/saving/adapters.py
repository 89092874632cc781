"""The curves of PEFT adapters. Each adapter has its own copy of a curve, in all of its places."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from fourier_act.integrations.inspection.residuals import is_residual
from fourier_act.integrations.inspection.sites import install
from fourier_act.integrations.inspection.tracing import attributes
from fourier_act.integrations.saving.adapter_record import (
    AdapterRecord,
    own_paths,
    record_for,
    with_record,
)
from fourier_act.integrations.saving.places import (
    belongs_to_base,
    new_activations,
    places_in,
    plain_path,
    without_adapters,
)
from fourier_act.integrations.saving.wrapping import check_wrapped
from fourier_act.modules.adapted import is_adapted
from fourier_act.modules.parameters import is_ours

ADAPTERS = "an adapter of a model with new activations"
_FROZEN = "_stays_frozen"  # the attribute of a curve that its user froze


class Place(NamedTuple):
    owner: nn.Module
    name: str
    path: str  # with the wrappers on the way, as PEFT names it

    @property
    def held(self) -> Any:
        return getattr(self.owner, self.name)


Curves = dict[nn.Module, list[Place]]
Holders = dict[Place, nn.Module]


def has_adapters(model: Any) -> bool:
    """Whether it is a PEFT model, or a transformers model with adapters of its own."""
    return _is_peft_model(model) or bool(vars(model).get("_hf_peft_config_loaded"))


def _is_peft_model(model: Any) -> bool:
    """A user's own class may have a `get_base_model` too."""
    kinds = (kind for kind in type(model).__mro__ if kind.__module__.startswith("peft."))
    return any("get_base_model" in vars(kind) for kind in kinds)


def base_of(model: Any) -> Any:
    """The model that a PEFT model, or the tuner in one, adapts."""
    if _is_peft_model(model):
        is_known = model.active_adapter in model.peft_config  # not once all are deleted
        return base_of(model.get_base_model() if is_known else model.base_model)
    is_a_tuner = type(model).__module__.startswith("peft.") and hasattr(model, "model")
    return base_of(model.model) if is_a_tuner else model


def active_adapters(model: Any) -> list[str]:
    active = model.active_adapters
    return list(active() if callable(active) else active)


def curves_in(base: nn.Module) -> Curves:
    """The base model's activations that have parameters, whether or not PEFT has wrapped them."""
    curves: Curves = {}
    new, prefixes = new_activations(base), {each: path for path, each in base.named_modules()}
    for _, owner in places_in(base):
        for name, held in attributes(owner):
            curve = without_adapters(held)
            is_new = is_ours(curve) or (isinstance(curve, nn.Module) and curve in new)
            if is_new and list(curve.parameters()):
                path = f"{prefixes[owner]}.{name}".lstrip(".")
                curves.setdefault(curve, []).append(Place(owner, name, path))
    return curves


def at_paths(curves: Curves, paths: Collection[str]) -> Curves:
    wanted = set(map(plain_path, paths))
    return _those(curves, lambda _, place: plain_path(place.path) in wanted)


def added_by_patch(base: nn.Module) -> Curves:
    """The curves that every new adapter trains."""
    new = new_activations(base)
    return _those(
        curves_in(base),
        lambda curve, place: (
            curve in new
            and bool(_learned(curve))
            and not belongs_to_base(place.owner, place.name)
            and (is_adapted(place.held) or not vars(curve).get(_FROZEN))
        ),
    )


def copied_by_peft(base: nn.Module, adapter: str) -> Curves:
    """Those that the config's `modules_to_save` names. PEFT would untie them."""
    return _those(curves_in(base), lambda _, place: adapter in _copies(place))


def note_frozen_curves(base: nn.Module) -> None:
    """Before PEFT freezes everything. A model that is frozen whole says nothing of its curves."""
    if any(each.requires_grad for each in base.parameters()):
        for curve, places in curves_in(base).items():
            if not any(is_adapted(place.held) for place in places):
                vars(curve)[_FROZEN] = not _trains(curve)


def _those(curves: Curves, test: Callable[[nn.Module, Place], bool]) -> Curves:
    return {c: places for c, places in curves.items() if any(test(c, each) for each in places)}


def _learned(curve: nn.Module) -> list[nn.Parameter]:
    """A series may be frozen on a base that has parameters."""
    return list(curve.parameters(recurse=not is_residual(curve)))


def _trains(curve: nn.Module) -> bool:
    return any(each.requires_grad for each in _learned(curve))


def _copies(place: Place) -> Any:
    return place.held.modules_to_save if is_adapted(place.held) else {}


def give(model: Any, adapter: str, curves: Curves) -> None:
    """Give the adapter a copy of each curve, unless it has one. `model` may be a tuner."""
    had = at_paths(curves, own_paths(model.peft_config[adapter]))
    kept = _those(had, lambda _, place: adapter in _copies(place))
    wanted = {curve: places for curve, places in curves.items() if curve not in kept}
    # In one copy, curves that share a series or a base go on sharing it.
    _hold(model, adapter, wanted, dict(zip(wanted, copy.deepcopy(list(wanted)), strict=True)))


def freeze(model: Any, adapter: str) -> None:
    for places in curves_in(base_of(model)).values():
        for copies in map(_copies, places):
            if adapter in copies:
                copies[adapter].requires_grad_(False)


def adopt_trained_curves(model: Any) -> None:
    """Give the active adapter each new curve that trains outside it, and would not be saved."""
    if not has_adapters(model) or not (new := new_activations(base := base_of(model))):
        return
    copied = _copied_whole(base)
    strays = {
        curve: places
        for curve, places in curves_in(base).items()
        if curve in new
        and _trains(curve)
        and not any(is_adapted(place.held) or place.owner in copied for place in places)
    }
    if not strays:
        return
    # The adapter gets the curve itself, which an optimiser may hold.
    own = dict(zip(copy.deepcopy(list(strays)), strays, strict=True))
    originals = {original: strays[curve] for original, curve in own.items()}
    _install({place: original for original, places in originals.items() for place in places})
    _hold(model, active_adapters(model)[0], originals, own)
    for curve in strays:
        curve.requires_grad_(True)


def _hold(model: Any, adapter: str, curves: Curves, own: dict[nn.Module, nn.Module]) -> None:
    from fourier_act.integrations.saving.holder import CurveHolder

    check_wrapped("peft", ADAPTERS)
    base, config = base_of(model), model.peft_config[adapter]
    copied, active = _copied_whole(base), active_adapters(model)
    for curve in own.values():
        curve.requires_grad_(False)
    for original, places in curves.items():
        for place in places:
            if wrapper := copied.get(place.owner):
                _put_in_copy(wrapper, adapter, place, own[original])
                continue
            if not is_adapted(holder := place.held):
                holder = CurveHolder(original, adapter)  # type: ignore[no-untyped-call]
                install(place.owner, place.name, holder)
            holder.__class__ = CurveHolder  # PEFT may have made it
            holder.update(adapter)
            holder.modules_to_save[adapter] = own[original].train(place.owner.training)
            holder.enable_adapters(True)
            if adapter in active:
                holder.set_adapter(adapter, inference_mode=config.inference_mode)
            elif adapter in holder.active_adapters:
                holder.set_adapter([])
                own[original].requires_grad_(False)
    paths = [place.path for places in curves.values() for place in places]
    note_in_config(model, adapter, [*own_paths(config), *paths])


def _copied_whole(base: nn.Module) -> dict[nn.Module, Any]:
    """For each module of a part that `modules_to_save` names, such as a block, PEFT's wrapper."""
    wrappers = filter(is_adapted, base.modules())
    return {each: wrapper for wrapper in wrappers for each in without_adapters(wrapper).modules()}


def _put_in_copy(wrapper: Any, adapter: str, place: Place, curve: nn.Module) -> None:
    if adapter in wrapper.modules_to_save:
        path = next(p for p, each in wrapper.original_module.named_modules() if each is place.owner)
        owner = wrapper.modules_to_save[adapter].get_submodule(path)
        trains = _trains(getattr(owner, place.name))
        install(owner, place.name, curve.requires_grad_(trains or _trains(curve)))


def note_in_config(model: Any, adapter: str, own: Sequence[str] | None = None) -> None:
    """Make the adapter's config say what the base model holds now, and which curves are its own."""
    config = model.peft_config[adapter]
    record = record_for(base_of(model), own_paths(config) if own is None else own)
    model.peft_config[adapter] = with_record(config, record)


def _with_record(config: Any, recipes: list[dict[str, Any]]) -> Any:
    """A config that release 0.2 pickled has this as its `to_dict`."""
    return with_record(config, AdapterRecord(recipes, own_paths(config))).to_dict()


@contextmanager
def holders_replaced(model: Any, instead: Callable[[Any], nn.Module]) -> Iterator[Holders]:
    """PEFT then sees plain activations. The holders come back if that ends in an error."""
    places = [place for each in curves_in(base_of(model)).values() for place in each]
    holders = {place: place.held for place in places if is_adapted(place.held)}
    _install({place: instead(holder) for place, holder in holders.items()})
    try:
        yield holders
    except BaseException:
        _install(holders)
        raise


@contextmanager
def holders_hidden(model: Any) -> Iterator[None]:
    with holders_replaced(model, without_adapters) as holders:
        yield
    _install(holders)


def _install(modules: Holders) -> None:
    for place, module in modules.items():
        install(place.owner, place.name, module)


@torch.no_grad()
def add_weighted(model: Any, adapter: str, weights: Sequence[tuple[str, float]]) -> None:
    """As with LoRA's matrices, what is weighted is each adapter's change to the base model."""
    paths = [path for name, _ in weights for path in own_paths(model.peft_config[name])]
    curves = at_paths(curves_in(base_of(model)), paths)
    give(model, adapter, curves)
    for original, places in curves.items():
        copies: Any = next(filter(None, map(_copies, places)), {})
        for key, start in original.named_parameters() if copies else ():
            changes = (
                weight * (copies[name].get_parameter(key) - start)
                for name, weight in weights
                if name in copies
            )
            copies[adapter].get_parameter(key).copy_(start + sum(changes))
