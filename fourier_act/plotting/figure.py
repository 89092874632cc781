"""The figure: for each kind of activation, its curves, their change, and their inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, to_rgb
from matplotlib.figure import Figure, SubFigure

from fourier_act.curves.curve import Array
from fourier_act.plotting.canvas import blank_figure, label_axes, literal, spaced
from fourier_act.plotting.learned import Learned, values
from fourier_act.plotting.preactivations import Sample

Samples = Mapping[Learned, Sample]

_LINES = 48  # in a panel, unless it has more activations than that
_NAMES = 12  # beside a colour bar
_HALF_WIDTH = 3.0  # of the x axis where there is no period
_SHOWN = 0.995  # the share of each activation's inputs that the x axis spans
_BINS = 100
_ADDED = "What it adds to its base"


def draw(
    found: Sequence[Learned], samples: Samples | None = None, colour: str | None = None
) -> Figure:
    """With a `colour`, the activations of a row get shades of it."""
    kinds: dict[str, list[Learned]] = {}
    for each in found:
        kinds.setdefault(each.kind, []).append(each)
    figure = blank_figure(11.5 if samples is None else 15.5, 4.2 * len(kinds))
    rows = figure.subfigures(len(kinds), squeeze=False)[:, 0]
    for row, members in zip(rows, kinds.values(), strict=True):
        _draw_row(row, members, samples, _shades(len(members), colour))
    return figure


def grid(members: Sequence[Learned], samples: Samples | None = None) -> Array:
    """Points over the longest period and the inputs, close enough for the highest harmonic."""
    bounds = [_HALF_WIDTH if each.period is None else each.period / 2 for each in members]
    if samples is not None:  # A little more, so that the ends of the period show.
        bounds = [1.1 * bound for bound in bounds]
        bounds += [samples[each].bound(_SHOWN) for each in members if each in samples]
    waves = [
        2 * max(bounds) / each.period * each.series.harmonics
        for each in members
        if each.series and each.period
    ]
    steps = min(1024, max([128, *(math.ceil(8 * count) for count in waves)]))
    return np.linspace(-max(bounds), max(bounds), 2 * steps + 1)


def _draw_row(
    row: SubFigure, members: Sequence[Learned], samples: Samples | None, shades: Sequence[Any]
) -> None:
    x, first = grid(members, samples), members[0]
    has_change = first.base is not None or any(each.start is not None for each in members)
    panels = list(row.subplots(1, 1 + has_change + (samples is not None), squeeze=False)[0])
    lines, total = _draw_curves(panels[0], panels[1] if has_change else None, members, shades, x)
    if samples is not None:
        _draw_inputs(panels[-1], members, samples, shades, x)
    row.suptitle(literal(f"{first.kind}: {_census(members, lines, total)}"))
    if len(members) > 1:
        _name_shades(row, panels, members, shades)


def _draw_curves(
    curves: Axes, changes: Axes | None, members: Sequence[Learned], shades: Sequence[Any], x: Array
) -> tuple[int, int]:
    """Returns how many curves it has drawn, and how many there are, counting each channel's."""
    starts, extremes, drawn, total = [], [], 0, 0
    for each, shade in zip(members, shades, strict=True):
        now = values(each.now, x)
        start = None if each.start is None else np.broadcast_to(values(each.start, x), now.shape)
        origin = start if each.base is None else values(each.base, x)
        change = now if origin is None else now - origin
        chosen = _representatives(change, max(1, _LINES // len(members)))
        style = {"color": shade, "linewidth": 2.2 if len(members) * len(now) == 1 else 1.0}
        curves.plot(x, now[chosen].T, **style)
        if changes is not None and origin is not None:
            changes.plot(x, change[chosen].T, **style)
            extremes += [change.min(0), change.max(0)]
        if start is not None:
            starts += list(start[chosen])
        drawn, total = drawn + len(chosen), total + len(now)
    curves.lines[-1].set_label("Now")
    if starts:
        different = np.unique(starts, axis=0)
        thin = len(different) > 1
        curves.plot(x, different.T, "--", color="0.15", linewidth=0.5 if thin else 1.2)
        curves.lines[-1].set_label("Start")
    label_axes(curves, _ADDED if members[0].lacks_base else "The activation")
    curves.legend()
    if changes is not None:
        is_residual = members[0].base is not None
        label_axes(changes, _ADDED if is_residual else "Change from the start")
        if drawn < total:
            low, high = np.min(extremes, 0), np.max(extremes, 0)
            changes.fill_between(x, low, high, color="0.9", label="Range of all channels")
            changes.legend()
    return drawn, total


def _representatives(change: Array, count: int) -> Any:
    """Channels at even steps from the least changed to the most."""
    if len(change) <= count:
        return np.arange(len(change))
    ranks = (np.arange(count) + 0.5) / count * len(change)
    return np.abs(change).mean(1).argsort()[ranks.astype(int)]


def _draw_inputs(
    axes: Axes, members: Sequence[Learned], samples: Samples, shades: Sequence[Any], x: Array
) -> None:
    edges, shares = np.linspace(x[0], x[-1], _BINS + 1), []
    for each, shade in zip(members, shades, strict=True):
        if sample := samples.get(each):
            counts, _ = np.histogram(sample.values, edges, weights=sample.weights)
            density = counts / sample.weights.sum() / np.diff(edges)
            middles = (edges[:-1] + edges[1:]) / 2
            axes.plot(middles, density, color=shade, linewidth=1.2)
            if len(members) == 1:
                axes.fill_between(middles, density, color=shade, alpha=0.3, linewidth=0)
            if each.period:
                shares.append(sample.share_within(each.period / 2))
    title = "Its inputs" if axes.lines else "This batch gave it no inputs"
    if shares:
        ends = dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares)))
        title += f": {' to '.join(ends)} within the period"
        half = min(each.period for each in members if each.period) / 2
        same = len({each.period for each in members}) == 1
        name = "One period" if same else "The shortest period"
        axes.axvspan(-half, half, color="0.92", zorder=0, label=name)
        axes.legend(loc="upper left")
    label_axes(axes, title, y="Density")
    axes.set(xlim=(x[0], x[-1]), ylim=(0, None))


