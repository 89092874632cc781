"""Checks a case, times it and weighs it."""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from unittest import mock

import pytest
import torch
from torch._inductor import config as inductor

from bench import checks, counts, machine, memory, timing
from bench.case import Case, Contender

# Of a case's seconds. A GPU's steps are shorter and steadier than a CPU's.
GPU_SHARE = 0.1


@dataclass(frozen=True)
class Settings:
    effort: float = 1.0
    compile: bool = True
    timed: bool = True  # If not, a case only fills the compilers' caches.


@dataclass
class Measurement:
    name: str
    samples: dict[str, list[float]]  # seconds, for each pass
    backend: str | None = None
    moved_bytes: dict[str, int] | None = None  # the least that each pass can read and write
    kept_bytes: int | None = None
    kept_tensors: int | None = None
    peak_bytes: int | None = None
    operators: int | None = None  # of forward plus backward, and likewise the next two
    traffic_bytes: int | None = None
    multiplications: int | None = None


Record = Callable[[list[Measurement]], None]  # the `record` fixture


def measure(build: Callable[[], Case], seconds: float, settings: Settings) -> list[Measurement]:
    torch.manual_seed(0)
    case = build()
    case.contenders = [each for each in case.contenders if settings.compile or not each.compiled]
    if any(contender.compiled for contender in case.contenders):
        # Earlier cases' graphs would add their guards to each call, and reach the recompile limit.
        torch.compiler.reset()
        # Inductor must not reuse a choice of tiles that it timed while other processes had the GPU.
        inductor.autotune_local_cache = False
    checks.check(case)
    if not settings.timed:
        pytest.skip("compiled, and not timed")
    timed = timing.interleave(case, seconds * (GPU_SHARE if machine.GPU else 1), settings.effort)
    return [
        Measurement(
            contender.name,
            samples,
            contender.backend,
            _moved_bytes(case, contender),
            *memory.kept_for_backward(case, contender),
            memory.peak_of_step(case, contender)
            if case.whole_model or contender.optimizer
            else None,
            *(counts.of_step(case, contender) if case.counted and not contender.compiled else ()),
        )
        for contender, samples in zip(case.contenders, timed, strict=True)
    ]


def measure_under(
    environment: dict[str, str], build: Callable[[], Case], seconds: float, settings: Settings
) -> list[Measurement]:
    """In a new process, for variables that are read at start-up."""
    if not settings.timed:
        return measure(build, seconds, settings)
    with (
        mock.patch.dict(os.environ, environment),
        ProcessPoolExecutor(1, get_context("spawn")) as process,
    ):
        return process.submit(measure, build, seconds, settings).result()


def _moved_bytes(case: Case, contender: Contender) -> dict[str, int] | None:
    moves = contender.moves or case.moves
    if moves is None:
        return None
    sizes = [count * case.elements * case.dtype.itemsize for count in (*moves, sum(moves))]
    return dict(zip(timing.PASSES, sizes, strict=True))
