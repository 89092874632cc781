"""Times a case's contenders in turns, so that a machine that drifts treats them all alike."""

import gc
import math
import random
import statistics
import time
from typing import Any

import torch

from bench import machine
from bench.case import Case, Contender

PASSES = ("forward", "backward", "both")
MOST_ROUNDS = 25
# A step that takes longer than this does not notice what the one before left in the caches.
LONG_STEP = 0.05
# A GPU spins for this many cycles, about a millisecond, while the host queues a step. Otherwise the
# events would time the host, which takes as long as these kernels do.
HEAD_START = 2_000_000


def _record_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


def _between(start: Any, end: Any) -> float:
    return float(end - start if isinstance(start, float) else start.elapsed_time(end) / 1000)


def step(case: Case, contender: Contender) -> tuple[Any, Any, Any]:
    """Forward and backward, and the three instants around them. Results are freed afterwards."""
    call, inputs, upstream = contender.call, case.inputs_for(contender), case.upstream
    by_events = machine.GPU and not case.host_bound
    now = _record_event if by_events else time.perf_counter
    if by_events and contender.optimizer is None:  # A whole training step counts its host time.
        torch.cuda._sleep(HEAD_START)  # type: ignore[no-untyped-call]
    start = now()
    output = call(*inputs)
    middle = now()
    if torch.is_grad_enabled():
        output.backward(upstream)
    if contender.optimizer is not None:
        contender.optimizer.step()
    end = now()
    case.clear_gradients(contender)
    return start, middle, end


def _turn(case: Case, contender: Contender, steps: int) -> list[tuple[float, float, float]]:
    with contender.running():
        instants = [step(case, contender) for _ in range(steps)]
    if machine.GPU:
        torch.cuda.synchronize()
    return [(_between(a, b), _between(b, c), _between(a, c)) for a, b, c in instants]


def _warm_up(case: Case, contender: Contender) -> float:
    """Returns the rough time of a step."""
    first = _turn(case, contender, 1)[0][-1]
    return first if first > LONG_STEP else min(both for *_, both in _turn(case, contender, 5))


def interleave(case: Case, seconds: float, effort: float) -> list[dict[str, list[float]]]:
    """Each contender's samples of each pass, from about `seconds * effort` of running it."""
    estimates = {contender: _warm_up(case, contender) for contender in case.contenders}
    affordable = seconds / statistics.mean(estimates.values())
    rounds = max(2, round(effort * min(max(affordable, case.fewest_rounds), MOST_ROUNDS)))
    samples: dict[Contender, list[tuple[float, ...]]] = {each: [] for each in case.contenders}
    order, shuffle = list(case.contenders), random.Random(0).shuffle
    gc.collect()
    gc.disable()
    try:
        for _ in range(rounds):
            shuffle(order)
            for contender in order:
                steps = math.ceil(seconds * effort / rounds / estimates[contender])
                untimed = int(estimates[contender] < LONG_STEP)
                samples[contender] += _turn(case, contender, untimed + steps)[untimed:]
    finally:
        gc.enable()
    return [
        dict(zip(PASSES, map(list, zip(*steps, strict=True)), strict=True))
        for steps in samples.values()
    ]
