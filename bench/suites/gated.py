"""The fused gate beside silu(gate) * up, and clamped gates beside their models' code."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fourier_act as fa
from bench import machine
from bench.case import Case, Contender, normal, ours, peers
from bench.measure import Record, Settings, measure
from bench.results import Outcome, Report, Target, detailed, time_bars

SECONDS = 1.0
OURS, LIGER = "fa.functional.gated", "Liger-Kernel"
# For each activation: PyTorch's function, and Liger-Kernel's module and class.
GATES: dict[str, tuple[Callable[[Tensor], Tensor], str, str]] = {
    "silu": (F.silu, "swiglu", "LigerSiLUMulFunction"),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), "geglu", "LigerGELUMulFunction"),
}
CASES = {"separate": ("separate", "silu"), "packed": ("packed", "silu")}
if machine.GPU:
    CASES["geglu"] = ("separate", "gelu_tanh")


class Gate(nn.Module):
    """Takes gate and up, or the one projection whose halves they are."""

    def __init__(self, function: Callable[..., Tensor], takes_packed: bool = False) -> None:
        super().__init__()
        self.function, self.takes_packed = function, takes_packed

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(inputs) == 1 and not self.takes_packed:
            inputs = inputs[0].chunk(2, -1)
        return self.function(*inputs)


def _peer(activation: str) -> str:
    return f"{activation}(gate) * up"


def _liger(activation: str) -> Contender:
    _, module, name = GATES[activation]
    function = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)
    return Contender(LIGER, Gate(function.apply), "gate", overwrites=True)


def build(
    layout: str,
    dtype: torch.dtype,
    shape: tuple[int, ...] = machine.SHAPE,
    activation: str = "silu",
) -> Case:
    shapes = [(*shape[:-1], 2 * shape[-1])] if layout == "packed" else [shape, shape]
    inputs = tuple(normal(each, dtype).requires_grad_() for each in shapes)
    fused = Gate(partial(fa.functional.gated, activation=activation), takes_packed=True)
    contenders = ours(OURS, fused, "gate")
    # It would first copy the halves of a packed projection.
    if machine.GPU and layout == "separate" and importlib.util.find_spec("liger_kernel"):
        contenders.append(_liger(activation))
    function = GATES[activation][0]
    contenders += peers(_peer(activation), Gate(lambda gate, up: function(gate) * up), "gate")
    upstream = normal(shape, dtype)
    return Case(contenders, inputs, upstream, dtype, upstream.numel(), moves=(3, 5))


@pytest.mark.parametrize("dtype", machine.DTYPES)
@pytest.mark.parametrize(("layout", "activation"), CASES.values(), ids=CASES)
def bench_gated(
    record: Record, settings: Settings, layout: str, activation: str, dtype: str
) -> None:
    case = partial(build, layout, machine.DTYPES[dtype], activation=activation)
    record(measure(case, SECONDS, settings))


def _gpt_oss(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].clamp(max=7.0), x[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def _deepseek_v4(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate.clamp(max=10.0)) * up.clamp(-10.0, 10.0)


def _inkling2(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return 4 * torch.tanh(gate / 4) * gate.sigmoid() * (25 * torch.tanh(up / 25))


# For each model: its gate, and the arguments that make ours the same.
CLAMPED: dict[str, tuple[Callable[[Tensor], Tensor], dict[str, Any]]] = {
    "gpt_oss": (
        _gpt_oss,
        {
            "activation": "quick_gelu",
            "clamp": fa.Clamp(gate_max=7, up_limit=7, up_offset=1),
            "interleaved": True,
        },
    ),
    "deepseek_v4": (_deepseek_v4, {"clamp": fa.Clamp(gate_max=10, up_limit=10)}),
    "inkling2": (_inkling2, {"activation": fa.SoftcappedSiLU(4), "clamp": fa.Clamp(up_softcap=25)}),
}


def build_clamped(model: str, dtype: torch.dtype) -> Case:
    (theirs, arguments), shape = CLAMPED[model], machine.SHAPE
    fused = Gate(partial(fa.functional.gated, **arguments), takes_packed=True)
    contenders = ours(OURS, fused, "gate") + peers(model, Gate(theirs, takes_packed=True), "gate")
    x, upstream = normal((*shape[:-1], 2 * shape[-1]), dtype), normal(shape, dtype)
    return Case(contenders, (x.requires_grad_(),), upstream, dtype, upstream.numel(), moves=(3, 5))


@pytest.mark.parametrize("dtype", machine.DTYPES)
@pytest.mark.parametrize("model", CLAMPED)
def bench_clamped(record: Record, settings: Settings, model: str, dtype: str) -> None:
    record(measure(partial(build_clamped, model, machine.DTYPES[dtype]), SECONDS / 2, settings))


def _names(parameters: dict[str, Any]) -> tuple[str, str]:
    """Of a case, and of its peer."""
    if "model" in parameters:
        return "Clamped as in {model}, {dtype}".format(**parameters), parameters["model"]
    case = "{layout}, {activation}, {dtype}".format(**parameters).capitalize()
    return case, _peer(parameters["activation"])


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "The fused gate",
        f"Forward plus backward, with gate and up of {machine.label(machine.SHAPE)} each; "
        "shorter is better",
    )
    for outcome in outcomes:
        case, peer_name = _names(outcome.parameters)
        fused, peer = outcome[OURS], outcome.best(peer_name)
        speed_up, kept = peer.time() / fused.time(), fused.measured.kept_tensors
        found.tables.append(detailed(case, outcome, OURS))
        found.panels[case] = time_bars(outcome.entries, fused)
        found.targets += [
            Target(case, "speed-up over the faster peer", speed_up, at_least=1.3),
            Target(case, "gate-size tensors kept", kept, at_most=2, unit="", device=None),
        ]
        if outcome.parameters.get("layout") == "separate":
            what, ratio = f"time / {LIGER}'s", outcome.ratio(OURS, LIGER)
            found.targets.append(Target(case, what, ratio, at_most=1.03, device="cuda"))
    return found
