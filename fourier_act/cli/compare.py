"""`fourier-act compare`: activations over several seeds, paired by seed."""

import argparse
import sys

from fourier_act.atomic import write_atomically
from fourier_act.cli.common import CommandError, Commands, add_run_arguments, require_train_extra


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    summary = "compare the runs of several activations, paired by seed"
    parser = commands.add_parser("compare", help=summary, description=summary)
    add_run_arguments(parser, "a run's folder, or a folder of runs")
    parser.add_argument(
        "--baseline",
        metavar="LABEL",
        help="the activation that gaps are measured from (default: gelu, or else the first)",
    )
    parser.add_argument(
        "--checkpoint",
        choices=("best", "last"),
        default="best",
        help="whose test accuracy the gaps use; best is on validation (default: %(default)s)",
    )
    return parser


def run(options: argparse.Namespace) -> None:
    require_train_extra()
    from fourier_act.study import comparison, plots, report, runs

    groups, notes = comparison.group_runs(runs.find_runs(options.runs))
    baseline = options.baseline or ("gelu" if "gelu" in groups else next(iter(groups)))
    if baseline not in groups:
        raise CommandError(f"--baseline must be one of {list(groups)}, got {baseline!r}")
    groups = {baseline: groups[baseline]} | groups
    text = report.markdown(groups, baseline, options.checkpoint, notes)
    print(text, end="", flush=True)

    options.out.mkdir(parents=True, exist_ok=True)
    tables, picture = options.out / "comparison.md", options.out / f"training.{options.format}"
    write_atomically(tables, text.encode(errors="backslashreplace"))
    histories = {
        label: [each.run.history() for each in group.values()] for label, group in groups.items()
    }
    plots.save(plots.training_curves(histories), picture)
    print(f"\nSaved {tables} and {picture}", file=sys.stderr)
