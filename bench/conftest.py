"""Joins the suites to pytest-benchmark, and writes their reports when the session ends."""

import copy
import os
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from bench import ENVIRONMENT, machine, writing
from bench.measure import Measurement, Record, Settings
from bench.results import Entry, Outcome
from fourier_act.backends import cpu

OUTCOMES = pytest.StashKey[dict[ModuleType, list[Outcome]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--out", type=Path)
    parser.addoption("--effort", type=float, default=1.0)
    parser.addoption("--no-compile", action="store_true")
    parser.addoption("--untimed", action="store_true")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[OUTCOMES] = {}
    # ATEN_CPU_CAPABILITY=avx2 then holds our kernels to that instruction set, as it does the peers.
    if not machine.GPU and torch.backends.cpu.get_cpu_capability() == "AVX2":
        held = ExitStack()
        held.enter_context(cpu.use_instruction_set("avx2"))
        config.add_cleanup(held.close)


@pytest.fixture
def settings(request: pytest.FixtureRequest) -> Settings:
    option = request.config.option
    return Settings(option.effort, not option.no_compile, not option.untimed)


@pytest.fixture
def record(request: pytest.FixtureRequest, benchmark: BenchmarkFixture) -> Record:
    """Files each pass of each contender as a benchmark of its own.

    pytest-benchmark's loop times one function to the end, so it cannot interleave. It is handed
    the samples instead, and does the statistics, saving and comparing.
    """
    case = benchmark.param or benchmark.name

    def filed(measured: Measurement) -> Entry:
        entry = Entry(measured, {})
        for of, samples in measured.samples.items():
            one = copy.copy(benchmark)
            suffix = f" {measured.name}{f' ({measured.backend})' * bool(measured.backend)}, {of}"
            one.name, one.fullname = benchmark.name + suffix, benchmark.fullname + suffix
            one.group, one.extra_info = f"{case}, {of}", writing.sizes(entry)
            metadata = one._make_stats(iterations=1)  # type: ignore[no-untyped-call]
            for seconds in samples:
                metadata.update(seconds)
            entry.stats[of] = metadata.stats
        return entry

    def record(measurements: list[Measurement]) -> None:
        outcome = Outcome(case, benchmark.params or {}, [filed(each) for each in measurements])
        request.config.stash[OUTCOMES].setdefault(request.module, []).append(outcome)

    benchmark._mode = "interleaved"  # or it warns that its own loop never ran
    return record


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, exitstatus: int, config: pytest.Config
) -> None:
    narrowed = "deselected" in terminalreporter.stats or any("::" in a for a in config.args)
    reasons = {
        "only some cases": narrowed,
        "a case failed, or the run was stopped": exitstatus != pytest.ExitCode.OK,
        "no torch.compile peers, so ratios are to eager ones alone": config.option.no_compile,
        "fewer samples than usual": config.option.effort < 1,
        "not started by python -m bench": not ENVIRONMENT.items() <= os.environ.items(),
    }
    caveats = [reason for reason, applies in reasons.items() if applies]
    for module, outcomes in config.stash[OUTCOMES].items():
        folder = config.option.out or Path(__file__).parent / "results" / machine.folder_name()
        suite = module.__name__.rpartition(".")[2]
        path = writing.write(suite, module.report, outcomes, folder, caveats)
        terminalreporter.write_line(f"\n{path.read_text(encoding='utf-8')}\nWrote {path}")
