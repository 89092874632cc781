"""`fourier-act plot`: how runs' Fourier curves moved, and where they ended."""

import argparse
import os
from typing import TYPE_CHECKING

from fourier_act.cli.common import CommandError, Commands, add_run_arguments, require_train_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    summary = "draw each run's curve and coefficients by epoch, and the final curves together"
    parser = commands.add_parser("plot", help=summary, description=summary)
    add_run_arguments(parser)
    return parser


def run(options: argparse.Namespace) -> None:
    require_train_extra()
    from fourier_act.curves.curve import Curve
    from fourier_act.study import plots, runs

    found = {each: each.curves() for each in runs.find_runs(options.runs)}
    if not any(len(curves) > 1 for curves in found.values()):
        raise CommandError("none of these runs has trained an epoch with the Fourier activation")
    # Runs are named by as much of their path as tells them apart.
    root = os.path.commonpath([each.folder.resolve().parent for each in found])
    options.out.mkdir(parents=True, exist_ok=True)

    def save(figure: "Figure", name: str) -> None:
        path = options.out / f"{name}.{options.format}"
        plots.save(figure, path)
        print(f"Saved {path}")

    finals: dict[str, list[Curve]] = {}
    for each, curves in found.items():
        settings, epochs = each.settings(), len(curves) - 1
        if epochs < 1:
            print(f"Left out {each.folder}: it has no Fourier curve to show")
            continue
        unfinished = f" at epoch {epochs}" if epochs < settings.recipe.epochs else ""
        finals.setdefault(settings.label + unfinished, []).append(curves[-1])
        if not settings.activation.frozen:
            name = ".".join(each.folder.resolve().relative_to(root).parts)
            title = f"{settings.label}: {settings.experiment}, seed {settings.seed}"
            save(plots.evolution(curves, title), f"curve-{name}")
    save(plots.final_curves(finals), "final-curves")
