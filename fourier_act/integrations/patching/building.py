"""The module that each chosen place gets: shared or its own, new or going on from what is there."""

import copy
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from fourier_act.config.selection import Selection
from fourier_act.integrations.inspection.residuals import as_module, is_residual, owner_of_state
from fourier_act.integrations.inspection.roles import Role
from fourier_act.integrations.inspection.sites import Site, placement
from fourier_act.integrations.inspection.traits import formula_of, has_settings, known_formula
from fourier_act.integrations.patching.starts import continued, fresh
from fourier_act.modules import bases
from fourier_act.modules.base import same_values
from fourier_act.modules.fourier import FourierActivation
from fourier_act.modules.lookup import ENTRIES, takes_channels
from fourier_act.modules.parameters import is_ours

Wanted = Selection | nn.Module
Built = dict[Site, tuple[nn.Module, str]]  # each new activation, and a note on how it starts

# For each block's copy of a given module or of its series, that module.
_originals: "WeakKeyDictionary[object, nn.Module]" = WeakKeyDictionary()


def build_activations(
    roles: dict[Site, Role], left: list[Site], wanted: Wanted, share: bool, residual: bool
) -> Built:
    """For the sites that have these roles. The sites that are `left` keep what they have."""
    taken = [owner_of_state(site.layer) for site in left]
    if residual and is_residual(wanted):
        return _on_bases(_given_series(roles, wanted, share), None)
    if isinstance(wanted, nn.Module):
        return _given(list(roles), wanted, share)
    name = wanted.name
    arguments = {ENTRIES[name].keys[key]: value for key, value in wanted.keys.items()}
    if name == "fourier":
        starts_again = isinstance(arguments.get("init"), str)
        goes_on = any(is_residual(site.layer) for site in roles) and not starts_again
        if residual or goes_on or "base" in arguments:
            return _residual(roles, arguments, share, taken)
    return _named(roles, name, arguments, share, taken)


def _given(sites: list[Site], given: nn.Module, share: bool) -> Built:
    if share:
        _check_one_device(sites)
        return dict.fromkeys(sites, (given, ""))
    built: Built = {}
    for site in sites:
        new = site.layer
        is_a_copy = isinstance(new, nn.Module) and _originals.get(new) is given
        if not is_a_copy or _is_taken(new, built):
            new = copy.deepcopy(new if is_a_copy else given).to(placement(site.modules).device)
            _originals[new] = given
        built[site] = new, ""
    return built


def _given_series(roles: dict[Site, Role], given: FourierActivation, share: bool) -> Built:
    """A residual curve's series, without the base that it was learned on."""
    for site, role in roles.items():
        if given.channels and role.channels and role.channels[0] != given.channels:
            raise ValueError(
                f"the curve has {given.channels} channels, and {site.path} has {role.channels[0]}"
            )
    alone = given.on(nn.Identity())
    if share:
        return _given(list(roles), alone, share)
    built: Built = {}
    for site in roles:
        new = site.layer
        if not is_residual(new) or _originals.get(new.state_owner) is not given:
            new = copy.deepcopy(alone).to(placement(site.modules).device)
            _originals[new.state_owner] = given
        built[site] = new, ""
    return built


def _named(
    roles: dict[Site, Role], name: str, arguments: dict[str, Any], share: bool, taken: list[object]
) -> Built:
    named = [site for site in roles if type(site.layer) is ENTRIES[name].module]
    if share and name in ("fourier", "raf") and not takes_channels(name, arguments):
        _check_one_device(list(roles))
        # Curves that have learned different things stay apart.
        kept: dict[nn.Module, tuple[nn.Module, str]] = {}
        for old in dict.fromkeys(site.layer for site in named):
            alike = [new for other, new in kept.items() if _may_be_one(old, other)]
            kept[old] = alike[0] if alike else continued(name, arguments, old, None)
        joinable = [each for each in kept.values() if not getattr(each[0], "channels", None)]
        others = [site for site in roles if site not in named]
        if others and not joinable:
            joinable.append(fresh(name, arguments, others, None))
        return {site: kept[site.layer] if site in named else joinable[0] for site in roles}
    built: Built = {}
    for site, role in roles.items():
        new, note = (
            continued(name, arguments, site.layer, role.channels)
            if site in named
            else fresh(name, arguments, [site], role.channels)
        )
        # A curve that was shared until now goes on from what it has learned.
        is_taken = owner_of_state(new) in taken or _is_taken(new, built)
        built[site] = copy.deepcopy(new) if is_taken else new, note
    return built


