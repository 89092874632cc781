"""Residual curves beside their base, and second derivatives of FAct beside those of nn.Tanh."""

from functools import partial

import pytest
import torch
from torch import Tensor, nn

import fourier_act as fa
from bench import machine, plain
from bench.case import Case, Contender, elementwise, normal, ours
from bench.measure import Record, Settings, measure
from bench.results import Outcome, Report, Target, detailed, time_bars

SECONDS = 0.5
GELU, TANH = "nn.GELU", "nn.Tanh"
RESIDUAL = "GELU + shared curve, K = 2"
RESIDUALS = {
    RESIDUAL: {},
    "GELU + shared curve, K = 4": {"harmonics": 4, "omega": 0.5},
    "GELU + curve per channel, K = 1": {"harmonics": 1, "omega": 0.5, "channels": machine.WIDTH},
}
FACT, LONGEST = "FAct, K = 2", "FAct, K = 64"
POINTS, WIDTH, LAYERS = 8192, 64, 3


def _on_gelu(dtype: torch.dtype) -> Case:
    contenders = [Contender(GELU, nn.GELU(), "gelu")]
    for name, options in RESIDUALS.items():
        curve = fa.FourierActivation(**options, base="gelu", device=machine.DEVICE)
        contenders += ours(name, curve, name)
    return elementwise(contenders, machine.SHAPE, dtype)


@pytest.mark.parametrize("dtype", machine.DTYPES)
def bench_residual(record: Record, settings: Settings, dtype: str) -> None:
    record(measure(partial(_on_gelu, machine.DTYPES[dtype]), SECONDS, settings))


class Oscillator(nn.Module):
    """A physics-informed network: the mean square of u'' + u, where u is an MLP."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        torch.manual_seed(0)  # Twins have the same weights.
        layers: list[nn.Module] = []
        for inputs in (1, *[WIDTH] * (LAYERS - 1)):
            layers += [nn.Linear(inputs, WIDTH), activation]
        self.u = nn.Sequential(*layers, nn.Linear(WIDTH, 1)).to(machine.DEVICE)

    def forward(self, x: Tensor) -> Tensor:
        u: Tensor = self.u(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (bend + u).square().mean()


def _oscillators() -> Case:
    fact = fa.FourierActivation(device=machine.DEVICE)
    formula = plain.twin("fourier", fact, torch.float32)
    contenders = [
        Contender(TANH, Oscillator(nn.Tanh()), "tanh"),
        Contender(f"{FACT}, plain PyTorch", Oscillator(formula), "fact"),
        *ours(FACT, Oscillator(fact), "fact"),
        *ours(LONGEST, Oscillator(fa.FourierActivation(64)), "longest"),
    ]
    x = normal((POINTS, 1), torch.float32).requires_grad_()
    return Case(contenders, (x,), x.new_ones(()), x.dtype, POINTS * WIDTH, whole_model=True)


def bench_second_derivative(record: Record, settings: Settings) -> None:
    record(measure(_oscillators, SECONDS, settings))


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "Residual curves and higher derivatives", "Forward plus backward; shorter is better"
    )
    for outcome in outcomes:
        if "dtype" in outcome.parameters:
            case = f"{machine.label(machine.SHAPE)}, {outcome.parameters['dtype']}"
            name, peer = RESIDUAL, GELU
        else:
            case = f"{LAYERS} layers of {WIDTH} on {POINTS:,} points, with u'' in the loss"
            name, peer = FACT, TANH
            most, fewest = (outcome[each].measured.peak_bytes for each in (LONGEST, FACT))
            growth = most / fewest if most and fewest else None
            what = "peak memory at K = 64 / at K = 2"
            found.targets.append(Target(case, what, growth, at_most=1.01, device=None))
        found.targets.append(Target(case, f"time / {peer}'s", outcome.ratio(name, peer), at_most=1))
        found.tables.append(detailed(case, outcome, peer))
        found.panels[case] = time_bars(outcome.entries, outcome[peer])
    return found
