"""The stages: which commands each one runs."""

import platform
import shutil
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpu_support import records
from gpu_support.running import ROOT, SITE, Stage

WHEELS = ROOT / "build" / "wheels"
# What a machine that is set up for PyTorch and pytest most often lacks.
REQUIREMENTS = ["pydantic>=2", "jsonschema", "setuptools>=77,<82"]
PEERS = ["liger-kernel"]  # without their requirements, which are torch and Triton
BACKENDS = ("cuda", "triton")
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
NCU_SECTIONS = ("SpeedOfLight", "LaunchStats", "Occupancy", "WarpStateStats")
# These use no GPU, and would only take the processors.
HOST_TESTS = ("test_build*", "test_cuda_kernels.py", "test_*_code.py", "ptx/*")
# For each backend, pytest's -k, and what a rehearsal takes of that.
TESTS = {
    "cuda": ("(cuda or gpu) and not triton", "test_gpu_check or for_a_gpu"),
    "triton": ("triton", "test_every_result_at_once"),
}

PYTHON = [sys.executable, "-m"]
PIP = [*PYTHON, "pip", "--disable-pip-version-check"]
PYTEST = [*PYTHON, "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
LOAD = "import sys; from fourier_act.backends import load; load(*sys.argv[1:])"


class Cases(NamedTuple):
    """Of a suite, as pytest's -k: those with a target of docs/gpu.md, and a rehearsal's few."""

    targeted: str
    rehearsed: str


# The most important first.
SUITES = {
    "fourier": Cases("not K21", "bfloat16 and (1x768 or 8x197x768) and not (K21 or 128x)"),
    "llama": Cases("", ""),
    "gated": Cases("separate or geglu", "separate and bfloat16"),
    "blocks": Cases("feed_forward and dropout", "feed_forward and dropout and 192x and float32"),
    "bandwidth": Cases("", "mpelu and bfloat16"),
}
HEADLINES = ("fourier", "llama")  # whose times are in the summary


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


def unpack(stage: Stage) -> None:
    """Nothing is installed into the Python environment, which may be read-only."""
    shutil.rmtree(SITE, ignore_errors=True)
    found = sorted(map(str, WHEELS.glob("*.whl")))
    stage.run({"pip": [*PIP, "install", "--no-index", "--no-deps", f"-t{SITE}", *found]})


def build(stage: Stage) -> None:
    """Meanwhile Triton fills its cache, as one process would take minutes to. Nothing is timed."""
    libraries = {"compile": [sys.executable, "setup.py", "build_ext", "--inplace"]}
    untimed = {
        suite: [*_bench(stage, "triton", suite), "--untimed"]
        for suite in ("gated", "blocks", "bandwidth")
    }
    untimed["bandwidth"].append(f"--numprocesses={stage.options.jobs // 2}")
    # A rehearsal's benchmarks need the CPU's library.
    for commands in (libraries, untimed) if stage.options.rehearse else (libraries | untimed,):
        stage.run(commands)
    # The build goes on without a library that does not compile, so ask for each backend.
    devices = {"cpu": "cpu"} | ({} if stage.options.rehearse else dict.fromkeys(BACKENDS, "cuda"))
    stage.run({name: [sys.executable, "-c", LOAD, name, on] for name, on in devices.items()})


def _bench(stage: Stage, backend: str, suite: str, is_whole: bool = False) -> list[str]:
    """Only a whole suite has its torch.compile peers, which take longer than all the rest."""
    command = [*PYTHON, "bench", suite, f"--out={stage.folder}"]
    if stage.options.rehearse:
        quickly = ["--no-compile", "--effort=0.01", "-k", SUITES[suite].rehearsed]
        return [*command, "--backend=cpu", *quickly]
    rest = (
        [f"--jobs={stage.options.jobs}"]
        if is_whole
        else ["--no-compile", "-k", SUITES[suite].targeted]
    )
    return [*command, f"--backend={backend}", *rest]


def time_suite(stage: Stage, backend: str, suite: str, is_whole: bool = False) -> None:
    stage.run({suite: _bench(stage, backend, suite, is_whole)})
    if found := records.read(stage.folder, suite):
        tables, record = found
        link = tables.relative_to(stage.options.out)
        stage.lines.append(f"- [{suite}]({link}): {records.tally(record)}")
        stage.quote([records.described(each) for each in records.targets(record)])
        if suite in HEADLINES:
            stage.lines += ["", *records.times(record), ""]


def bench(stage: Stage, backend: str) -> None:
    for suite in SUITES:
        if suite != "llama":  # Its own stage leaves nothing out.
            time_suite(stage, backend, suite, is_whole=True)


def tests(stage: Stage, backend: str) -> None:
    selection, rehearsed = TESTS[backend]
    command = [*PYTEST, f"--numprocesses={stage.options.jobs}", "--dist=loadgroup"]
    command += [f"--ignore-glob=*/{pattern}" for pattern in HOST_TESTS]
    selection = f"({selection}) and ({rehearsed})" if stage.options.rehearse else selection
    command += ["--continue-on-collection-errors", "--durations=20", "-k", selection]
    stage.run({"pytest": command}, OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")


def _under(stage: Stage, tool: str, *arguments: str) -> list[str]:
    """The start of a command that runs under one of the CUDA toolkit's tools."""
    if stage.options.rehearse:
        return []
    return [shutil.which(tool) or f"/usr/local/cuda/bin/{tool}", *arguments]


def sanitize(stage: Stage) -> None:
    each_path = [*PYTEST, "tests/backends/test_gpu.py::test_each_path", "-k"]
    # PyTorch makes API calls that it expects to fail.
    flags = ["--error-exitcode=99", "--report-api-errors=no", "--launch-timeout=0"]
    flags.append("--target-processes=application-only")
    commands = {
        f"{tool}-{backend}": [
            *_under(stage, "compute-sanitizer", f"--tool={tool}", *flags),
            *each_path,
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
    stage.run({"ncu": [*_under(stage, "ncu", *flags), *PYTHON, "bench.launch", *names]})
    stage.lines.append(f"- Each kernel's counters are in [the log]({stage.name}/ncu.log).")


# A stage for each backend, because one illegal access fails all later work of its process.
_TIMINGS = {
    f"{backend}-{suite}": partial(time_suite, backend=backend, suite=suite)
    for suite in SUITES
    for backend in BACKENDS
}
STAGES: dict[str, Callable[[Stage], None]] = {
    "wheels": wheels,
    "unpack": unpack,
    "build": build,
    **_TIMINGS,
    **{f"{backend}-tests": partial(tests, backend=backend) for backend in BACKENDS},
    **{f"{backend}-bench": partial(bench, backend=backend) for backend in BACKENDS},
    "sanitize": sanitize,
    "profile": profile,
}
# Triton needs no build, so the first figures come before one can fail.
USUAL = list(dict.fromkeys(["triton-fourier", "build", *_TIMINGS]))
