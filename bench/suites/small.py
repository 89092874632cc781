"""One token in inference, where Python is the cost: each activation beside its torch.nn twin."""

from functools import partial

import pytest
import torch
from torch import nn

import fourier_act as fa
from bench import machine, plain
from bench.case import Case, Contender, normal, ours
from bench.measure import Record, Settings, measure
from bench.results import Outcome, Report, Table, Target, digits
from fourier_act.catalogue import CATALOGUE

SECONDS = 0.1
OURS, PEER, BLOCK = "fourier-act", "torch.nn", "GatedFFN(64, 176)"
NAMESAKES = [each.class_name for each in CATALOGUE.values() if hasattr(nn, each.class_name)]
# Each class, and its arguments.
TWINS = {name: (name, ()) for name in NAMESAKES} | {"PReLU(768)": ("PReLU", (machine.WIDTH,))}


def build(subject: str, dtype: torch.dtype) -> Case:
    if subject == BLOCK:
        module, width = fa.GatedFFN(64, 176), 64
        twin = plain.Gated(module.gate_proj, module.up_proj, nn.SiLU(), module.down_proj, 0.0)
    else:
        (name, arguments), width = TWINS[subject], machine.WIDTH
        module, twin = getattr(fa, name)(*arguments), getattr(nn, name)(*arguments)
    module, twin = (each.to(machine.DEVICE, dtype).eval() for each in (module, twin))
    contenders = [*ours(OURS, module, "same"), Contender(PEER, twin, "same")]
    x = normal((1, width), dtype)
    return Case(contenders, (x,), x, dtype, width, host_bound=True)


@pytest.mark.parametrize("dtype", machine.DTYPES)
@pytest.mark.parametrize("subject", [*TWINS, BLOCK])
def bench_token(record: Record, settings: Settings, subject: str, dtype: str) -> None:
    with torch.no_grad():
        record(measure(partial(build, subject, machine.DTYPES[dtype]), SECONDS, settings))


def report(outcomes: list[Outcome]) -> Report:
    found = Report("One token", f"One row of {machine.WIDTH} under no_grad, beside torch.nn")
    for dtype in machine.DTYPES:
        ran = {o.parameters["subject"]: o for o in outcomes if o.parameters["dtype"] == dtype}
        times = {
            name: [o[each].time("forward") for each in (OURS, PEER)] for name, o in ran.items()
        }
        ratios = {name: first / second for name, (first, second) in times.items()}
        rows = [
            (name, *(digits(1e6 * each) for each in times[name]), digits(ratios[name]))
            for name in ran
        ]
        found.tables.append(Table(dtype, ("Module", "Ours, µs", "torch.nn, µs", "Ratio"), rows))
        if BLOCK in ratios:
            ratio = ratios.pop(BLOCK)
            found.targets.append(Target(dtype, f"time / the plain {BLOCK}", ratio, at_most=1.05))
        if ratios:
            worst = max(ratios, key=ratios.__getitem__)
            what = f"largest time / its twin's: {worst}"
            found.targets.append(Target(dtype, what, ratios[worst], at_most=1.5))
    return found
