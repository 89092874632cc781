"""`patch` with an activation named: a new function in the feed-forward blocks."""

import copy
import warnings
from collections import Counter
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fourier_act.catalogue import CATALOGUE
from fourier_act.config.selection import Selection
from fourier_act.integrations.distributed import CheckFirstForward, check_not_distributed
from fourier_act.integrations.fusion.planning import obstacle_to_redirecting
from fourier_act.integrations.inspection.roles import Role, find_roles
from fourier_act.integrations.inspection.sites import Site, placement
from fourier_act.integrations.patching.choice import Choice
from fourier_act.integrations.patching.report import (
    HOOKED,
    Finding,
    PatchReport,
    fusion_note,
    label,
    nothing_to_patch,
)
from fourier_act.integrations.patching.starts import continued, fresh
from fourier_act.integrations.saving.adapters import adopt_trained_curves
from fourier_act.integrations.saving.places import Replacement
from fourier_act.integrations.saving.record import watch_configs
from fourier_act.modules.base import same_values
from fourier_act.modules.lookup import ENTRIES
from fourier_act.modules.parameters import is_adapted

Wanted = Selection | nn.Module
Built = dict[Site, tuple[nn.Module, str]]  # each new activation, and a note on how it starts

# For each block's copy of a given module, that module.
_originals: "WeakKeyDictionary[nn.Module, nn.Module]" = WeakKeyDictionary()


def replace_activations(
    choice: Choice, wanted: Wanted, share: bool, recompute: bool, dry_run: bool
) -> PatchReport:
    model, roles = choice.model, find_roles(choice.model, choice.sites)
    reasons = {
        site: choice.reason_to_leave(site) or ("" if choice.insists_on(site) else role.reason)
        for site, role in roles.items()
    }
    obstacles = {site: _obstacle(site, roles[site]) for site in roles if not reasons[site]}
    chosen = {site: roles[site] for site, obstacle in obstacles.items() if not obstacle}
    with torch.random.fork_rng([], enabled=dry_run):
        built = (_one_for_all if share else _one_each)(chosen, wanted) if chosen else {}
    modules = {site: module for site, (module, _) in built.items()}
    replacement = Replacement(model, modules, recompute)
    new = {site: module for site, module in modules.items() if module is not site.layer}

    report, uses = PatchReport(), Counter(modules.values())
    for site in roles:
        if site in new or site in replacement.plan.changed:
            module, start = built[site]
            fused = (
                fusion_note(*replacement.plan.mlps[site]) if site in replacement.plan.mlps else ""
            )
            outcome = label(module) + ", shared" * (uses[module] > 1) + fused + start
            report.replaced.append(Finding(site.path, label(site.layer), outcome))
        else:
            reason = reasons[site] or obstacles[site] or "it is that activation already"
            report.left.append(Finding(site.path, label(site.layer), reason))
    if dry_run and roles:
        return report

    # Everything that can fail comes before the first change.
    if not chosen:
        raise nothing_to_patch(model, report)
    _check_in_time(model, new)
    if missed := [site.path for site in obstacles if site not in chosen]:
        warnings.warn(f"patch could not replace {missed}; its report says why", stacklevel=3)
    if isinstance(wanted, nn.Module) and share:
        wanted.to(placement(next(iter(chosen)).modules).device)
    replacement.apply()
    watch_configs(model)
    adopt_trained_curves(model)
    learning = [site for site, module in new.items() if list(module.parameters())]
    if learning and torch.distributed.is_available() and torch.distributed.is_initialized():
        CheckFirstForward(learning[0].modules)
    return report


def _obstacle(site: Site, role: Role) -> str:
    if site.hooked:
        return HOOKED
    if site.traits.inplace and role.overwrites:
        return "the model counts on it to work in place"
    return obstacle_to_redirecting(site) if site.inline else ""


def _check_in_time(model: nn.Module, new: dict[Site, nn.Module]) -> None:
    if any(list(module.parameters()) for module in new.values()):
        check_not_distributed(model)
    for site in new:
        if is_adapted(getattr(site.owner, site.name, None)):
            raise ValueError(
                f"{site.path} is part of a PEFT adapter, which has a curve of its own: "
                "call merge_and_unload() or unload(), and patch the model that it returns"
            )


def _one_for_all(roles: dict[Site, Role], wanted: Wanted) -> Built:
    if len(devices := {str(placement(site.modules).device) for site in roles}) > 1:
        raise ValueError(f"share must be False for blocks on several devices: {sorted(devices)}")
    if isinstance(wanted, nn.Module):
        return dict.fromkeys(roles, (wanted, ""))
    # Curves that have learned different things stay apart.
    kept: dict[nn.Module, tuple[nn.Module, str]] = {}
    for old in dict.fromkeys(site.layer for site in roles if _is_named(site, wanted)):
        alike = [new for other, new in kept.items() if _are_equal(old, other)]
        kept[old] = alike[0] if alike else continued(wanted.name, _arguments(wanted), old)
    shared = next(iter(kept.values()), None) or _fresh(wanted, list(roles), None)
    return {site: kept.get(site.layer, shared) for site in roles}


def _one_each(roles: dict[Site, Role], wanted: Wanted) -> Built:
    built: Built = {}
    for site, role in roles.items():
        if not isinstance(wanted, nn.Module):
            is_there = _is_named(site, wanted)
            new, note = (
                continued(wanted.name, _arguments(wanted), site.layer)
                if is_there
                else _fresh(wanted, [site], role.channels)
            )
        elif isinstance(site.layer, nn.Module) and _originals.get(site.layer) is wanted:
            new, note = site.layer, ""
        else:
            new, note = copy.deepcopy(wanted).to(placement(site.modules).device), ""
            _originals[new] = wanted
        # A curve that was shared until now goes on from what it has learned.
        is_taken = any(new is module for module, _ in built.values())
        built[site] = copy.deepcopy(new) if is_taken else new, note
    return built


def _are_equal(one: nn.Module, other: nn.Module) -> bool:
    ours, theirs = one.state_dict(), other.state_dict()
    is_alike = repr(one) == repr(other) and ours.keys() == theirs.keys()
    return is_alike and all(same_values(ours[name], theirs[name]) for name in ours)


def _is_named(site: Site, wanted: Selection) -> bool:
    return type(site.layer) is ENTRIES[wanted.name].module


def _arguments(wanted: Selection) -> dict[str, object]:
    return {ENTRIES[wanted.name].keys[key]: value for key, value in wanted.keys.items()}


def _fresh(
    wanted: Selection, sites: list[Site], channels: tuple[int, int] | None
) -> tuple[nn.Module, str]:
    name, path = wanted.name, sites[0].path
    width, axis = channels or (None, -1)
    if name == "maxout" and (width is None or axis != -1):
        raise ValueError(f"maxout needs a known width on the last axis; {path} has none")
    if name in CATALOGUE and CATALOGUE[name].centering and axis != -1:
        raise ValueError(f"{name} needs its channels on the last axis; {path} has not")
    return fresh(name, _arguments(wanted), sites, channels)
