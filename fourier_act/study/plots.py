"""Pictures of runs."""

import io
import re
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

from fourier_act.atomic import write_atomically
from fourier_act.curves.curve import Array
from fourier_act.plotting.canvas import blank_figure, label_axes, literal, spaced
from fourier_act.plotting.figure import grid
from fourier_act.plotting.learned import Learned, values
from fourier_act.study.colours import colour, styles
from fourier_act.study.progress import Progress
from fourier_act.study.runs import Epoch

_EPOCHS_DRAWN = 50
_COLOURS = 10  # that tell parameters apart


class Lines(NamedTuple):
    """Curves that share an entry in a legend."""

    label: str  # the activation's, which decides their colour
    legend: str
    curves: Sequence[Sequence[Learned]]  # Each line is the mean of these, over their channels too.


def save(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix.lstrip("."))
    write_atomically(path, picture.getvalue())


def evolution(progress: Progress, label: str, title: str) -> Figure:
    """The curve by epoch over its start, its change, and the parameters' changes."""
    figure = blank_figure(15.5)
    left, middle, right = figure.subplots(1, 3)
    first = progress.at(0)
    x = grid(first)
    start = _mean(first, x)
    is_mean = len(first) > 1 or len(values(first[0].now, x[:1])) > 1
    figure.suptitle(literal(title + " (the mean over blocks and channels)" * is_mean))
    _over_gelu(left, x, "The curve by epoch")
    ramp = LinearSegmentedColormap.from_list("epochs", [to_rgba("0.9"), to_rgba(colour(label))])
    shades = ScalarMappable(Normalize(0, progress.epochs), ramp)
    logged = list(progress.states)[1:]
    for epoch in (logged[place] for place in spaced(len(logged), _EPOCHS_DRAWN)):
        curve, is_last = _mean(progress.at(epoch), x), epoch == progress.epochs
        for axes, line in ((left, curve), (middle, curve - start)):
            axes.plot(x, line, color=ramp(epoch / progress.epochs), linewidth=2.2 if is_last else 1)
    left.lines[-1].set_label(f"Epoch {progress.epochs}")
    left.plot(x, start, "--", color="0.2", label="Start")
    left.legend(loc="upper left")
    label_axes(middle, "Change from the start")
    figure.colorbar(shades, ax=middle, label="Epoch", ticks=MaxNLocator(integer=True), pad=0.02)
    _trajectories(right, progress)
    return figure


def final_curves(groups: Sequence[Lines]) -> Figure:
    """A line for each curve, in its activation's colour."""
    figure = blank_figure()
    axes = figure.subplots()
    x = grid([each for group in groups for curve in group.curves for each in curve])
    _over_gelu(axes, x, "The final curves")
    for group, style in zip(groups, styles(group.label for group in groups), strict=True):
        for curve in group.curves:
            axes.plot(x, _mean(curve, x), linewidth=1.3, alpha=0.8, **style)
        axes.lines[-1].set_label(literal(group.legend))
    axes.legend()
    return figure


def training_curves(groups: Mapping[str, Sequence[Sequence[Epoch]]]) -> Figure:
    """For each label, the mean of its runs' histories in a band of one standard deviation."""
    figure = blank_figure(11.5)
    panels = figure.subplots(1, 2)
    floors = []
    for (label, histories), style in zip(groups.items(), styles(groups), strict=True):
        losses = np.array([[epoch.train.loss for epoch in each] for each in histories])
        scores = 100 * np.array([[e.validation.accuracy for e in each] for each in histories])
        epochs = np.arange(1, losses.shape[1] + 1)
        for axes, rows in zip(panels, (losses, scores), strict=True):
            mean, name = rows.mean(0), literal(counted(label, len(histories), "seed"))
            axes.plot(epochs, mean, marker="o" if len(epochs) == 1 else "", label=name, **style)
            if len(histories) > 1:
                spread = rows.std(0, ddof=1)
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


def _trajectories(axes: Axes, progress: Progress) -> None:
    """The parameters differ from each other far more than training moves them."""
    parameters = progress.parameters()
    named = list(parameters)
    if len(named) > _COLOURS:  # Those of the lowest orders are named, and the others are grey.
        lowest = sorted(named, key=lambda name: int(re.sub(r"\D", "", name) or 0))[: _COLOURS - 1]
        named = [name for name in named if name in lowest]
    for name, history in parameters.items():
        (line,) = axes.plot(list(progress.states), history - history[0])
        if name in named:
            line.set(color=f"C{named.index(name)}", label=name, zorder=3)
        else:
            line.set(color="0.7", linewidth=0.7)
    if len(named) < len(parameters):
        axes.plot([], [], color="0.7", linewidth=0.7, label="others")
    _epoch_axes(axes, "Each parameter's change from its start")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _epoch_axes(axes: Axes, title: str) -> None:
    label_axes(axes, title, "Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def counted(label: str, count: int, unit: str) -> str:
    return f"{label} ({count} {unit}{'s' * (count != 1)})"


def _over_gelu(axes: Axes, x: Array, title: str) -> None:
    axes.plot(x, F.gelu(torch.from_numpy(x)), ":", color=colour("gelu"), label="GELU")
    label_axes(axes, title, y="φ(x)")


def _mean(activations: Sequence[Learned], x: Array) -> Array:
    mean: Array = np.mean([values(each.now, x).mean(0) for each in activations], 0)
    return mean
