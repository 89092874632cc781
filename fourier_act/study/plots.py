"""Pictures of runs. A bare Figure needs no display, and leaves pyplot's global state alone."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from fourier_act.atomic import write_atomically
from fourier_act.curves.curve import Curve
from fourier_act.modules.fourier import fourier
from fourier_act.study.colours import colour, styles
from fourier_act.study.runs import Epoch

_MOST_NAMED_HARMONICS = 4  # Ten colours tell nine coefficients apart.


class Lines(NamedTuple):
    """Curves that share an entry in a legend."""

    label: str  # the activation's, which decides their colour
    legend: str
    curves: Sequence[Curve]


def save(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix.lstrip("."))
    write_atomically(path, picture.getvalue())


def start_and_end(curves: Sequence[Curve], label: str) -> Figure:
    """One period of a run's last curve, over its start and GELU."""
    figure = _figure()
    axes = figure.subplots()
    x = _curve_axes(axes, curves, "The activation that all blocks share")
    axes.plot(
        x, _values(curves[0], x), "--", color=colour(label), alpha=0.5, label="Before training"
    )
    axes.plot(x, _values(curves[-1], x), color=colour(label), linewidth=2.2, label="After training")
    axes.legend(loc="upper left")
    return figure


def evolution(curves: Sequence[Curve], label: str, title: str) -> Figure:
    """The curve after each epoch over its start, beside the coefficients' changes."""
    figure = _figure(11.5)
    figure.suptitle(_literal(title))
    left, right = figure.subplots(1, 2)
    x = _curve_axes(left, curves, "The curve after each epoch")
    ramp = LinearSegmentedColormap.from_list("epochs", [to_rgba("0.9"), to_rgba(colour(label))])
    shades = ScalarMappable(Normalize(0, len(curves) - 1), ramp)
    for curve, shade in zip(curves[1:], shades.to_rgba(np.arange(1, len(curves))), strict=True):
        left.plot(x, _values(curve, x), color=shade, linewidth=1)
    left.lines[-1].set(linewidth=2.2, label=f"Epoch {len(curves) - 1}")
    left.plot(x, _values(curves[0], x), "--", color="0.2", label="Start")
    left.legend(loc="upper left")
    figure.colorbar(shades, ax=left, label="Epoch", ticks=MaxNLocator(integer=True), pad=0.02)
    _trajectories(right, curves)
    return figure


def final_curves(groups: Sequence[Lines]) -> Figure:
    """A line for each curve, in its activation's colour."""
    figure = _figure()
    axes = figure.subplots()
    everything = [curve for group in groups for curve in group.curves]
    x = _curve_axes(axes, everything, "The final curves")
    for group, style in zip(groups, styles(group.label for group in groups), strict=True):
        for curve in group.curves:
            axes.plot(x, _values(curve, x), linewidth=1.3, alpha=0.8, **style)
        axes.lines[-1].set_label(_literal(group.legend))
    axes.legend(loc="upper left")
    return figure


def training_curves(groups: Mapping[str, Sequence[Sequence[Epoch]]]) -> Figure:
    """For each label, the mean of its runs' histories in a band of one standard deviation."""
    figure = _figure(11.5)
    panels = figure.subplots(1, 2)
    floors = []
    for (label, histories), style in zip(groups.items(), styles(groups), strict=True):
        losses = np.array([[epoch.train.loss for epoch in each] for each in histories])
        scores = 100 * np.array([[e.validation.accuracy for e in each] for each in histories])
        epochs = np.arange(1, losses.shape[1] + 1)
        for axes, values in zip(panels, (losses, scores), strict=True):
            mean, name = values.mean(0), _literal(counted(label, len(histories), "seed"))
            axes.plot(epochs, mean, marker="o" if len(epochs) == 1 else "", label=name, **style)
            if len(histories) > 1:
                spread = values.std(0, ddof=1)
                axes.fill_between(epochs, mean - spread, mean + spread, fc=colour(label), alpha=0.2)
        floors.append(scores[:, len(epochs) // 10 :].min())
    # The first epochs are so far below the rest that they would hide every difference.
    bottom, top = panels[1].dataLim.intervaly
    if min(floors) > bottom and top > min(floors):
        margin = (top - min(floors)) / 20
        panels[1].set_ylim(min(floors) - margin, top + margin)
    for axes, title in zip(panels, ("Training loss", "Validation accuracy, %"), strict=True):
        _epoch_axes(axes, title)
    panels[0].legend(loc="upper right")
    return figure


def _trajectories(axes: Axes, curves: Sequence[Curve]) -> None:
    # The coefficients differ from each other far more than training moves them.
    lines = axes.plot(np.array([curve.coefficients - curves[0].coefficients for curve in curves]))
    harmonics, names = curves[0].harmonics, curves[0].names
    orders = [0, *range(1, harmonics + 1), *range(1, harmonics + 1)]
    named = sorted(range(len(lines)), key=lambda index: orders[index] > _MOST_NAMED_HARMONICS)
    for place, index in enumerate(named):
        if orders[index] <= _MOST_NAMED_HARMONICS:
            lines[index].set(color=f"C{place}", label=names[index], zorder=3)
        else:
            lines[index].set(color="0.7", linewidth=0.7)
    if harmonics > _MOST_NAMED_HARMONICS:
        lines[-1].set_label("others")
    _epoch_axes(axes, "Each coefficient's change from its start")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _epoch_axes(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.margins(x=0)
    axes.grid(alpha=0.3)


def counted(label: str, count: int, unit: str) -> str:
    return f"{label} ({count} {unit}{'s' * (count != 1)})"


def _literal(text: str) -> str:
    """Matplotlib reads $...$ as mathematics, and hides a label that starts with an underscore."""
    text = text.encode(errors="backslashreplace").decode()  # Nor can it draw a path's stray bytes.
    return " " * text.startswith("_") + text.replace("$", r"\$")


def _figure(width: float = 6.4) -> Figure:
    return Figure(figsize=(width, 4.2), dpi=150, layout="constrained")


def _curve_axes(axes: Axes, curves: Sequence[Curve], title: str) -> Tensor:
    """Draws GELU over the longest of the curves' periods, and returns the x of that."""
    half_period = math.pi / min(curve.omega for curve in curves)
    x = torch.linspace(-half_period, half_period, 1024)
    axes.plot(x, F.gelu(x), ":", color=colour("gelu"), label="GELU")
    axes.set(title=title, xlabel="x", ylabel="φ(x)")
    axes.margins(x=0)
    axes.grid(alpha=0.3)
    return x


def _values(curve: Curve, x: Tensor) -> Tensor:
    return fourier(x, torch.tensor(curve.coefficients), curve.omega)
