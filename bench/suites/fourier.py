"""FAct beside its plain formula, and beside the activations that it replaces."""

from functools import partial
from typing import NamedTuple

import pytest
from torch import nn

import fourier_act as fa
from bench import machine, plain
from bench.case import Case, Contender, compiled, copying, elementwise, ours, peers
from bench.measure import Record, Settings, measure, measure_under
from bench.results import Bar, Outcome, Report, Target, detailed, memory_bars, time_bars

SECONDS = 0.5
OURS, PLAIN, USUAL = "FAct, fused", "FAct, plain PyTorch", "FAct, fused, shared, K = 2"
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}


class Row(NamedTuple):
    shape: tuple[int, ...]
    harmonics: int = 2
    per_channel: bool = False
    huge_pages: bool = False

    def __str__(self) -> str:
        parts = [machine.label(self.shape)] + [f"K{self.harmonics}"] * (self.harmonics != 2)
        return "-".join(parts + ["per_channel"] * self.per_channel + ["thp"] * self.huge_pages)

    def title(self) -> str:
        parts = [machine.label(self.shape), f"K = {self.harmonics}"]
        parts += ["per channel"] * self.per_channel + ["THP_MEM_ALLOC_ENABLE=1"] * self.huge_pages
        return ", ".join(parts)


TINY, MAIN = Row((1, machine.WIDTH)), Row(machine.SHAPE)
LARGE = Row((128, machine.TOKENS, machine.WIDTH))
PER_CHANNEL, MANY = MAIN._replace(per_channel=True), MAIN._replace(harmonics=21)
ROWS = [TINY, MAIN, PER_CHANNEL, MANY]
if not machine.GPU:  # where the main row is larger still
    ROWS += [LARGE, LARGE._replace(huge_pages=True)]


def build(row: Row, dtype_name: str) -> Case:
    dtype = machine.DTYPES[dtype_name]
    channels = row.shape[-1] if row.per_channel else None
    fact = fa.FourierActivation(row.harmonics, channels=channels, device=machine.DEVICE)
    contenders = ours(OURS, fact, "fact")
    if row in (PER_CHANNEL, MANY):
        contenders += ours(USUAL, fa.FourierActivation(device=machine.DEVICE), "usual")
    if not (machine.GPU and row == MANY):  # There it would keep 20 GB for backward.
        contenders += peers(PLAIN, plain.twin("fourier", fact, dtype), "fact")
    if row not in (PER_CHANNEL, MANY):
        contenders += [
            Contender("nn.GELU", nn.GELU(), "gelu"),
            Contender("nn.ReLU", nn.ReLU(), "relu"),
            copying(),
        ]
    if machine.GPU and row == PER_CHANNEL:
        contenders.append(copying())
    case = elementwise(contenders, row.shape, dtype)
    case.host_bound = row == TINY
    return case


@pytest.mark.parametrize("dtype", machine.DTYPES)
@pytest.mark.parametrize("row", ROWS, ids=str)
def bench_fourier(record: Record, settings: Settings, row: Row, dtype: str) -> None:
    run = measure
    if row.shape == LARGE.shape:
        # In a used heap, leftovers of earlier cases spare random contenders their page faults.
        run = partial(measure_under, HUGE_PAGES if row.huge_pages else {})
    record(run(partial(build, row, dtype), SECONDS, settings))


def _targets(outcome: Outcome, row: Row, case: str) -> list[Target]:
    target, ratio = partial(Target, case), outcome.ratio
    if row == TINY:
        return [target("time / nn.ReLU's", ratio(OURS, "nn.ReLU"), at_most=2)]
    if row == LARGE:
        return [target("speed-up over nn.GELU", ratio("nn.GELU", OURS), at_least=2)]
    if row == PER_CHANNEL:
        return [target("time / shared coefficients'", ratio(OURS, USUAL), at_most=1.15)]
    if row == MANY:
        return [target("time / that of K = 2", ratio(OURS, USUAL), at_most=8)]
    if row != MAIN:
        return []
    kept = outcome[OURS].measured.kept_tensors
    return [
        target("speed-up over torch.compile", ratio(compiled(PLAIN), OURS), at_least=6),
        target("speed-up over nn.GELU", ratio("nn.GELU", OURS), at_least=2),
        target("input-size tensors kept", kept, at_most=1, unit="", device=None),
    ]


def _gpu_targets(outcome: Outcome, row: Row, case: str) -> list[Target]:
    target, ratio = partial(Target, case, device="cuda"), outcome.ratio
    if row == TINY:
        return [target("host time / nn.GELU's", ratio(OURS, "nn.GELU"), at_most=2)]
    if row not in (MAIN, PER_CHANNEL):
        return []
    least, share = 90 if row == MAIN else 85, outcome.share_of_copy(OURS)
    targets = [target("bandwidth / a copy's", share, at_least=least, unit="%")]
    if row == MAIN:
        targets += [
            target("time / nn.GELU's", ratio(OURS, "nn.GELU"), at_most=1.03),
            target("speed-up over the plain formula", ratio(PLAIN, OURS), at_least=10),
        ]
        if outcome.parameters["dtype"] == "bfloat16":
            speed_up = ratio(compiled(PLAIN), OURS)
            targets.append(target("speed-up over torch.compile", speed_up, at_least=2))
    return targets


def report(outcomes: list[Outcome]) -> Report:
    rows = [outcome.parameters["row"] for outcome in outcomes]
    drawn = MAIN if MAIN in rows else rows[0]
    found = Report(
        "The fused Fourier activation",
        f"Forward plus backward at {drawn.title()}; shorter is better",
    )
    kept: dict[str, list[Bar]] = {}
    for row, outcome in zip(rows, outcomes, strict=True):
        dtype = outcome.parameters["dtype"]
        case = f"{row.title()}, {dtype}"
        found.tables.append(detailed(case, outcome, OURS))
        found.targets += _targets(outcome, row, case) + _gpu_targets(outcome, row, case)
        if row == drawn:
            order = (PLAIN, compiled(PLAIN), OURS, USUAL, "nn.GELU", "nn.ReLU")
            entries = list(filter(None, map(outcome.get, order)))
            found.panels[f"Time, {dtype}"] = time_bars(entries, outcome[OURS])
            kept = kept or {f"Kept for backward, {dtype}": memory_bars(entries)}
    found.panels |= kept
    return found
