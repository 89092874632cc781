"""Builds the package in this checkout, then times and tests it on the GPU, with no network.

Each stage runs alone too, and leaves its report and logs whatever becomes of the others.
docs/gpu.md describes the stages. This imports only the standard library.
"""

import argparse
import datetime
import json
import os
import platform
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WHEELS, SITE = ROOT / "build" / "wheels", ROOT / "build" / "gpu-site"
# What a machine that is set up for PyTorch and pytest most often lacks.
REQUIREMENTS = ["pydantic>=2", "jsonschema", "setuptools>=77,<82"]
PEERS = ["liger-kernel"]  # without their requirements, which are torch and Triton
BACKENDS = ("cuda", "triton")
SUITES = ("fourier", "gated", "blocks", "bandwidth")
# What matters most, in order: each suite's cases that are timed before anything is tested.
HEADLINES = {
    "fourier": "x197x768 and not per_channel and not K21",
    "blocks": "bfloat16 and dropout",
    "patched": "bfloat16 and ViT and training",
}
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
NCU_SECTIONS = ("SpeedOfLight", "LaunchStats", "Occupancy", "WarpStateStats")
# These use no GPU, and would only take the processors.
HOST_TESTS = ("test_build*", "test_cuda_kernels.py", "test_*_code.py", "ptx/*")
REHEARSED_CASES = (
    "(bfloat16 and (bench_fourier or separate or mpelu) and not K21 and not 128x)"
    " or (float32 and feed_forward and 192x768 and dropout)"
)
REHEARSED_HEADLINES = {"fourier": "8x197x768-bfloat16 and not 128x", "blocks": REHEARSED_CASES}
SECONDS_TO_STOP, MOST_LINES = 15, 30

