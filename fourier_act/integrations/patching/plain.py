"""`patch` with no activation named: the same function, from the same modules, in less memory."""

from fourier_act.integrations.methods.equivalents import Known, Traced
from fourier_act.integrations.methods.planning import treat
from fourier_act.integrations.patching.choice import Choice
from fourier_act.integrations.patching.report import (
    HOOKED,
    PatchReport,
    finding,
    label,
    nothing_to_patch,
    recompute_note,
    treatment_note,
)
from fourier_act.modules.start import mark_as_activation


def fuse_mlps(choice: Choice, recompute: bool | None) -> PatchReport:
    report = PatchReport(verb="Fused")
    if not choice.sites:
        raise nothing_to_patch(choice.model, report)
    reasons = {
        site: choice.reason_to_leave(site) or (HOOKED if site.hooked else "")
        for site in choice.sites
    }
    chosen = [site for site, reason in reasons.items() if not reason]
    treatments = treat(choice.model, chosen, recompute, list(filter(choice.insists_on, chosen)))
    for site, reason in reasons.items():
        if reason:
            report.left.append(finding(site, reason))
            continue
        treatment = treatments[site]
        missed = recompute_note(treatment) if recompute else ""
        if treatment.no_gain or not treatment.is_new:
            report.left.append(finding(site, (treatment.no_gain or "it is fused already") + missed))
            continue
        equivalent = treatment.equivalent if treatment.block or treatment.is_kernel else None
        now = label(equivalent.ours if isinstance(equivalent, Known) else site.layer)
        if isinstance(equivalent, Traced):
            now = "one kernel"
            mark_as_activation(site.layer)
        report.replaced.append(finding(site, now + treatment_note(treatment) + missed))
    return report
