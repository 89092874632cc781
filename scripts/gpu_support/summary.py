"""Keeps summary.md, and the archive, up to date with each stage's latest report."""

import argparse
import datetime
import platform
import re
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from gpu_support import records
from gpu_support.running import ROOT, Stage
from gpu_support.stages import BACKENDS, STAGES, SUITES

REPORT = "report.md"


def _answer(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=30
        ).strip()
    return ""


def gpus() -> str:
    answer = _answer("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    return "; ".join(line.replace(", ", ", driver ") for line in answer.splitlines())


def facts(options: argparse.Namespace) -> str:
    """Each report has them, since a summary may hold the stages of several runs."""
    found = ["Rehearsal on the CPU" if options.rehearse else gpus() or "No GPU"]
    found += [f"--jobs {options.jobs}", f"Python {platform.python_version()}"]
    for package in ("torch", "triton"):
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    found += [f"nvcc {n}" for n in re.findall(r"release ([\d.]+)", _answer("nvcc", "--version"))]
    if commit := _answer("git", "describe", "--always", "--dirty"):
        found.append(f"commit {commit}")
    return ", ".join([*found, datetime.date.today().isoformat()]) + "."


def _overview(out: Path) -> Iterator[str]:
    yield "| Suite | cuda | triton | triton's time / cuda's, geometric mean |"
    yield "|---|---|---|---|"
    for suite in SUITES:
        found = [records.read(out / f"{backend}-{suite}", suite) for backend in BACKENDS]
        cuda, triton = (each and each[1] for each in found)
        tallies = [records.tally(each) if each else "not timed" for each in (cuda, triton)]
        ratio = records.time_ratio(triton, cuda) if cuda and triton else None
        yield f"| {suite} | {' | '.join(tallies)} | {f'{ratio:.3f}' if ratio else ''} |"


def publish(stage: Stage, report: str) -> None:
    out, archive = stage.options.out, stage.options.archive
    (stage.folder / REPORT).write_text(report, encoding="utf-8")
    paths = [out / name / REPORT for name in STAGES]
    parts = ["# GPU check", "Written by `python scripts/gpu_check.py`.", "\n".join(_overview(out))]
    parts += [path.read_text(encoding="utf-8") for path in paths if path.exists()]
    (out / "summary.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    if archive:
        scratch = archive.with_name(archive.name + ".new")
        with tarfile.open(scratch, "w:gz") as packed:
            packed.add(out, out.name)
        scratch.replace(archive)
