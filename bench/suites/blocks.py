"""The feed-forward blocks beside their bare Linears and PyTorch's GELU and SwiGLU blocks."""

import copy
import itertools
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

import fourier_act as fa
from bench import machine, plain
from bench.case import DEFAULT_PRODUCTS, Case, Contender, compiled, normal, ours, peers
from bench.measure import Record, Settings, measure
from bench.results import Outcome, Report, Table, Target, detailed, digits, time_bars

SECONDS = 0.3
LINEARS = "Bare Linears"
PEER = {"feed_forward": "PyTorch GELU block", "gated": "PyTorch SwiGLU block"}
BLOCK = {"feed_forward": fa.FeedForward, "gated": fa.GatedFFN}
NARROW, WIDE = (192, 768), (768, 3072)
LARGE_BATCH = 64
FACT_ON_DEFAULT_PRODUCTS = f"fourier, {DEFAULT_PRODUCTS}"
# The narrow blocks try more activations, since there an activation's share of the time is larger.
ACTIVATIONS = {
    ("feed_forward", NARROW): ("fourier", "gelu", "mish", "raf", "mpelu"),
    ("feed_forward", WIDE): ("fourier", "gelu"),
    ("gated", NARROW): ("fourier", "silu", "gelu"),
    ("gated", WIDE): ("fourier", "silu"),
}


def _activations(kind: str, widths: tuple[int, int], batch: int) -> tuple[str, ...]:
    return ("fourier",) if batch == LARGE_BATCH else ACTIVATIONS[kind, widths]


def _name(kind: str, activation: str) -> str:
    return f"fa.{BLOCK[kind].__name__}, {activation}"


def build(
    kind: str,
    widths: tuple[int, int],
    dropout: float,
    dtype: torch.dtype,
    tokens: tuple[int, int] = (machine.BATCH, machine.TOKENS),
) -> Case:
    """All contenders share their Linears, and so the weights' place in memory too."""
    narrow, wide = widths
    linear = partial(nn.Linear, bias=kind != "gated", device=machine.DEVICE, dtype=dtype)
    if kind == "gated":
        gate, up, down = linear(narrow, wide), linear(narrow, wide), linear(wide, narrow)
        layers = {"gate_proj": gate, "up_proj": up, "down_proj": down}
        contenders = peers(PEER[kind], plain.Gated(gate, up, nn.SiLU(), down, dropout), "silu")
    else:
        layers = {"fc1": linear(narrow, wide), "fc2": linear(wide, narrow)}
        block = plain.Block(layers["fc1"], nn.GELU(), layers["fc2"], dropout)
        contenders = [Contender(LINEARS, nn.Sequential(*layers.values()), "linears")]
        contenders += peers(PEER[kind], block, "gelu")
    for activation in _activations(kind, widths, tokens[0]):
        fused = BLOCK[kind](*widths, activation, dropout=dropout).to(machine.DEVICE)
        for name, layer in layers.items():
            fused.set_submodule(name, layer, strict=True)
        contenders += ours(_name(kind, activation), fused, activation)
        if activation == "fourier" and machine.takes_onednn(dtype):
            name = _name(kind, FACT_ON_DEFAULT_PRODUCTS)
            contenders += ours(name, fused, activation, default_products=True)
        if activation == "fourier" and machine.GPU:  # On a CPU, the suite of models has this.
            recomputing = copy.deepcopy(fused, {id(each): each for each in fused.parameters()})
            recomputing.recompute = True
            contenders += ours(_name(kind, "fourier, recompute"), recomputing, activation)
    x = normal((*tokens, narrow), dtype).requires_grad_()
    hidden = tokens[0] * tokens[1] * wide
    upstream = normal((*tokens, narrow), dtype)
    return Case(contenders, (x,), upstream, dtype, hidden, None, dropout > 0, counted=True)


class Setting(NamedTuple):
    kind: str
    widths: tuple[int, int]
    dropout: float
    batch: int = machine.BATCH

    def title(self, dtype: str) -> str:
        rows = f"{self.batch * machine.TOKENS} rows"
        case = f"{self.widths[0]} to {self.widths[1]}, {rows}, dropout {self.dropout:g}, {dtype}"
        return f"Gated, {case}" if self.kind == "gated" else case

    def id(self) -> str:
        dropout = "dropout" if self.dropout else "no_drop"
        return f"{self.kind}-{machine.label(self.widths)}-{dropout}-batch{self.batch}"


