"""One token, where Python is the cost: each activation beside its torch.nn twin."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import fourier_act as fa
from bench import machine, plain
from bench.case import Case, Contender, elementwise, normal, ours
from bench.measure import Record, Settings, measure
from bench.results import Outcome, Report, Table, Target, digits
from fourier_act.catalogue import CATALOGUE

SECONDS = 0.1
OURS, PEER, BLOCK = "fourier-act", "torch.nn", "GatedFFN(64, 176)"
NAMESAKES = [each.class_name for each in CATALOGUE.values() if hasattr(nn, each.class_name)]
# Each class, and its arguments.
TWINS = {name: (name, ()) for name in NAMESAKES} | {"PReLU(768)": ("PReLU", (machine.WIDTH,))}
# A backward pass has a cost of its own, so a call's is the difference between two chains.
LENGTHS, LEARNABLE = (1, 13), "nn.PReLU"
LINKS = {
    LEARNABLE: nn.PReLU,
    "FAct": fa.FourierActivation,
    "fa.PReLU": fa.PReLU,
    "fa.PReLU(768)": partial(fa.PReLU, machine.WIDTH),
}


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


def build_chains() -> Case:
    contenders = []
    for (name, link), length in product(LINKS.items(), LENGTHS):
        chain = nn.Sequential(*[link(device=machine.DEVICE) for _ in range(length)])
        backend = None if name == LEARNABLE else fa.backend_for(machine.DEVICE)
        contenders.append(Contender(f"{length} x {name}", chain, f"{length} x {name}", backend))
    case = elementwise(contenders, (1, machine.WIDTH), torch.float32)
    case.host_bound = True
    return case


def bench_chain(record: Record, settings: Settings) -> None:
    record(measure(build_chains, 5 * SECONDS, settings))


def _report_chains(found: Report, outcome: Outcome) -> None:
    case, (short, long) = "One more call in a chain, training, float32", LENGTHS
    times = {
        name: (outcome[f"{long} x {name}"].time() - outcome[f"{short} x {name}"].time())
        / (long - short)
        for name in LINKS
    }
    ratios = {name: time / times[LEARNABLE] for name, time in times.items()}
    rows = [(name, digits(1e6 * times[name]), digits(ratios[name])) for name in LINKS]
    found.tables.append(Table(case, ("Module", "Forward plus backward, µs", "Ratio"), rows))
    found.targets += [
        Target(case, f"{name} / {LEARNABLE}", ratios[name], at_most=1.2)
        for name in LINKS
        if name != LEARNABLE
    ]


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "One token", f"One row of {machine.WIDTH} beside torch.nn, under no_grad but for the chains"
    )
    for outcome in outcomes:
        if not outcome.parameters and outcome.get(f"{LENGTHS[0]} x FAct"):
            _report_chains(found, outcome)
    for dtype in machine.DTYPES:
        ran = {o.parameters["subject"]: o for o in outcomes if o.parameters.get("dtype") == dtype}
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
