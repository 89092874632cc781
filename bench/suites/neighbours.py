"""An activation among other elementwise operators under torch.compile, beside its plain formula."""

import statistics
from functools import partial

import pytest
import torch
from torch import Tensor, nn

from bench import machine, plain
from bench.case import Case, Contender, elementwise, ours
from bench.measure import Record, Settings, measure
from bench.results import Outcome, Report, Table, Target, digits, milliseconds
from bench.suites import catalogue

SECONDS = 0.2
OURS, PEER = catalogue.OURS, "Plain formula"
NAMES = ["fourier", *(name for name in catalogue.NAMES if name not in catalogue.OUTSIDE_THE_MEANS)]
SHAPES = [(4, machine.WIDTH), machine.SHAPE]


class Surrounded(nn.Module):
    def __init__(self, act: nn.Module, w: nn.Parameter, b: nn.Parameter) -> None:
        super().__init__()
        self.act, self.w, self.b = act, w, b

    def forward(self, x: Tensor) -> Tensor:
        activated: Tensor = self.act(x * self.w + self.b)
        return x + activated * self.w


def build(name: str, shape: tuple[int, ...]) -> Case:
    module = catalogue.as_trained(name, shape[-1], torch.float32)
    twin = plain.twin(name, module, torch.float32)
    w, b = (nn.Parameter(torch.rand(shape[-1], device=machine.DEVICE)) for _ in range(2))
    contenders = ours(OURS, Surrounded(module, w, b), "same", compiled=True)
    contenders.append(Contender(PEER, Surrounded(twin, w, b), "same", compiled=True))
    return elementwise(contenders, shape, torch.float32, random=name == "eelu")


@pytest.mark.parametrize("shape", SHAPES, ids=machine.label)
@pytest.mark.parametrize("name", NAMES)
def bench_neighbours(record: Record, settings: Settings, name: str, shape: tuple[int, ...]) -> None:
    if not settings.compile:
        pytest.skip("both contenders are compiled")
    record(measure(partial(build, name, shape), SECONDS, settings))


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "Among neighbours, compiled",
        "Forward plus backward of `x + act(x * w + b) * w` in float32, both under torch.compile",
    )
    for shape in SHAPES:
        ran = {o.parameters["name"]: o for o in outcomes if o.parameters["shape"] == shape}
        gains = {name: each[PEER].time() / each[OURS].time() for name, each in ran.items()}
        if not gains:
            continue
        rows = [
            (name, *(milliseconds(each[n].time()) for n in (OURS, PEER)), digits(gains[name]))
            for name, each in ran.items()
        ]
        rows.append(("geometric mean", "", "", digits(statistics.geometric_mean(gains.values()))))
        header = "Activation", "Ours, ms", "Plain formula, ms", "Speed-up"
        found.tables.append(Table(machine.label(shape), header, rows))
        worst = min(gains, key=gains.__getitem__)
        what = f"smallest speed-up: {worst}"
        found.targets.append(Target(machine.label(shape), what, gains[worst], at_least=0.95))
    return found
