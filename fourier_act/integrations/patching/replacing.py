"""`patch` with an activation named: a new function in the feed-forward blocks."""

import warnings
from collections import Counter

import torch
from torch import nn

from fourier_act.integrations.distributed import CheckFirstForward, check_not_distributed
from fourier_act.integrations.inspection.residuals import owner_of_state
from fourier_act.integrations.inspection.roles import Role, find_roles
from fourier_act.integrations.inspection.sites import Site, method_with_calls, placement
from fourier_act.integrations.methods.patched import obstacle_to_patching
from fourier_act.integrations.methods.planning import OVERWRITTEN, calls_a_block
from fourier_act.integrations.methods.rewriting import UNSEEN, obstacle_to_rewriting
from fourier_act.integrations.patching.building import Wanted, build_activations
from fourier_act.integrations.patching.choice import Choice
from fourier_act.integrations.patching.report import (
    HOOKED,
    Finding,
    PatchReport,
    finding,
    label,
    nothing_to_patch,
    recompute_note,
    treatment_note,
)
from fourier_act.integrations.saving.adapters import adopt_trained_curves
from fourier_act.integrations.saving.places import put_in, replace_and_note
from fourier_act.modules.adapted import is_adapted


def replace_activations(
    choice: Choice,
    wanted: Wanted,
    share: bool,
    residual: bool,
    recompute: bool | None,
    dry_run: bool,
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
    new = {site: module for site, module in modules.items() if module is not site.layer}
    left_out = {site: finding(site, reasons[site] or obstacles[site]) for site in left}

    # Everything that can fail comes before the first change.
    if not chosen and not (dry_run and roles):
        raise nothing_to_patch(model, PatchReport(left=list(left_out.values())))
    if dry_run:  # The model is a twin, but a module that the user gave is that module.
        modes = {each: each.training for module in new.values() for each in module.modules()}
        treatments = put_in(model, modules, recompute)
        for module, mode in modes.items():
            module.training = mode
    else:
        _check_in_time(model, new)
        if missed := [site.path for site in obstacles if site not in chosen]:
            warnings.warn(f"patch could not replace {missed}; its report says why", stacklevel=3)
        if isinstance(wanted, nn.Module) and share:
            wanted.to(placement(next(iter(chosen)).modules).device)
        treatments = replace_and_note(model, modules, recompute)
        adopt_trained_curves(model)
        _check_at_first_forward(new)

    report, uses = PatchReport(), Counter(map(owner_of_state, modules.values()))
    for site in roles:
        if site in left_out:
            report.left.append(left_out[site])
            continue
        (module, start), treatment = built[site], treatments[site]
        note = recompute_note(treatment) if recompute else ""
        if site in new or treatment.is_new:
            shared = ", shared" if uses[owner_of_state(module)] > 1 else ""
            outcome = label(module) + shared + treatment_note(treatment) + start + note
            report.replaced.append(Finding(site.path, label(site.layer), outcome))
        else:
            report.left.append(finding(site, "it is that activation already" + note))
    return report


def _obstacle(site: Site, role: Role) -> str:
    if site.hooked:
        return HOOKED
    if role.takes_more:
        return "the model gives it more than one tensor"
    if role.input_is_overwritten and not site.traits.inplace:
        return OVERWRITTEN
    if site.traits.inplace and role.input_is_read_again:
        return "the model counts on it to work in place"
    if not site.inline:
        return ""
    if obstacle := obstacle_to_patching(site.owner, str(method_with_calls(site.owner))):
        return obstacle
    return UNSEEN if calls_a_block(site.owner) else obstacle_to_rewriting(site)


def _check_at_first_forward(new: dict[Site, nn.Module]) -> None:
    learning = [site for site, module in new.items() if list(module.parameters())]
    if learning and torch.distributed.is_available() and torch.distributed.is_initialized():
        CheckFirstForward(learning[0].modules)


def _check_in_time(model: nn.Module, new: dict[Site, nn.Module]) -> None:
    if any(list(module.parameters()) for module in new.values()):
        check_not_distributed(model)
    for site in new:
        if is_adapted(getattr(site.owner, site.name, None)):
            raise ValueError(
                f"{site.path} is part of a PEFT adapter, which has a curve of its own: "
                "call merge_and_unload() or unload(), and patch the model that it returns"
            )
