"""`patch` on networks of convolutions, and on models that are too small to compute."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import pytest
import timm
import torch
import transformers
from torch import Tensor, nn

import fourier_act as fa
from bench import machine, models
from bench.case import Case, Contender, normal
from bench.measure import Record, Settings, measure
from bench.models import PATCHED, RECOMPUTING, UNPATCHED
from bench.results import Outcome, Report, Table, Target, digits, megabytes, memory_bars

RESIDUAL = "patched, residual curve"
PATCHES: dict[str, dict[str, Any]] = {
    PATCHED: {},
    RECOMPUTING: {"recompute": True},
    RESIDUAL: {"activation": "fourier", "residual": True},
}
Built = tuple[nn.Module, tuple[Tensor, ...]]


class _Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        output = self.model(*inputs)
        loss: Tensor = (output if isinstance(output, Tensor) else output[0]).sin().mean()
        return loss


def _images(*shape: int) -> Tensor:
    return normal(shape, torch.float32)


def _unet() -> Built:
    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
    model = diffusers.UNet2DModel(block_out_channels=[64, 128, 128], **blocks)
    return model, (_images(4, 3, 64, 64), torch.arange(4, device=machine.DEVICE))


def _vae() -> Built:
    down, up = ["DownEncoderBlock2D"] * 3, ["UpDecoderBlock2D"] * 3
    sizes = {"block_out_channels": [64, 128, 128], "layers_per_block": 2}
    model = diffusers.AutoencoderKL(down_block_types=down, up_block_types=up, **sizes)
    return model, (_images(2, 3, 64, 64),)


# With the percentage of the peak that the patch should save.
CONVOLUTIONAL: dict[str, tuple[Callable[[], Built], int]] = {
    "UNet": (_unet, 22),
    "VAE": (_vae, 22),
    "EfficientNet-B0": (
        lambda: (timm.create_model("efficientnet_b0"), (_images(16, 3, 224, 224),)),
        8,
    ),
}


def _tiny(name: str) -> Built:
    """Four layers, of width 16."""
    if name == "DAC":
        sizes = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "n_codebooks": 2}
        config = transformers.DacConfig(**sizes, downsampling_ratios=[2, 2], codebook_size=8)
        return transformers.DacModel(config).decoder, (_images(1, 16, 8),)
    kind = transformers.CONFIG_MAPPING[name.split()[0].lower()]
    small = {
        **dict.fromkeys(["hidden_size", "d_model"], 16),
        **dict.fromkeys(["intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
        **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 4),
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 2),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
        **dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob", "dropout"], 0.0),
        **{"head_dim": 8, "vocab_size": 50, "image_size": 32, "max_position_embeddings": 16},
        "pooler_output_size": 16,
    }
    model = transformers.AutoModel.from_config(
        kind(**{k: v for k, v in small.items() if k in vars(kind())})
    )
    x = _images(1, 3, 32, 32) if name == "ViT" else torch.arange(3, 11, device=machine.DEVICE)[None]
    return models.with_lora(model, rank=4) if "LoRA" in name else model, (x,)


# The least speed of each form, as a multiple of the unpatched model's.
TINY = {
    **{name: {PATCHED: 1.0, RESIDUAL: 0.97} for name in ("Llama", "ViT", "BERT")},
    "Llama with LoRA": {PATCHED: 1.05, RECOMPUTING: 1.0},
    "BART": {PATCHED: 0.9},
    "DAC": {PATCHED: 0.9},
}


def _case(build: Callable[[], Built], forms: list[str], host_bound: bool) -> Case:
    model, inputs = build()
    loss = _Loss(model).to(machine.DEVICE).train()
    contenders = [Contender(UNPATCHED, loss, "same")]
    for form in forms:
        twin = copy.deepcopy(loss, {id(each): each for each in loss.parameters()})
        fa.patch(twin.model, **PATCHES[form])
        computes = form if form == RESIDUAL else "same"  # which has one more gradient
        contenders.append(Contender(form, twin, computes, fa.backend_for(machine.DEVICE)))
    one = torch.ones((), device=machine.DEVICE)
    return Case(contenders, inputs, one, one.dtype, 1, host_bound=host_bound, whole_model=True)


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def bench_convolutional(record: Record, settings: Settings, name: str) -> None:
    record(measure(partial(_case, CONVOLUTIONAL[name][0], [PATCHED], False), 6.0, settings))


@pytest.mark.parametrize("tiny", TINY, ids=lambda name: name.replace(" ", "_"))
def bench_tiny(record: Record, settings: Settings, tiny: str) -> None:
    record(measure(partial(_case, partial(_tiny, tiny), list(TINY[tiny]), True), 1.5, settings))


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "Other architectures, before and after a patch",
        "Forward plus backward in float32. A model that is too small to compute shows what the "
        "host pays, which on a GPU is all that a small model pays",
    )
    rows = []
    for outcome in outcomes:
        if outcome.get(PATCHED) is None:  # Only the default backend is measured.
            continue
        name, tiny = outcome.parameters.get("name"), outcome.parameters.get("tiny")
        case = name or f"{tiny}, too small to compute"
        for entry in outcome.entries:
            form, peak = entry.measured.name, entry.measured.peak_bytes
            gain = digits(outcome.ratio(UNPATCHED, form))
            rows.append((case, form, entry.shown(), gain, megabytes(peak) if name else ""))
        if name:
            saved = 100 * (1 - (outcome.saving("peak_bytes", PATCHED, UNPATCHED) or 1))
            goal, time = CONVOLUTIONAL[name][1], outcome.ratio(PATCHED, UNPATCHED)
            found.targets.append(Target(case, "peak saved", saved, goal, unit="%", device=None))
            found.targets.append(Target(case, "time / unpatched", time, at_most=1.03))
            found.panels[name] = memory_bars(outcome.entries, "peak_bytes")
        for form, least in TINY.get(tiny or "", {}).items():
            gain_over = outcome.ratio(UNPATCHED, form)
            found.targets.append(Target(case, f"speed-up, {form}", gain_over, least, device=None))
    found.tables.append(
        Table("Models", ("Model", "Form", "Time, ms", "Speed-up", "Peak, MB"), rows)
    )
    return found
