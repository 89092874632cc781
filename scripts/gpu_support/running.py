"""Runs a stage's commands until its deadline, and notes what became of each."""

import argparse
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / "build" / "gpu-site"  # where the wheels are unpacked
SECONDS_TO_STOP, MOST_LINES = 15, 30
# The lines of pytest and of the sanitizer that are worth quoting.
TELLING = re.compile(r"(FAILED|ERROR|SKIPPED) |=* ?\d+ (passed|failed|error)|=+ \w+ SUMMARY")

Process = subprocess.Popen[bytes]


@dataclass
class Stage:
    name: str
    options: argparse.Namespace
    deadline: float
    lines: list[str] = field(default_factory=list)  # of its report
    passed: bool = True

    @property
    def folder(self) -> Path:
        """For its logs and results."""
        return Path(self.options.out, self.name)

    def run(self, commands: dict[str, list[str]], **variables: str) -> None:
        """All at once, each into a log of its name."""
        if time.monotonic() >= self.deadline:
            self.fail(f"{', '.join(commands)}: **not started: out of time**")
            return
        paths = [ROOT, ROOT / "kernels", SITE, *filter(None, [os.environ.get("PYTHONPATH")])]
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
        if self.options.rehearse:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        processes = {}
        try:
            for name, command in commands.items():
                with (self.folder / f"{name}.log").open("w", encoding="utf-8") as log:
                    print(shlex.join(command), file=log, flush=True)
                    processes[name] = subprocess.Popen(
                        command,
                        cwd=ROOT,
                        env=os.environ | variables,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
            late = _wait(processes.values(), self.deadline)
        finally:
            _stop(processes.values())
        for name, process in processes.items():
            self._note(name, process in late, process.returncode)

    def _note(self, name: str, is_late: bool, status: int) -> None:
        log = (self.folder / f"{name}.log").read_text(encoding="utf-8", errors="replace")
        lines = log.strip().splitlines()
        shown = list(filter(TELLING.match, lines))
        if is_late or status:
            verdict = "**out of time**" if is_late else f"**failed** with status {status}"
            self.fail(f"{name}: {verdict}")
            shown = shown or lines[-5:]
        else:
            self.lines.append(f"- {name}: ok")
        self.quote(shown)

    def fail(self, reason: str) -> None:
        self.passed = False
        self.lines.append(f"- {reason}")

    def quote(self, lines: list[str]) -> None:
        if len(lines) > MOST_LINES:
            lines = [*lines[: MOST_LINES - 1], f"({len(lines) - MOST_LINES} more)", lines[-1]]
        if lines:
            self.lines += ["", *(f"      {line[:200]}" for line in lines), ""]


def _wait(processes: Iterable[Process], deadline: float) -> list[Process]:
    """Returns those that still run."""
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
    return [process for process in processes if process.poll() is None]


def _stop(processes: Iterable[Process]) -> None:
    """Ctrl-C comes first, at which pytest reports what it has."""
    running = [process for process in processes if process.poll() is None]
    for number in (signal.SIGINT, signal.SIGKILL):
        for process in running:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        _wait(running, time.monotonic() + SECONDS_TO_STOP)