def _residual(
    roles: dict[Site, Role], arguments: dict[str, Any], share: bool, taken: list[object]
) -> Built:
    """Builds the series as if nothing were under them, and then puts each on its place's base."""
    alone = {
        site.layer.state_owner: site.layer.on(nn.Identity())
        for site in roles
        if is_residual(site.layer)
    }
    bare = {site: replace(site, layer=alone.get(owner_of_state(site.layer))) for site in roles}
    options = {**arguments, "base": nn.Identity()}
    # A place that had no series must not join one that has learned: its outputs would change.
    tables = (each.coefficients for each in alone.values())
    has_learned = any(not table.is_meta and table.any() for table in tables)
    groups: dict[bool, dict[Site, Role]] = {}
    for site, role in roles.items():
        groups.setdefault(has_learned and is_residual(site.layer), {})[bare[site]] = role
    series: Built = {}
    for group in groups.values():
        series |= _named(group, "fourier", options, share, taken)
    return _on_bases({site: series[bare[site]] for site in roles}, arguments.get("base"))


def _on_bases(series: Built, name: str | None) -> Built:
    """Puts each place's series on that place's own activation, or on the named one."""
    built: Built = {}
    placed: dict[tuple[object, object], nn.Module] = {}
    for site, (curve, note) in series.items():
        assert is_residual(curve)
        base = _base_of(site, name)
        # Places with the same series and the same base get the same module.
        key = curve.state_owner, base if bases.fixed_op(base) is None else repr(base)
        if owner_of_state(site.layer) is curve.state_owner and site.layer.base is base:
            placed[key] = site.layer
        elif key not in placed:
            is_taken = is_ours(base) and any(base is other for _, other in placed)
            placed[key] = curve.on(copy.deepcopy(base) if is_taken else base)
        built[site] = placed[key], note
    return built


def _base_of(site: Site, name: str | None) -> nn.Module:
    """Our equal of the place's activation, if there is one: with the series, it is one kernel."""
    old: Any = site.layer.base if is_residual(site.layer) else as_module(site.layer)
    if name is not None:
        device, dtype = placement(site.modules)
        named = bases.build(name, device=device, dtype=dtype)
        return old if repr(named) == repr(old) else named
    formula = None if is_residual(site.layer) else known_formula(site.layer)
    # A class with no settings or state is nothing but its formula.
    if not (formula or is_residual(site.layer) or is_ours(old) or has_settings(old)):
        formula = formula_of(old)
    return formula.module() if formula else old


def _is_taken(module: nn.Module, built: Built) -> bool:
    return any(module is other for other, _ in built.values())


def _check_one_device(sites: list[Site]) -> None:
    if len(devices := {str(placement(site.modules).device) for site in sites}) > 1:
        raise ValueError(f"share must be False for blocks on several devices: {sorted(devices)}")


def _may_be_one(one: nn.Module, other: nn.Module) -> bool:
    """Each block's channels are its own, even while their curves are still equal."""
    if getattr(one, "channels", None):
        return False
    ours, theirs = one.state_dict(), other.state_dict()
    is_alike = repr(one) == repr(other) and ours.keys() == theirs.keys()
    return is_alike and all(same_values(ours[name], theirs[name]) for name in ours)
