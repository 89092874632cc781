"""`python -m bench`: runs each suite under pytest, in a process of its own."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from bench import BACKEND_VARIABLE, ENVIRONMENT, GPU_SUITES, SUITES

HERE = Path(__file__).parent
NOTHING_SELECTED = 5  # pytest's exit status


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be a number above 0, got {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Time fourier-act beside its peers, and write a table, JSON and a plot.",
        epilog="Other options go to pytest. Join a value to its option: --benchmark-save=before.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    names = f"{', '.join(SUITES)} (default: all of those); for a GPU also {', '.join(GPU_SUITES)}"
    add("suites", nargs="*", metavar="SUITE", help=names)
    add("-k", default="", metavar="EXPRESSION", help="select cases: -k 'raf and float32'")
    add("--out", metavar="DIR", help="default: bench/results/<hardware>")
    add("--effort", type=_positive, default=1.0, help="multiplies the time spent on each case")
    add("--no-compile", action="store_true", help="leave out the torch.compile peers")
    add("--cpu", action="store_true", help="use the CPU although there is a GPU")
    add("--backend", choices=("cpu", "cuda", "triton"), help="time it alone, as the default one")
    add("--jobs", type=int, default=1, help="first compile each case, in this many processes")
    return parser


def _pytest(suites: list[str], arguments: list[str], environment: dict[str, str]) -> int:
    files = [f"{HERE}/suites/{suite}.py" for suite in suites]
    command = [sys.executable, "-m", "pytest", *files, *arguments]
    return subprocess.run(command, env=environment, check=False).returncode


def main() -> int:
    parser = _parser()
    options, for_pytest = parser.parse_known_args()
    for suite in options.suites:
        if suite not in SUITES + GPU_SUITES:
            parser.error(f"SUITE must be one of {', '.join(SUITES + GPU_SUITES)}, got {suite!r}")
    if options.jobs < 1:
        parser.error(f"--jobs must be 1 or more, got {options.jobs}")

    if not any(option.startswith("--benchmark") for option in for_pytest):
        for_pytest.append("--benchmark-quiet")  # The suite's own table says the same.
    for_pytest += ["-k", options.k, f"--effort={options.effort}"]
    if options.out:
        for_pytest.append(f"--out={options.out}")
    if options.no_compile:
        for_pytest.append("--no-compile")
    environment = os.environ | ENVIRONMENT | ({"CUDA_VISIBLE_DEVICES": ""} if options.cpu else {})
    environment[BACKEND_VARIABLE] = options.backend or ""

    # Ctrl-C reaches pytest too, which is left to write what it has measured.
    interrupts = []
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    suites, statuses = options.suites or list(SUITES), set()
    if options.jobs > 1:  # What fails here fails again below.
        untimed = ["--untimed", "-q", "--tb=no", f"--numprocesses={options.jobs}"]
        _pytest(suites, [*for_pytest, *untimed], environment)
    for suite in suites:
        if interrupts:
            return 128 + signal.SIGINT
        statuses.add(_pytest([suite], for_pytest, environment))
    return max(statuses - {NOTHING_SELECTED}, key=abs, default=NOTHING_SELECTED)


if __name__ == "__main__":
    sys.exit(main())
