"""Each activation beside the faster of eager PyTorch and torch.compile."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import nn

import fourier_act as fa
from bench import machine, plain
from bench.case import Case, Contender, compiled, elementwise, ours, peers
from bench.measure import Measurement, Record, Settings, measure
from bench.results import Bar, Outcome, Report, Table, Target, detailed, digits, milliseconds

SECONDS = 0.1
OURS, PEER, FLOOR = "fourier-act", "PyTorch", "nn.ReLU"
NAMES = sorted(set(fa.ELEMENTWISE_ACTIVATIONS) - {"fourier"})
# One does nothing, and the other is mostly a matrix product.
OUTSIDE_THE_MEANS = ("identity", "maxout")
MEAN_WITH_AVX512 = {"float32": 3.3, "bfloat16": 3.7}
MEAN_OTHERWISE = {"float32": 2.8, "bfloat16": 3.0}
# Within this multiple of nn.ReLU's time, an activation is at the memory limit.
NEAR_THE_FLOOR = 1.35
# As a codec has them: (batch, channels, time).
AUDIO = (4, 96, 3152)
GROUPS = 8
IMPORT = """
import time, torch
start = time.perf_counter()
import fourier_act
print(time.perf_counter() - start)
"""


def as_trained(name: str, channels: int | None, dtype: torch.dtype) -> nn.Module:
    """Its channels differ, and softexp is off 0, where the peer's formula is 0/0."""
    module = fa.get_activation(name, channels, device=machine.DEVICE, dtype=dtype)
    if name not in ("raf", "maxout"):
        for parameter in module.parameters():
            shift = torch.empty_like(parameter).uniform_(0.1, 0.14)
            parameter.data += shift * torch.randn_like(parameter).sign()
    return module


def build(
    name: str, dtype: torch.dtype, shape: tuple[int, ...] = machine.SHAPE, shared: bool = False
) -> Case:
    module = as_trained(name, None if shared else shape[-1], dtype)
    eager, through_compile = peers(PEER, plain.twin(name, module, dtype), name)
    contenders = [*ours(OURS, module, name), eager, Contender(FLOOR, nn.ReLU(), "relu")]
    if name != "identity":  # which leaves nothing to compile
        contenders.append(through_compile)
    return elementwise(contenders, shape, dtype, random=name == "eelu")


@pytest.mark.parametrize("dtype", machine.DTYPES)
@pytest.mark.parametrize("name", NAMES)
def bench_activation(record: Record, settings: Settings, name: str, dtype: str) -> None:
    record(measure(partial(build, name, machine.DTYPES[dtype]), SECONDS, settings))


def _in_audio(name: str, dtype: torch.dtype) -> Case:
    module = as_trained(name, AUDIO[1], dtype)
    module.axis = 1  # type: ignore[assignment]
    twin = plain.Formula(partial(plain.channels_first, name), module, dtype)
    return elementwise([*ours(OURS, module, name), *peers(PEER, twin, name)], AUDIO, dtype)


def _in_groups(dtype: torch.dtype) -> Case:
    placement: dict[str, Any] = {"device": machine.DEVICE, "dtype": dtype}
    module = fa.get_activation("raf", machine.SHAPE[-1], raf_groups=GROUPS, **placement)
    for parameter in module.parameters():
        parameter.data *= torch.empty_like(parameter).uniform_(0.95, 1.05)
    twin = plain.Formula(plain.grouped_raf, module, dtype)
    contenders = [*ours(OURS, module, "raf"), *peers(PEER, twin, "raf")]
    return elementwise(contenders, machine.SHAPE, dtype)


AS_IN_MODELS: dict[str, Callable[[torch.dtype], Case]] = {
    "snake_in_audio": partial(_in_audio, "snake"),
    "snake_beta_in_audio": partial(_in_audio, "snake_beta"),
    "raf_in_groups": _in_groups,
}


@pytest.mark.parametrize("dtype", machine.DTYPES)
@pytest.mark.parametrize("use", AS_IN_MODELS)
def bench_as_in_models(record: Record, settings: Settings, use: str, dtype: str) -> None:
    record(measure(partial(AS_IN_MODELS[use], machine.DTYPES[dtype]), SECONDS, settings))


