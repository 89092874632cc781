"""Snake as transformers writes it: alone through `fa.fuse`, and in the DAC codec after `patch`."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DacConfig, DacModel
from transformers.models.dac.modeling_dac import Snake1d

import fourier_act as fa
from bench import machine
from bench.case import Case, Contender, elementwise, normal, ours, peers
from bench.measure import Record, Settings, measure
from bench.results import Outcome, Report, Table, Target, detailed, digits, megabytes, time_bars

SECONDS, MODEL_SECONDS, FEWEST_ROUNDS = 1.0, 4.0, 4
OURS, PATCHED, PEER, FLOOR = "fa.fuse", "fa.patch", "Snake1d", "No activation at all"
# A batch, channels and time, as in the middle of the codec.
SHAPE = (machine.BATCH, 192, 4 * machine.TOKENS)
CLIPS, SAMPLES = (8, 16384) if machine.GPU else (1, 8192)


class Reconstruction(nn.Module):
    def __init__(self, codec: nn.Module) -> None:
        super().__init__()
        self.codec = codec

    def forward(self, audio: Tensor) -> Tensor:
        output = self.codec(audio)
        return F.mse_loss(output.audio_values, audio.squeeze(1)) + output.loss.mean()


def build_snake(dtype: torch.dtype) -> Case:
    snake = Snake1d(SHAPE[1]).to(machine.DEVICE, dtype)
    nn.init.uniform_(snake.alpha, 0.5, 2)
    contenders = [*ours(OURS, fa.fuse(snake), "snake"), *peers(PEER, snake, "snake")]
    return elementwise(contenders, SHAPE, dtype)


def _twin(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def build_codec() -> Case:
    """The 44 kHz model's configuration, with 77M parameters."""
    plain = Reconstruction(DacModel(DacConfig())).to(machine.DEVICE).train()
    fused, linear = _twin(plain), _twin(plain)
    fa.patch(fused)
    for name, layer in plain.named_modules():
        if isinstance(layer, Snake1d):
            linear.set_submodule(name, nn.Identity())
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-6, fused=True)
    contenders = [
        Contender(PEER, plain, "same", optimizer=optimizer),
        Contender(PATCHED, fused, "same", fa.backend_for(machine.DEVICE), optimizer=optimizer),
        Contender(FLOOR, linear, "less", optimizer=optimizer),
    ]
    audio, one = normal((CLIPS, 1, SAMPLES), torch.float32), torch.ones((), device=machine.DEVICE)
    return Case(
        contenders, (audio,), one, one.dtype, 1, whole_model=True, fewest_rounds=FEWEST_ROUNDS
    )


@pytest.mark.parametrize("dtype", machine.DTYPES)
def bench_snake(record: Record, settings: Settings, dtype: str) -> None:
    record(measure(partial(build_snake, machine.DTYPES[dtype]), SECONDS, settings))


def bench_codec(record: Record, settings: Settings) -> None:
    record(measure(build_codec, MODEL_SECONDS, settings))


def _report_codec(found: Report, outcome: Outcome) -> None:
    case, plain, fused = (
        f"DAC training step, {CLIPS}x{SAMPLES} samples",
        outcome[PEER],
        outcome[PATCHED],
    )
    rows = [
        (
            entry.measured.name,
            entry.shown(),
            digits(plain.time() / entry.time()),
            megabytes(entry.measured.kept_bytes),
            megabytes(entry.measured.peak_bytes),
        )
        for entry in outcome.entries
    ]
    found.tables.append(Table(case, ("Form", "Time, ms", "Speed-up", "Kept, MB", "Peak, MB"), rows))
    found.panels[case] = time_bars(outcome.entries, fused)
    saved = 100 * (1 - (fused.measured.kept_bytes or 0) / (plain.measured.kept_bytes or 1))
    lower = 100 * (1 - (outcome.saving("peak_bytes", PATCHED, PEER) or 1))
    found.targets += [
        Target(case, "peak saved", lower, at_least=70, unit="%", device=None),
        Target(case, "speed-up", plain.time() / fused.time(), at_least=1.5),
        Target(case, "fewer bytes kept", saved, at_least=55, unit="%", device=None),
    ]


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "A plain PyTorch activation through fa.fuse",
        f"Forward plus backward, alone on {machine.label(SHAPE)}. The codec is in float32, and "
        "its step includes the AdamW update; shorter is better",
    )
    for outcome in outcomes:
        if "dtype" not in outcome.parameters:
            if outcome.get(PATCHED):  # Only the default backend is timed.
                _report_codec(found, outcome)
            continue
        case, fused = f"Snake, {outcome.parameters['dtype']}", outcome[OURS]
        found.tables.append(detailed(case, outcome, OURS))
        found.panels[case] = time_bars(outcome.entries, fused)
        speed_up = outcome.best(PEER).time() / fused.time()
        found.targets.append(Target(case, "speed-up over the faster peer", speed_up, at_least=2))
    return found
