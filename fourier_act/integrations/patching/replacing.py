"""`patch` with an activation named: a new function in the feed-forward blocks."""

import warnings
from collections import Counter

import torch
from torch import nn

from fourier_act.integrations.distributed import CheckFirstForward, check_not_distributed
from fourier_act.integrations.fusion.planning import obstacle_to_replacing_a_call
from fourier_act.integrations.inspection.residuals import owner_of_state
from fourier_act.integrations.inspection.roles import Role, find_roles
from fourier_act.integrations.inspection.sites import Site, placement
from fourier_act.integrations.patching.building import Wanted, build_activations
from fourier_act.integrations.patching.choice import Choice
from fourier_act.integrations.patching.report import (
    HOOKED,
    OVERWRITTEN,
    Finding,
    PatchReport,
    fusion_note,
    label,
    nothing_to_patch,
)
from fourier_act.integrations.saving.adapters import adopt_trained_curves
from fourier_act.integrations.saving.places import Replacement
from fourier_act.modules.parameters import is_adapted


def replace_activations(
    choice: Choice, wanted: Wanted, share: bool, residual: bool, recompute: bool, dry_run: bool
) -> PatchReport:
    model, roles = choice.model, find_roles(choice.model, choice.sites)
    reasons = {
        site: choice.reason_to_leave(site) or ("" if choice.insists_on(site) else role.reason)
        for site, role in roles.items()
    }
    obstacles = {site: _obstacle(site, roles[site]) for site in roles if not reasons[site]}
    chosen = {site: roles[site] for site, obstacle in obstacles.items() if not obstacle}
    with torch.random.fork_rng([], enabled=dry_run):
        left = [site for site in roles if site not in chosen]
        built = build_activations(chosen, left, wanted, share, residual) if chosen else {}
    modules = {site: module for site, (module, _) in built.items()}
    replacement = Replacement(model, modules, recompute)
    new = {site: module for site, module in modules.items() if module is not site.layer}

    report, uses = PatchReport(), Counter(map(owner_of_state, modules.values()))
    for site in roles:
        if site in new or site in replacement.plan.changed:
            module, start = built[site]
            fused = fusion_note(replacement.plan.homes.get(site))
            shared = ", shared" if uses[owner_of_state(module)] > 1 else ""
            outcome = label(module) + shared + fused + start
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
    adopt_trained_curves(model)
    learning = [site for site, module in new.items() if list(module.parameters())]
    if learning and torch.distributed.is_available() and torch.distributed.is_initialized():
        CheckFirstForward(learning[0].modules)
    return report


def _obstacle(site: Site, role: Role) -> str:
    if site.hooked:
        return HOOKED
    if role.overwritten and not site.traits.inplace:
        return OVERWRITTEN
    if site.traits.inplace and role.overwrites:
        return "the model counts on it to work in place"
    return obstacle_to_replacing_a_call(site) if site.inline else ""


def _check_in_time(model: nn.Module, new: dict[Site, nn.Module]) -> None:
    if any(list(module.parameters()) for module in new.values()):
        check_not_distributed(model)
    for site in new:
        if is_adapted(getattr(site.owner, site.name, None)):
            raise ValueError(
                f"{site.path} is part of a PEFT adapter, which has a curve of its own: "
                "call merge_and_unload() or unload(), and patch the model that it returns"
            )