def bench_import(record: Record) -> None:
    runs = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(6)]
    record([Measurement("import", {"both": runs[1:]})])  # The first may write bytecode.


def _speed_up(outcome: Outcome) -> float:
    return outcome.best(PEER).time() / outcome[OURS].time()


def _table(dtype: str, outcomes: dict[str, Outcome]) -> Table:
    header = ["Activation", "Forward, ms", "Backward, ms", "Both, ms", "GB/s", "Time / nn.ReLU"]
    header += ["Eager, ms", "Compiled, ms", "Speed-up", "Tensors kept: ours, eager, compiled"]
    rows = []
    for name, outcome in outcomes.items():
        fused, eager, through_compile = outcome[OURS], outcome[PEER], outcome.get(compiled(PEER))
        ran = filter(None, (fused, eager, through_compile))
        rows.append(
            (
                name,
                milliseconds(fused.time("forward")),
                milliseconds(fused.time("backward")),
                fused.shown(),
                "" if name in OUTSIDE_THE_MEANS else digits(fused.bandwidth()),
                digits(outcome.ratio(OURS, FLOOR)),
                eager.shown(),
                through_compile.shown() if through_compile else "",
                f"**{digits(_speed_up(outcome))}**",
                ", ".join(str(entry.measured.kept_tensors) for entry in ran),
            )
        )
    return Table(dtype, header, rows)


def _targets(dtype: str, outcomes: dict[str, Outcome]) -> list[Target]:
    speed_ups = {name: _speed_up(outcome) for name, outcome in outcomes.items()}
    target = partial(Target, dtype)
    counted = {name: n for name, n in speed_ups.items() if name not in OUTSIDE_THE_MEANS}
    targets = []
    if counted:
        wide = machine.facts()["instruction set"].startswith("avx512")
        goal = (MEAN_WITH_AVX512 if wide else MEAN_OTHERWISE)[dtype]
        mean = statistics.geometric_mean(counted.values())
        targets.append(target(f"speed-up, geometric mean of {len(counted)}", mean, at_least=goal))
    worst = min(speed_ups, key=speed_ups.__getitem__)
    targets.append(target(f"smallest speed-up: {worst}", speed_ups[worst], at_least=0.95))
    for name, speed_up in counted.items():
        if not list(fa.get_activation(name).parameters()):
            continue
        ratio = outcomes[name].ratio(OURS, FLOOR)
        if speed_up < 2 and ratio <= NEAR_THE_FLOOR:
            targets.append(
                target(f"time / {FLOOR}, learnable: {name}", ratio, at_most=NEAR_THE_FLOOR)
            )
        else:
            targets.append(target(f"speed-up, learnable: {name}", speed_up, at_least=2))
    return targets


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "The catalogue",
        "Speed-up over the faster of eager PyTorch and torch.compile, "
        f"forward plus backward at {machine.label(machine.SHAPE)}",
        line=1,
    )
    order: list[str] = []
    for dtype in machine.DTYPES:
        of_dtype = [o for o in outcomes if o.parameters.get("dtype") == dtype]
        for outcome in (o for o in of_dtype if "use" in o.parameters):
            case = f"{outcome.parameters['use'].replace('_', ' ')}, {dtype}"
            found.tables.append(detailed(case, outcome, OURS))
            found.targets.append(Target(case, "speed-up", _speed_up(outcome), at_least=2))
        ran = {o.parameters["name"]: o for o in of_dtype if "name" in o.parameters}
        if not ran:
            continue
        speed_ups = {name: _speed_up(outcome) for name, outcome in ran.items()}
        order += sorted(speed_ups.keys() - order, key=speed_ups.__getitem__, reverse=True)
        found.tables.append(_table(dtype, ran))
        found.targets += _targets(dtype, ran)
        found.panels[dtype] = [
            Bar(name, speed_ups[name], f"{digits(speed_ups[name])}x", speed_ups[name] >= 1)
            for name in order
            if name in speed_ups
        ]
    for entry in filter(None, (outcome.get("import") for outcome in outcomes)):
        what = "time after torch"
        found.targets.append(
            Target("import fourier_act", what, entry.time(), at_most=0.3, unit=" s", device=None)
        )
    return found
