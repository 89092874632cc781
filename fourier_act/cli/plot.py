"""`fourier-act plot`: its options. The work is in plot_job, which needs the train extra."""

import argparse

from fourier_act.cli.common import Commands, add_run_arguments, require_train_extra


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    summary = "draw each run's learned activation by epoch, and the final curves together"
    parser = commands.add_parser("plot", help=summary, description=summary)
    add_run_arguments(parser, "a run's folder, a folder of runs, a curve file or a checkpoint")
    return parser


def run(options: argparse.Namespace) -> None:
    require_train_extra()
    from fourier_act.cli.plot_job import plot

    plot(options.runs, options.out, options.format)
