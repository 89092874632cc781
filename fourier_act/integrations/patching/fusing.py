"""`patch` with no activation named: the same function, from the same modules, in less memory."""

from torch import nn

from fourier_act.integrations.fusion.analysis import (
    KEEP_THEIR_OUTPUT,
    Request,
    calls_a_block,
    exact_traces,
    has_a_kernel,
)
from fourier_act.integrations.fusion.equivalents import Equivalent, Known
from fourier_act.integrations.fusion.methods import obstacle_to_fusing
from fourier_act.integrations.fusion.planning import FusionPlan
from fourier_act.integrations.inspection.roles import find_roles
from fourier_act.integrations.inspection.sites import Site
from fourier_act.integrations.inspection.traits import examined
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
from fourier_act.modules.fuse import CannotFuse, Fused, examine
from fourier_act.modules.start import mark_as_activation


def fuse_mlps(choice: Choice, recompute: bool, dry_run: bool) -> PatchReport:
    report = PatchReport()
    if not choice.sites:
        raise nothing_to_patch(choice.model, report)
    reasons = {
        site: choice.reason_to_leave(site) or (HOOKED if site.hooked else "")
        for site in choice.sites
    }
    for site in (site for site, reason in reasons.items() if not reason):
        site.traits = examined(site.layer, site.traits)
    requests = {
        site: Request(site.layer, site.traits, recompute, choice.insists_on(site))
        for site, reason in reasons.items()
        if not reason
    }
    plan = FusionPlan(requests)
    if overwritten := _overwritten(choice.model, plan):
        reasons |= dict.fromkeys(overwritten, OVERWRITTEN)
        plan = FusionPlan({site: each for site, each in requests.items() if not reasons[site]})
    for site, reason in reasons.items():
        if site in plan.changed:
            home = plan.homes.get(site)
            equivalent = home.mlp.equivalent if home else plan.equivalents[site]
            now = _label(equivalent, site) + fusion_note(home)
            report.replaced.append(Finding(site.path, label(site.layer), now))
        else:
            reason = reason or _reason_to_leave(site, site in {*plan.homes, *plan.equivalents})
            report.left.append(Finding(site.path, label(site.layer), reason))
    if not dry_run:
        plan.apply()
        for site in plan.changed:
            if site.traits.traced:
                mark_as_activation(site.layer)
    return report


def _overwritten(model: nn.Module, plan: FusionPlan) -> list[Site]:
    """After a fused projection, nothing else can reach an activation's input."""
    private = {site for site, home in plan.homes.items() if home.is_block and home.mlp.first}
    roles = find_roles(model, list(plan.changed - private))
    return [site for site, role in roles.items() if role.overwritten]


def _label(equivalent: Equivalent | None, site: Site) -> str:
    if isinstance(equivalent, Known):
        return label(equivalent.ours)
    return "one kernel" if equivalent else label(site.layer)


def _reason_to_leave(site: Site, is_fused: bool) -> str:
    if is_fused or calls_a_block(site.owner) or isinstance(site.layer, Fused):
        return "it is fused already"
    if not has_a_kernel(site.layer, site.traits):
        return "no kernel computes it" + _refusal(site.layer)
    if obstacle := obstacle_to_fusing(site.owner, "forward"):
        return obstacle
    if site.traits.formula and site.traits.formula.name in KEEP_THEIR_OUTPUT:
        return "it keeps only its output, so fusing would save nothing here"
    if not exact_traces(site.owner, "forward"):
        return "its module does more than a trace can show, and no Linear reads its result directly"
    return "no projection was seen to be the only reader of its result"


def _refusal(layer: object) -> str:
    try:
        is_in_place = isinstance(layer, nn.Module) and examine(layer).inplace
        return ", as it works in place" if is_in_place else ""
    except CannotFuse as refusal:
        return f", as {refusal.reason}"
