"""What `patch` did."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from fourier_act.integrations.fusion.planning import Home
from fourier_act.integrations.fusion.shapes import find
from fourier_act.integrations.inspection.projections import is_linear_convolution
from fourier_act.integrations.inspection.residuals import is_residual
from fourier_act.integrations.inspection.traits import name_of
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.projections import weight_and_bias

HOOKED = "it has hooks, which a replacement would not run"
OVERWRITTEN = "the model overwrites its input, which a kernel needs for backward"


class Finding(NamedTuple):
    path: str
    found: str
    outcome: str  # what replaced it, or why it was left


@dataclass(repr=False)
class PatchReport:
    """Each activation of the model is in one of the two lists. Print it for a summary."""

    replaced: list[Finding] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"Replaced {len(self.replaced)}:" if self.replaced else "Replaced nothing.",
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
    return [
        f"  {paths[0] if len(paths) == 1 else f'{pattern} ({len(paths)})'}: {found}{joint}{outcome}"
        for (pattern, found, outcome), paths in groups.items()
    ]


def nothing_to_patch(model: nn.Module, report: PatchReport) -> ValueError:
    message = (
        f"{type(model).__name__} has nothing to patch. Looked for activation modules such as "
        "nn.GELU, activation functions such as F.relu, and the MLP blocks and experts around them."
    )
    if report.left:
        message += f" A new activation replaces only the feed-forward ones.\n{report}"
        message += "\nTo overrule this, name the activations themselves in `targets`."
    return ValueError(message)


def fusion_note(home: Home | None) -> str:
    if home is None:
        return ""
    module, mlp, is_block = home
    if not is_block:
        return f", rebuilt in backward for {mlp.last[-1]}"
    if not mlp.last:
        return ", in a fused gate"
    if mlp.recompute:
        return ", in a fused MLP that keeps only its input"
    last = find(module, mlp.last)
    is_owned = (
        weight_and_bias(getattr(last, "base_layer", last))
        or type(last) is mlp.linear_class
        or is_linear_convolution(last)
    )
    return ", in a fused MLP" + ("" if is_owned else f" whose {mlp.last[-1]} keeps its own input")


def label(layer: Any) -> str:
    if isinstance(layer, nn.Module):
        base = f", base={label(layer.base)}" if is_residual(layer) else ""
        prefix = "fa." if is_ours(layer) else ""
        return f"{prefix}{type(layer).__name__}({layer.extra_repr()}{base})"
    return name_of(layer)
