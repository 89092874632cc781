"""`patch` with an activation named: a new function in the feed-forward blocks."""

import copy
import warnings
from collections import Counter
from weakref import WeakKeyDictionary

from torch import nn

from fourier_act.catalogue import CATALOGUE
from fourier_act.config import get_activation
from fourier_act.config.selection import Selection
from fourier_act.integrations.fusion.apply import fuse_around
from fourier_act.integrations.fusion.proof import prove
from fourier_act.integrations.inspection.roles import Role, find_roles
from fourier_act.integrations.inspection.sites import (
    Site,
    find_sites,
    install,
    leave_fast_paths,
    placement,
)
from fourier_act.integrations.patching.report import (
    HOOKED,
    Entry,
    PatchReport,
    label,
    nothing_to_patch,
)
from fourier_act.integrations.saving.recipes import recipe_of
from fourier_act.integrations.saving.record import record_activations
from fourier_act.modules.lookup import entry_for
from fourier_act.modules.rational import TARGETS

Wanted = Selection | nn.Module

# The nearest curve that a RAF can start as. Here "swish" is QuickGELU.
_RAF_STARTS = {name: name for name in TARGETS}
_RAF_STARTS |= {"gelu_tanh": "gelu", "swish": "gelu", "mish": "silu", "hardswish": "silu"}
_RAF_STARTS |= {"relu6": "relu"}
# For each block's copy of a given module, that module.
_originals: "WeakKeyDictionary[nn.Module, nn.Module]" = WeakKeyDictionary()


def replace_activations(model: nn.Module, wanted: Wanted, share: bool) -> PatchReport:
    sites = find_sites(model)
    roles = find_roles(model, sites)
    obstacles = {site: _obstacle(site, roles[site]) for site in sites if not roles[site].reason}
    chosen = {site: roles[site] for site, obstacle in obstacles.items() if not obstacle}
    # Everything that can fail comes before the first change.
    modules = (_one_for_all if share else _one_each)(chosen, wanted) if chosen else {}

    report = PatchReport()
    for site in sites:
        if modules.get(site, site.layer) is site.layer:
            reason = roles[site].reason or obstacles[site] or "it is that activation already"
            report.left.append(Entry(site.path, label(site.layer), reason))
    if not chosen:
        raise nothing_to_patch(model, report)
    if missed := [site.path for site in obstacles if site not in chosen]:
        warnings.warn(f"patch could not replace {missed}; its report says why", stacklevel=3)

    for site, module in modules.items():
        install(site.owner, site.name, module)
    leave_fast_paths(model, {site.owner for site in chosen})
    fused, uses = fuse_around(list(chosen)), Counter(modules.values())
    record_activations(set(modules.values()))
    for site, module in modules.items():
        if module is not site.layer:
            notes = ", shared" * (uses[module] > 1) + ", in a fused MLP" * (site in fused)
            report.replaced.append(Entry(site.path, label(site.layer), label(module) + notes))
    return report


def _obstacle(site: Site, role: Role) -> str:
    if site.hooked:
        return HOOKED
    if site.traits.inplace and role.discarded:
        return "the model counts on it to work in place"
    if site.inline and prove(site.owner, "forward") is None:
        return "it is a function call in a forward that cannot be rewritten; make it a submodule"
    return ""


def _one_for_all(roles: dict[Site, Role], wanted: Wanted) -> dict[Site, nn.Module]:
    if len(devices := {str(placement(site.modules).device) for site in roles}) > 1:
        raise ValueError(f"share must be False for blocks on several devices: {sorted(devices)}")
    if isinstance(wanted, nn.Module):
        return dict.fromkeys(roles, wanted.to(devices.pop()))
    fresh = _built(wanted, list(roles), None)
    kept = {site: site.layer for site in roles if _is_built_like(site.layer, fresh, wanted)}
    shared = next(iter(kept.values()), fresh)
    return {site: kept.get(site, shared) for site in roles}


def _one_each(roles: dict[Site, Role], wanted: Wanted) -> dict[Site, nn.Module]:
    modules: dict[Site, nn.Module] = {}
    for site, role in roles.items():
        old = site.layer
        if isinstance(wanted, nn.Module):
            new = copy.deepcopy(wanted).to(placement(site.modules).device)
            _originals[new] = wanted
            keep = isinstance(old, nn.Module) and _originals.get(old) is wanted
        else:
            new = _built(wanted, [site], role.channels)
            keep = _is_built_like(old, new, wanted)
        if keep:  # A curve that was shared until now goes on from what it has learned.
            new = copy.deepcopy(old) if old in modules.values() else old
        modules[site] = new
    return modules


def _is_built_like(old: object, new: nn.Module, wanted: Selection) -> bool:
    """If so it stays: a second patch must not throw away what has been learned since the first."""
    if not isinstance(old, nn.Module) or type(old) is not type(new):
        return False
    was, now = (recipe_of(module)["arguments"] for module in (old, new))
    arguments = entry_for(wanted.name).keys
    return all(was[arguments[key]] == now[arguments[key]] for key in wanted.keys)


def _built(wanted: Selection, sites: list[Site], channels: tuple[int, int] | None) -> nn.Module:
    name, path = wanted.name, sites[0].path
    width, axis = channels or (None, -1)
    if name == "maxout" and (width is None or axis != -1):
        raise ValueError(f"maxout needs a known width on the last axis; {path} has none")
    if name in CATALOGUE and CATALOGUE[name].centering and axis != -1:
        raise ValueError(f"{name} needs its channels on the last axis; {path} has not")
    device, dtype = placement(sites[0].modules)
    keys = {**_start(name, sites), **wanted.keys}
    return get_activation(name, width, axis=axis, device=device, dtype=dtype, **keys)


def _start(name: str, sites: list[Site]) -> dict[str, str]:
    """The key that makes the new curve start as a fit to the commonest of the old ones."""
    formulas = Counter(site.traits.formula.name for site in sites if site.traits.formula)
    old = formulas.most_common(1)[0][0] if formulas else None
    if name == "fourier" and old:
        return {"fourier_init": "gelu" if old == "swish" else old}
    return {"raf_approx_func": _RAF_STARTS[old]} if name == "raf" and old in _RAF_STARTS else {}
