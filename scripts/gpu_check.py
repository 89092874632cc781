"""Builds the package in this checkout, then times or tests it on the GPU, with no network.

Each stage runs alone too, and leaves its report and logs whatever becomes of the others.
docs/gpu.md describes the stages.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from gpu_support import stages, summary
from gpu_support.running import ROOT, Stage
from gpu_support.stages import STAGES, USUAL

# Of the time that is left, for any stage but the last. One that hangs must not take it all.
SHARE = 2 / 3


def run_stage(name: str, options: argparse.Namespace, deadline: float, facts: str) -> bool:
    stage, started = Stage(name, options, deadline), time.monotonic()
    shutil.rmtree(stage.folder, ignore_errors=True)  # No earlier result may pass for this run's.
    stage.folder.mkdir(parents=True)
    try:
        STAGES[name](stage)
    except OSError as error:  # such as a missing tool
        stage.fail(f"**{type(error).__name__}**: {error}")
    verdict, seconds = "passed" if stage.passed else "FAILED", time.monotonic() - started
    report = "\n".join([f"## {name}: {verdict} in {seconds:.0f} s", "", facts, "", *stage.lines])
    print(report.strip(), end="\n\n", flush=True)
    if name != "wheels":  # which runs on another machine, and is no result
        summary.publish(stage, report.strip())
    return stage.passed


def _stages_named(word: str) -> list[str]:
    """Without a backend's name, a word stands for the stages of both."""
    return [name for name in STAGES if word in (name, name.split("-")[-1])]


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add, others = parser.add_argument, " ".join(name for name in STAGES if name not in USUAL)
    add("stages", nargs="*", metavar="STAGE", help=f"default: {' '.join(USUAL)}; also {others}")
    add("--out", type=Path, help="default: bench/results/gpu, or build/rehearsal")
    add("--archive", type=Path, metavar="FILE", help="pack the results into this .tar.gz too")
    add("--minutes", type=float, default=9, help="the limit for all stages together")
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="processes")
    add("--rehearse", action="store_true", help="run a little of each stage on the CPU")
    add("--python", default="3.12", metavar="VERSION", help="wheels: that of the GPU machine")
    add("--also", action="append", default=[], metavar="PACKAGE", help="wheels: one more")
    options = parser.parse_args(arguments)
    if unknown := [word for word in options.stages if not _stages_named(word)]:
        parser.error(f"STAGE must be among {', '.join(STAGES)}, got {', '.join(unknown)}")
    if options.jobs < 1 or not 0 < options.minutes < float("inf"):
        parser.error("--jobs and --minutes must be above 0")
    if "wheels" in options.stages and options.stages != ["wheels"]:
        parser.error("wheels runs alone, on a machine with a network")
    if options.stages != ["wheels"] and not options.rehearse and not summary.gpus():
        parser.error("nvidia-smi lists no GPU; --rehearse tries the stages on the CPU")
    only_build = options.rehearse or options.stages == ["wheels"]
    usual = ROOT / ("build/rehearsal" if only_build else "bench/results/gpu")
    options.out = (options.out or usual).resolve()
    if options.archive and options.out in options.archive.resolve().parents:
        parser.error(f"--archive must lie outside {options.out}, which it holds")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = _options(arguments)
    if options.archive:
        options.archive.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the commands are stopped
    end, facts, failed = time.monotonic() + 60 * options.minutes, summary.facts(options), []
    names = [name for word in options.stages for name in _stages_named(word)] or USUAL
    if "wheels" not in names and any(stages.WHEELS.glob("*.whl")):
        names = ["unpack", *names]
    for index, name in enumerate(names, 1):
        now = time.monotonic()
        deadline = end if index == len(names) else now + SHARE * (end - now)
        if not run_stage(name, options, deadline, facts):
            failed.append(name)
    print(f"Failed: {', '.join(failed)}." if failed else "Passed.", f"See {options.out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
