"""What `patch` did."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from fourier_act.integrations.inspection.projections import is_linear_convolution
from fourier_act.integrations.inspection.residuals import is_residual
from fourier_act.integrations.inspection.sites import Site, path_of
from fourier_act.integrations.inspection.traits import name_of
from fourier_act.integrations.methods.planning import Treatment
from fourier_act.integrations.methods.reading import find
from fourier_act.modules.adapted import is_adapted, live_module
from fourier_act.modules.layers import is_fusable, is_intercepted
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.projections import Projection, projection_of
from fourier_act.modules.recompute import can_replay

HOOKED = "it has hooks, which a replacement would not run"


class Finding(NamedTuple):
    path: str
    found: str
    outcome: str  # what replaced it, or why it was left


@dataclass(repr=False)
class PatchReport:
    """Each activation of the model is in one of the two lists. Print it for a summary.

    After a patch that named no activation, `replaced` holds those that it fused, which stay.
    """

    replaced: list[Finding] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)
    verb: str = "Replaced"

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"{self.verb} {len(self.replaced)}:" if self.replaced else f"{self.verb} nothing.",
                *_lines(self.replaced, " -> "),
                *([f"Left {len(self.left)}:"] if self.left else []),
                *_lines(self.left, ", because "),
            ]
        )


def _lines(entries: list[Finding], joint: str) -> list[str]:
    """One line for entries that differ only in their layer's number."""
    groups: dict[Finding, list[str]] = {}
    for entry in entries:
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.path)
        groups.setdefault(entry._replace(path=pattern), []).append(entry.path)
    lines = []
    for (pattern, found, outcome), paths in groups.items():
        where = f"{pattern} ({len(paths)})" if len(paths) > 1 else paths[0] or "the model"
        lines.append(f"  {where}: {found}{joint}{outcome}")
    return lines


def finding(site: Site, outcome: str) -> Finding:
    """A function call that stays one has no path of its own, so it gets that of its module."""
    if site.inline and not hasattr(site.owner, site.name):
        return Finding(
            path_of(site.lineage), f"its call {site.name} of {label(site.layer)}", outcome
        )
    return Finding(site.path, label(site.layer), outcome)


def nothing_to_patch(model: nn.Module, report: PatchReport) -> ValueError:
    message = (
        f"{type(model).__name__} has nothing to patch. Looked for activation modules such as "
        "nn.GELU, activation functions such as F.relu, and the MLP blocks and experts around them."
    )
    if report.left:
        message += f" A new activation replaces only the feed-forward ones.\n{report}"
        message += "\nTo overrule this, name the activations themselves in `targets`."
    return ValueError(message)


def treatment_note(treatment: Treatment) -> str:
    if (block := treatment.block) is None:
        return treatment.rebuilt_for and f", rebuilt in backward for {treatment.rebuilt_for}"
    if not block.last:
        return ", in a fused gate"
    if block.recompute and not _obstacle_to_recompute(treatment):
        return ", in a fused MLP that keeps only its input"
    is_called = _as_projection(find(treatment.module, block.last)).called is not None
    return ", in a fused MLP" + (
        f" whose {block.last[-1]} keeps its own input" if is_called else ""
    )


def recompute_note(treatment: Treatment) -> str:
    obstacle = _obstacle_to_recompute(treatment)
    return obstacle and f"; recompute does not apply, as {obstacle}"


def _obstacle_to_recompute(treatment: Treatment) -> str:
    if (block := treatment.block) is None:
        return treatment.no_block or "it is in no block"
    if not (block.first and block.last):
        return "the method that has its block does not call a Linear on both sides of it"
    for path in filter(None, (block.first, block.up, block.last)):
        if not can_replay(_as_projection(find(treatment.module, path))):
            return f"{path[-1]} cannot be called a second time"
    if isinstance(block.dropout, tuple) and is_intercepted(find(treatment.module, block.dropout)):
        return "its dropout has hooks"
    activation: Any = block.activation
    activation = find(treatment.module, activation) if isinstance(activation, tuple) else activation
    activation = live_module(activation) if is_adapted(activation) else activation
    if not (treatment.equivalent or is_fusable(activation) or can_replay(activation)):
        return "the activation cannot be called a second time"
    return ""


def _as_projection(layer: nn.Module) -> Projection:
    """For an input in the dtype of its weight."""
    if is_linear_convolution(layer):
        return Projection((layer.weight, layer.bias))
    weight = next((each for each in layer.parameters() if each.is_floating_point()), None)
    return projection_of(layer, torch.empty(0, dtype=None if weight is None else weight.dtype))


def label(layer: Any) -> str:
    if isinstance(layer, nn.Module):
        base = f", base={label(layer.base)}" if is_residual(layer) else ""
        prefix = "fa." if is_ours(layer) else ""
        return f"{prefix}{type(layer).__name__}({layer.extra_repr()}{base})"
    return name_of(layer)