PYTHON = [sys.executable, "-m"]
PIP = [*PYTHON, "pip", "--disable-pip-version-check"]
PYTEST = [*PYTHON, "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
LOAD = "import sys; from fourier_act.backends import load; load(*sys.argv[1:])"


@dataclass
class Stage:
    """Runs a stage's commands, and collects its report."""

    name: str
    options: argparse.Namespace
    deadline: float
    lines: list[str] = field(default_factory=list)
    passed: bool = True
    started: float = field(default_factory=time.monotonic)

    def log(self, name: str) -> Path:
        return Path(self.options.out, "logs", f"{self.name}.{name}.log")

    def run(self, commands: dict[str, list[str]], **variables: str) -> None:
        """All at once, each into a log of its name."""
        paths = [ROOT, ROOT / "kernels", SITE, *filter(None, [os.environ.get("PYTHONPATH")])]
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
        if self.options.rehearse:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        processes = {}
        try:
            for name, command in commands.items():
                with self.log(name).open("w", encoding="utf-8") as log:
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
            self._report(name, "**out of time**" if process in late else "", process.returncode)

    def _report(self, name: str, verdict: str, status: int) -> None:
        verdict = verdict or (f"**failed** with status {status}" if status else "ok")
        self.passed &= verdict == "ok"
        lines = self.log(name).read_text(encoding="utf-8", errors="replace").strip().splitlines()
        self.lines.append(f"- {name}: {verdict}")
        telling = r"(FAILED|ERROR|SKIPPED) |=* ?\d+ (passed|failed|error)|=+ \w+ SUMMARY"
        shown = [line for line in lines if re.match(telling, line)]
        self.quote(shown or lines[-5:] * (verdict != "ok"))

    def quote(self, lines: list[str]) -> None:
        if len(lines) > MOST_LINES:
            lines = [*lines[: MOST_LINES - 1], f"({len(lines) - MOST_LINES} more)", lines[-1]]
        if lines:
            self.lines += ["", *(f"      {line[:200]}" for line in lines), ""]

    def publish(self, verdict: str = "unfinished") -> str:
        """Brings the stage's report, the summary and the archive up to date."""
        title = f"## {self.name}: {verdict} in {time.monotonic() - self.started:.0f} s"
        report = "\n".join([title, "", _facts(self.options), "", *self.lines]).strip()
        if self.name != "wheels":  # which runs on another machine, and is no result
            _save(self.name, report, self.options)
        return report

    def under(self, tool: str, *arguments: str) -> list[str]:
        """The start of a command that runs under one of the CUDA toolkit's tools."""
        if self.options.rehearse:
            return []
        return [shutil.which(tool) or f"/usr/local/cuda/bin/{tool}", *arguments]


Process = subprocess.Popen[bytes]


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


def wheels(stage: Stage) -> None:
    platforms = [f"--platform=manylinux_2_{n}_{platform.machine()}" for n in (17, 28)]
    platforms.append(f"--platform=manylinux2014_{platform.machine()}")
    fresh = WHEELS.with_suffix(".new")  # Two versions of one package would stop the install.
    shutil.rmtree(fresh, ignore_errors=True)
    download = [*PIP, "download", "--only-binary=:all:", f"--dest={fresh}", *platforms]
    download.append(f"--python-version={stage.options.python}")
    stage.run({"requirements": download + REQUIREMENTS + stage.options.also})
    stage.run({"peers": [*download, "--no-deps", *PEERS]})
    if stage.passed:
        shutil.rmtree(WHEELS, ignore_errors=True)
        fresh.rename(WHEELS)


def _unpack_wheels(stage: Stage) -> None:
    """Nothing is installed into the Python environment, which may be read-only."""
    if found := sorted(map(str, WHEELS.glob("*.whl"))):
        shutil.rmtree(SITE, ignore_errors=True)
        stage.run({"wheels": [*PIP, "install", "--no-index", "--no-deps", f"-t{SITE}", *found]})


def glance(stage: Stage) -> None:
    """FAct beside a copy and GELU, before the build: on Triton, and on CUDA if that is built."""
    _unpack_wheels(stage)
    _time_headline(stage, "fourier")


def headlines(stage: Stage) -> None:
    for suite in HEADLINES:
        _time_headline(stage, suite)


def _time_headline(stage: Stage, suite: str) -> None:
    """With no torch.compile peer, which takes longer to compile than all of this takes to time."""
    cases = (REHEARSED_HEADLINES if stage.options.rehearse else HEADLINES).get(suite)
    if cases is None:
        return
    folder = stage.options.out / stage.name
    if record := _time(stage, suite, folder, ["--no-compile", "-k", cases]):
        stage.lines += ["", *_times(record), ""]
    stage.publish()


def build(stage: Stage) -> None:
    _unpack_wheels(stage)
    stage.run({"compile": [sys.executable, "setup.py", "build_ext", "--inplace"]})
    # The build goes on without a library that does not compile, so ask for each backend.
    targets = {"cpu": "cpu"} | ({} if stage.options.rehearse else dict.fromkeys(BACKENDS, "cuda"))
    stage.run({name: [sys.executable, "-c", LOAD, name, on] for name, on in targets.items()})


def _tests(stage: Stage, selection: str, rehearsed: str) -> None:
    command = [*PYTEST, f"--numprocesses={stage.options.jobs}", "--dist=loadgroup"]
    command += [f"--ignore-glob=*/{pattern}" for pattern in HOST_TESTS]
    selection = f"({selection}) and {rehearsed}" if stage.options.rehearse else selection
    command += ["--continue-on-collection-errors", "--durations=20", "-k", selection]
    stage.run({"pytest": command}, OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")


# A stage for each backend, because one illegal access fails every later test of its process.
def cuda_tests(stage: Stage) -> None:
    _tests(stage, "(cuda or gpu) and not triton", "test_gpu_check")


def triton_tests(stage: Stage) -> None:
    _tests(stage, "triton", "test_every_result_at_once")


def bench(stage: Stage) -> None:
    """Suite by suite, so that the first have their results if time runs out."""
    options = stage.options
    arguments = ["--no-compile", "-k", REHEARSED_CASES] if options.rehearse else []
    for suite in SUITES:
        _time(stage, suite, options.out, [f"--jobs={options.jobs}", *arguments])
        stage.publish()


def _time(stage: Stage, suite: str, folder: Path, arguments: list[str]) -> dict[str, Any] | None:
    """Runs a suite and reports its targets. Returns its record, if it wrote one."""
    if time.monotonic() >= stage.deadline:
        stage.passed = False
        stage.lines.append(f"- {suite}: **not started: out of time**")
        return None
    started, effort = time.time(), ["--effort=0.01"] * stage.options.rehearse
    stage.run({suite: [*PYTHON, "bench", suite, f"--out={folder}", *effort, *arguments]})
    for path in (folder / each / f"{suite}.json" for each in (".", "partial")):
        if path.exists() and path.stat().st_mtime >= started:
            record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
            link = path.with_suffix(".md").relative_to(stage.options.out)
            stage.lines.append(f"- [{suite}]({link}): {'; '.join(_findings(record))}")
            stage.quote([_target(each) for each in record["targets"] if each["verdict"] != "met"])
            return record
    return None


def _times(record: dict[str, Any]) -> Iterator[str]:
    yield "| Case | Contender | Backend | Forward plus backward, ms |"
    yield "|---|---|---|---|"
    for entry in record["entries"]:
        names = [entry["case"], entry["name"], entry.get("backend") or ""]
        yield f"| {' | '.join(names)} | {1000 * entry['quartiles_s']['both'][1]:.4g} |"


def _findings(record: dict[str, Any]) -> Iterator[str]:
    times: dict[str, dict[tuple[str, str], float]] = {}
    for entry in record["entries"]:
        if backend := entry.get("backend"):
            median = entry["quartiles_s"]["both"][1]
            times.setdefault(backend, {})[entry["case"], entry["name"]] = median
    for backend in times:
        verdicts = [each["verdict"] for each in record["targets"] if each["backend"] == backend]
        yield f"{backend} meets {verdicts.count('met')} of {len(verdicts)} targets"
    if times.keys() >= set(BACKENDS):
        ratios = [times["triton"][case] / seconds for case, seconds in times["cuda"].items()]
        yield f"triton takes {statistics.geometric_mean(ratios):.3f}x cuda's time (geometric mean)"


def _target(target: dict[str, Any]) -> str:
    measured = f"{target['measured']:.4g}{target['unit']}" if "measured" in target else ""
    return "{verdict} on {backend}: {case}: {what} ".format(**target) + measured


def sanitize(stage: Stage) -> None:
    tests = [*PYTEST, "tests/backends/test_gpu.py::test_each_path", "-k"]
    # PyTorch makes API calls that it expects to fail.
    flags = "--error-exitcode=99 --report-api-errors=no --target-processes=application-only"
    commands = {
        f"{tool}-{backend}": [
            *stage.under(
                "compute-sanitizer", f"--tool={tool}", "--launch-timeout=0", *flags.split()
            ),
            *tests,
            backend,
        ]
        for tool in (SANITIZERS[:1] if stage.options.rehearse else SANITIZERS)
        for backend in (["triton"] if stage.options.rehearse else BACKENDS)
    }
    # In the caching allocator's blocks, an access beyond a tensor would go unseen.
    stage.run(commands, PYTORCH_NO_CUDA_MEMORY_CACHING="1", OMP_NUM_THREADS="1")


def profile(stage: Stage) -> None:
    flags = ["--clock-control", "none", "--profile-from-start", "off", "--nvtx"]
    flags += [word for section in NCU_SECTIONS for word in ("--section", section)]
    names = ["relu"] * stage.options.rehearse
    stage.run({"ncu": [*stage.under("ncu", *flags), *PYTHON, "bench.launch", *names]})
    report = stage.log("ncu").relative_to(stage.options.out)
    stage.lines.append(f"- Each kernel's counters are in [{report}]({report}).")


STAGES: dict[str, Callable[[Stage], None]] = {
    function.__name__.replace("_", "-"): function
    for function in (
        wheels,
        glance,
        build,
        headlines,
        cuda_tests,
        triton_tests,
        bench,
        sanitize,
        profile,
    )
}
USUAL = ("glance", "build", "headlines", "cuda-tests", "triton-tests", "bench")


def _answer(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=30
        ).strip()
    return ""


def gpus() -> str:
    answer = _answer("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    return "; ".join(line.replace(", ", ", driver ") for line in answer.splitlines())


def _facts(options: argparse.Namespace) -> str:
    facts = ["Rehearsal on the CPU" if options.rehearse else gpus() or "No GPU"]
    facts += [f"--jobs {options.jobs}", f"Python {platform.python_version()}"]
    for package in ("torch", "triton"):
        with suppress(metadata.PackageNotFoundError):
            facts.append(f"{package} {metadata.version(package)}")
    facts += [f"nvcc {n}" for n in re.findall(r"release ([\d.]+)", _answer("nvcc", "--version"))]
    if commit := _answer("git", "describe", "--always", "--dirty"):
        facts.append(f"commit {commit}")
    return ", ".join([*facts, datetime.date.today().isoformat()]) + "."


def run_stage(name: str, options: argparse.Namespace, deadline: float) -> bool:
    stage = Stage(name, options, deadline)
    try:
        STAGES[name](stage)
    except (OSError, ValueError, KeyError) as error:  # such as a missing tool or a cut-off result
        stage.passed = False
        stage.lines.append(f"- **{type(error).__name__}**: {error}")
    print(stage.publish("passed" if stage.passed else "FAILED"), end="\n\n", flush=True)
    return stage.passed


def _save(name: str, report: str, options: argparse.Namespace) -> None:
    logs = options.out / "logs"
    (logs / f"{name}.md").write_text(report, encoding="utf-8")
    reports = [logs / f"{each}.md" for each in STAGES]
    parts = [path.read_text(encoding="utf-8") for path in reports if path.exists()]
    summary = "\n\n".join(["# GPU check", "Written by `python scripts/gpu_check.py`.", *parts])
    (options.out / "summary.md").write_text(summary + "\n", encoding="utf-8")
    if options.archive:
        scratch = options.archive.with_name(options.archive.name + ".new")
        with tarfile.open(scratch, "w:gz") as archive:
            archive.add(options.out, options.out.name)
        scratch.replace(options.archive)


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}; or {', '.join(USUAL)}")
    add("--out", type=Path, help="default: bench/results/gpu, or build/rehearsal")
    add("--archive", type=Path, metavar="FILE", help="pack the results into this .tar.gz too")
    add("--minutes", type=float, default=9, help="the limit in all; a stage gets half at most")
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="processes")
    add("--rehearse", action="store_true", help="run a little of each stage on the CPU")
    add("--python", default="3.12", metavar="VERSION", help="wheels: that of the GPU machine")
    add("--also", action="append", default=[], metavar="PACKAGE", help="wheels: one more")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"STAGE must be among {', '.join(STAGES)}, got {', '.join(unknown)}")
    if options.jobs < 1 or not 0 < options.minutes < float("inf"):
        parser.error("--jobs and --minutes must be above 0")
    if options.stages != ["wheels"] and not options.rehearse and not gpus():
        parser.error("nvidia-smi lists no GPU; --rehearse tries the stages on the CPU")
    only_build = options.rehearse or options.stages == ["wheels"]
    usual = ROOT / ("build/rehearsal" if only_build else "bench/results/gpu")
    options.out = (options.out or usual).resolve()
    if options.archive and options.out in options.archive.resolve().parents:
        parser.error(f"--archive must lie outside {options.out}, which it holds")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = _options(arguments)
    (options.out / "logs").mkdir(parents=True, exist_ok=True)
    if options.archive:
        options.archive.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the commands are stopped
    seconds, failed = 60 * options.minutes, []
    end = time.monotonic() + seconds
    for name in options.stages or USUAL:
        if time.monotonic() >= end:
            failed.append(f"{name} (not started: out of time)")
        elif not run_stage(name, options, min(end, time.monotonic() + seconds / 2)):
            failed.append(name)
    print(f"Failed: {', '.join(failed)}." if failed else "Passed.", f"See {options.out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
