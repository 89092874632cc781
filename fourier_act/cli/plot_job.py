"""What `fourier-act plot` draws: how runs' Fourier curves moved, and where they ended."""

import os
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fourier_act.cli.common import CommandError
from fourier_act.curves.curve import Curve
from fourier_act.curves.files import read_curves
from fourier_act.study import plots, runs

_MOST_LINES = 64  # from one file


def plot(paths: list[Path], out: Path, suffix: str) -> None:
    for path in paths:
        if not path.exists():
            raise CommandError(f"{path} is not a run, a curve file or a checkpoint: it is missing")
    files = [_file_lines(path) for path in dict.fromkeys(paths) if not path.is_dir()]
    found = {each: each.curves() for each in runs.find_runs(filter(Path.is_dir, paths))}
    if not files and not any(len(curves) > 1 for curves in found.values()):
        raise CommandError("none of these runs has trained an epoch with the Fourier activation")
    out.mkdir(parents=True, exist_ok=True)

    def save(figure: Figure, name: str) -> None:
        path = out / f"{name}.{suffix}"
        plots.save(figure, path)
        print(f"Saved {path}")

    finals: dict[tuple[str, str], list[Curve]] = {}
    for each, curves in found.items():
        settings, epochs = each.settings(), len(curves) - 1
        if epochs < 1:
            print(f"Left out {each.folder}: it has no Fourier curve to show")
            continue
        unfinished = f" at epoch {epochs}" if epochs < settings.recipe.epochs else ""
        finals.setdefault((settings.label, unfinished), []).append(curves[-1])
        if not settings.activation.frozen:
            name = _name(each, list(found))
            title = f"{settings.label}: {settings.experiment}, seed {settings.seed}"
            save(plots.evolution(curves, settings.label, title), f"curve-{name}")
    groups = [
        plots.Lines(label, plots.counted(label + unfinished, len(curves), "run"), curves)
        for (label, unfinished), curves in finals.items()
    ]
    save(plots.final_curves(groups + files), "final-curves")


def _name(run: runs.Run, everyone: list[runs.Run]) -> str:
    """As much of the run's path as tells it from the others."""
    root = os.path.commonpath([each.folder.resolve().parent for each in everyone])
    return ".".join(run.folder.resolve().relative_to(root).parts)


def _file_lines(path: Path) -> plots.Lines:
    """A line for each different curve in the file, and for each channel of one."""
    try:
        stored = read_curves(path).values()
    except ValueError as error:
        raise CommandError(str(error)) from error
    curves = [Curve(row, each.omega) for each in stored for row in np.atleast_2d(each.coefficients)]
    places = np.linspace(0, len(curves) - 1, min(len(curves), _MOST_LINES)).round().astype(int)
    legend = str(path)
    if len(curves) > 1:
        some = f"{len(places)} of " if len(places) < len(curves) else ""
        legend += f" ({some}{len(curves):,} curves)"
    run = runs.Run(path.parent)
    is_a_runs = path.name in (runs.CURVE, runs.BEST, runs.LAST, runs.RESUME) and run.started
    label = run.settings().label if is_a_runs else runs.curve_label(path)
    return plots.Lines(label, legend, [curves[place] for place in places])
