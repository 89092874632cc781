"""The `fourier-act` command. Each subcommand is a module with `add_parser` and `run`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from fourier_act import __version__
from fourier_act.cli import compare, explore, info, listing, plot, train
from fourier_act.cli.common import CommandError
from fourier_act.study.errors import StudyError

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fourier-act", description="Fused activations for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in (train, compare, plot, explore, info, listing):
        command.add_parser(commands).set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.print_help()
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path need not be valid text.
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # As in `fourier-act list | head`. Python flushes again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (CommandError, StudyError, OSError) as error:
        print(f"fourier-act: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fourier-act: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0
