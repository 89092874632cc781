"""What `fourier-act plot` draws: how runs' activations moved, and where they ended."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from fourier_act.cli.common import CommandError
from fourier_act.curves.curve import Curve
from fourier_act.curves.files import read_curves
from fourier_act.plotting.canvas import spaced
from fourier_act.plotting.figure import draw
from fourier_act.plotting.learned import Learned, learned
from fourier_act.study import plots, runs
from fourier_act.study.colours import colour
from fourier_act.study.progress import read_progress
from fourier_act.study.settings import module_of

_MOST_LINES = 64  # from one file, among the final curves


class _File(NamedTuple):
    activations: list[Learned]
    lines: plots.Lines


def plot(paths: list[Path], out: Path, suffix: str) -> None:
    for path in paths:
        if not path.exists():
            raise CommandError(f"{path} is not a run, a curve file or a checkpoint: it is missing")
    files = {path: _read_file(path) for path in paths if not path.is_dir()}
    found = {each: read_progress(each) for each in runs.find_runs(filter(Path.is_dir, paths))}
    if not files and not any(progress and progress.epochs for progress in found.values()):
        raise CommandError("none of these runs has trained an epoch with a learnable activation")
    out.mkdir(parents=True, exist_ok=True)

    def save(figure: Figure, name: str) -> None:
        path = out / f"{name}.{suffix}"
        plots.save(figure, path)
        print(f"Saved {path}")

    everything = [*(each.folder for each in found), *files]
    finals: dict[tuple[str, str], list[list[Learned]]] = {}
    for each, progress in found.items():
        if progress is None or not progress.epochs:
            print(f"Left out {each.folder}: it has no learned curve to show")
            continue
        settings, epochs = each.settings(), progress.epochs
        unfinished = f" at epoch {epochs}" if epochs < settings.recipe.epochs else ""
        finals.setdefault((settings.label, unfinished), []).append(progress.at(epochs))
        if list(progress.model.parameters()):
            title = f"{settings.label}: {settings.experiment}, seed {settings.seed}"
            figure = plots.evolution(progress, settings.label, title)
            save(figure, f"curve-{_name(each.folder, everything)}")
    for path, file in files.items():
        figure = draw(file.activations, colour=colour(file.lines.label))
        save(figure, f"curve-{_name(path, everything)}")
    groups = [
        plots.Lines(label, plots.counted(label + unfinished, len(curves), "run"), curves)
        for (label, unfinished), curves in finals.items()
    ]
    save(plots.final_curves(groups + [file.lines for file in files.values()]), "final-curves")


def _name(path: Path, everything: Sequence[Path]) -> str:
    """As much of the path as tells it from the others."""
    root = os.path.commonpath([each.resolve().parent for each in everything])
    return ".".join(path.resolve().relative_to(root).parts)


def _read_file(path: Path) -> _File:
    run, label = runs.Run(path.parent), runs.curve_label(path)
    if run.started and path.name in (runs.CURVE, runs.BEST, runs.LAST, runs.RESUME):
        label = run.settings().label
        # The run's settings say what a checkpoint does not: which activation, and how it started.
        if path.name != runs.CURVE and (progress := read_progress(run)):
            activations = progress.in_checkpoint(path)
            return _File(activations, plots.Lines(label, str(path), [activations]))
    try:
        stored = read_curves(path)
        activations = [_activation(curve, name or path.name) for name, curve in stored.items()]
    except ValueError as error:
        raise CommandError(str(error)) from error
    return _File(activations, _lines(path, label, list(stored.values())))


def _activation(curve: Curve, name: str = "") -> Learned:
    """A file does not say where its curve started."""
    lacks_base = curve.base is not None and curve.base.arguments is None
    module = module_of(replace(curve, base=None) if lacks_base else curve)
    return replace(learned(module, name), start=None, lacks_base=lacks_base)


def _lines(path: Path, label: str, curves: Sequence[Curve]) -> plots.Lines:
    """A line for each different curve in the file, and for each channel of one."""
    rows = [
        replace(curve, coefficients=row)
        for curve in curves
        for row in curve.coefficients.reshape(curve.channels or 1, -1)
    ]
    chosen = [_activation(rows[place]) for place in spaced(len(rows), _MOST_LINES)]
    notes = []
    if len(rows) > 1:
        notes.append(f"{len(chosen)} of " * (len(chosen) < len(rows)) + f"{len(rows):,} curves")
    if any(each.lacks_base for each in chosen):
        notes.append("without the base")
    legend = f"{path} ({', '.join(notes)})" if notes else str(path)
    return plots.Lines(label, legend, [[each] for each in chosen])