# On a GPU a wide block is nearly all matrix products, and takes many seconds to time.
WIDTHS = [NARROW] if machine.GPU else [NARROW, WIDE]
SETTINGS = [Setting(*each) for each in itertools.product(BLOCK, WIDTHS, (0.0, 0.1))]
if not machine.GPU:
    SETTINGS += [Setting("feed_forward", widths, 0.0, LARGE_BATCH) for widths in WIDTHS]


@pytest.mark.parametrize("dtype", machine.PRODUCT_DTYPES)
@pytest.mark.parametrize("setting", SETTINGS, ids=Setting.id)
def bench_block(record: Record, settings: Settings, setting: Setting, dtype: str) -> None:
    kind, widths, dropout, batch = setting
    case = partial(build, kind, widths, dropout, machine.DTYPES[dtype], (batch, machine.TOKENS))
    record(measure(case, SECONDS, settings))


def _targets(outcome: Outcome, setting: Setting, dtype: str) -> list[Target]:
    kind, widths, dropout, batch = setting
    target, targets, fact = partial(Target, setting.title(dtype)), [], _name(kind, "fourier")
    if kind == "feed_forward" and dropout:
        limit = 1.25 if (widths, dtype) == (NARROW, "bfloat16") else 1.15
        ratio = outcome.ratio(fact, LINEARS)
        targets.append(target("fourier: time / the bare Linears'", ratio, at_most=limit))
        on_gpu = partial(target, device="cuda")
        ratio = outcome.ratio(PEER[kind], fact)
        targets.append(on_gpu("fourier: speed-up over the eager block", ratio, at_least=1.3))
        ratio = outcome.ratio(fact, compiled(PEER[kind]))
        targets.append(on_gpu("fourier: time / the compiled block's", ratio, at_most=1.03))
    elif kind == "feed_forward":
        goal = 2 if machine.takes_onednn(machine.DTYPES[dtype]) else 1.1
        ratio = outcome.best(PEER[kind]).time() / outcome[fact].time()
        targets.append(target("fourier: speed-up over the faster GELU block", ratio, at_least=goal))
    fused = {name: outcome[_name(kind, name)] for name in _activations(kind, widths, batch)}
    for name, entry in fused.items():
        ratio = entry.time() / outcome.best(PEER[kind]).time()
        targets.append(target(f"{name}: time / the faster PyTorch block's", ratio, at_most=1.03))
    hidden_bytes = batch * machine.TOKENS * widths[1] * machine.DTYPES[dtype].itemsize
    # By bytes, since one may be kept as several tiles.
    kept = max((entry.measured.kept_bytes or 0) // hidden_bytes for entry in fused.values())
    limit = 2 if kind == "gated" else 1
    return [*targets, target("hidden-size tensors kept", kept, at_most=limit, unit="", device=None)]


def _gains(outcomes: dict[tuple[Setting, str], Outcome]) -> Table:
    """FAct's speed-up over the eager block, as a product of three factors."""

    def speed_up(setting: Setting, dtype: str, activation: str) -> float | None:
        outcome = outcomes.get((setting, dtype))
        return outcome and outcome.ratio(PEER[setting.kind], _name(setting.kind, activation))

    rows = []
    for setting, dtype in outcomes:
        undropped = setting._replace(dropout=0.0)
        whole, without = (speed_up(each, dtype, "fourier") for each in (setting, undropped))
        if whole and without:
            activation = speed_up(undropped, dtype, FACT_ON_DEFAULT_PRODUCTS) or without
            factors = whole, activation, without / activation, whole / without
            rows.append((setting.title(dtype), *map(digits, factors)))
    header = (
        "Case",
        "Speed-up",
        "From the activation and tiles",
        "From the products",
        "From dropout",
    )
    return Table("Where FAct's gain over the eager block comes from", header, rows)


def report(outcomes: list[Outcome]) -> Report:
    found = Report("Feed-forward blocks", "Forward plus backward; shorter is better")
    ran = {(each.parameters["setting"], each.parameters["dtype"]): each for each in outcomes}
    panels = {}
    for (setting, dtype), outcome in ran.items():
        case = setting.title(dtype)
        baseline = PEER[setting.kind] if setting.kind == "gated" else LINEARS
        found.tables.append(detailed(case, outcome, baseline))
        found.targets += _targets(outcome, setting, dtype)
        panels[case] = time_bars(outcome.entries, outcome[baseline])
        if setting.widths == NARROW and setting.dropout:
            found.panels[case] = panels[case]
    found.tables.append(_gains(ran))
    found.panels = found.panels or panels
    return found