def _census(members: Sequence[Learned], drawn: int, total: int) -> str:
    first = members[0]
    if len(members) > 1:
        text = f"{len(members)} activations"
    elif first.uses > 1:
        text = f"one activation, shared by {first.uses} places"
    else:
        text = first.path or "one activation"
    if total > len(members):
        some = f"{drawn} of " if drawn < total else ""
        text += f", {some}{total:,} {'groups' if first.kind == 'RAF' else 'channels'}"
    return text


def _shades(count: int, colour: str | None) -> list[Any]:
    """From the first activation to the last, each darker than the one before."""
    if count == 1:
        return [colour or "tab:red"]
    if colour is None:
        return list(colormaps["viridis"](np.linspace(0.9, 0, count)))
    full = np.array(to_rgb(colour))
    return [tuple(1 - (1 - full) * strength) for strength in np.linspace(0.4, 1, count)]


def _name_shades(
    row: SubFigure, panels: Sequence[Axes], members: Sequence[Learned], shades: Sequence[Any]
) -> None:
    scale = ScalarMappable(Normalize(-0.5, len(members) - 0.5), ListedColormap(shades))
    bar = row.colorbar(scale, ax=panels, pad=0.01)
    places = spaced(len(members), _NAMES)
    names = _told_apart([each.path for each in members])
    bar.set_ticks(places, labels=[literal(names[place]) for place in places], size="small")
    bar.ax.invert_yaxis()


def _told_apart(paths: Sequence[str]) -> list[str]:
    """Without the parts that all begin with, but for the last of those."""
    parts = [path.split(".") for path in paths]
    differ = [len(set(column)) > 1 for column in zip(*parts, strict=False)]
    first = max(0, differ.index(True) - 1) if True in differ else 0
    return [".".join(each[first:]) for each in parts]
