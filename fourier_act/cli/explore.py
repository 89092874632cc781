"""`fourier-act explore`: the approximation applet, as one HTML file."""

import argparse
from pathlib import Path

from fourier_act.atomic import write_atomically
from fourier_act.cli.common import CommandError, Commands, between
from fourier_act.curves.targets import NAMES
from fourier_act.study.explore.document import MAX_OMEGA, MIN_OMEGA, OMEGAS, TARGETS, TITLE, page

_ALL = "all"


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    summary = "write an offline web page that shows activations beside their Fourier fits"
    parser = commands.add_parser("explore", help=summary, description=summary)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        default=Path("explore.html"),
        metavar="FILE",
        help="where to save (default: %(default)s)",
    )
    add("--force", action="store_true", help="replace the file if it exists")
    add(
        "--targets",
        type=str.lower,
        choices=(_ALL, *NAMES),
        nargs="+",
        default=TARGETS,
        metavar="NAME",
        help=f"the activations to offer, or {_ALL} (default: {' '.join(TARGETS)})",
    )
    add(
        "--omegas",
        type=between(float, MIN_OMEGA, MAX_OMEGA),
        nargs="+",
        default=OMEGAS,
        metavar="OMEGA",
        help=f"the stops of the omega slider, each from {MIN_OMEGA:g} to {MAX_OMEGA:g} "
        f"(default: {len(OMEGAS)} from {OMEGAS[0]:g} to {OMEGAS[-1]:g})",
    )
    add("--title", default=TITLE, metavar="TEXT", help="the page's heading")
    return parser


def run(options: argparse.Namespace) -> None:
    out: Path = options.out
    if out.is_dir():
        raise CommandError(f"--out must name a file, and {out} is a folder")
    if out.exists() and not options.force:
        raise CommandError(f"{out} exists; pass --force to replace it, or choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    every = (*TARGETS, *NAMES)  # GELU first, so that the page opens on it
    targets = [name for given in options.targets for name in (every if given == _ALL else [given])]
    content = page(targets, options.omegas, options.title).encode()
    write_atomically(out, content)
    print(f"Saved {out} ({len(content) / 1000:,.0f} kB). Open {out.resolve().as_uri()}")
