"""What the subcommands share."""

import argparse
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import TypeAlias, TypeVar

from fourier_act.contract.arguments import check_range

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Number = TypeVar("Number", int, float)


class CommandError(Exception):
    """A failure that the user can put right. It is printed as one line, with no traceback."""


def require_train_extra() -> None:
    packages = {
        "timm": "timm",
        "sklearn": "scikit-learn",
        "matplotlib": "matplotlib",
        "tqdm": "tqdm",
    }
    if missing := [
        name for module, name in packages.items() if not importlib.util.find_spec(module)
    ]:
        raise CommandError(
            f'this needs {", ".join(missing)}; in the source folder, run pip install ".[train]"'
        )


def add_run_arguments(parser: argparse.ArgumentParser, what: str) -> None:
    """For the commands that read runs and draw them."""
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help=what)
    add(
        "--out",
        type=Path,
        default=Path("figures"),
        metavar="FOLDER",
        help="where to save; files of the same names are replaced (default: %(default)s)",
    )
    add("--format", choices=("png", "pdf", "svg"), default="png", help="(default: %(default)s)")


def between(kind: type[Number], low: float, high: float) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        with suppress(ValueError):
            check_range("the value", kind(text), low, high)
            return kind(text)
        noun = "an integer" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"must be {noun} from {low} to {high}, got {text!r}")

    return parse


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    for row in rows:
        print((indent + "  ".join(map(str.ljust, row, widths))).rstrip())
