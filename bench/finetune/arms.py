"""What is trained beside the new head."""

import copy
from typing import Any, NamedTuple

import peft
from torch import nn

import fourier_act as fa
from bench.finetune.tasks import Task

HEAD, BIASES, LORA = "head alone", "biases", "LoRA"
SHARED, PER_BLOCK, PER_CHANNEL = "shared curve", "curve per block", "curve per channel"
LORA_AND_CURVE, LORA_AND_SHARED = "LoRA and a curve per block", "LoRA and a shared curve"
ARMS = (HEAD, SHARED, PER_BLOCK, PER_CHANNEL, BIASES, LORA, LORA_AND_CURVE)
# With rank 1, LoRA trains about as many numbers as the biases or a curve per channel.
RANK = 1
CURVES: dict[str, dict[str, Any]] = {
    SHARED: {"share": True},
    PER_BLOCK: {"share": False},
    PER_CHANNEL: {"share": False, "fourier_per_channel": True},
    LORA_AND_CURVE: {"share": False},
    LORA_AND_SHARED: {"share": True},
}


class Series(NamedTuple):
    harmonics: int
    omega: float


class Classifier(nn.Module):
    def __init__(self, encoder: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(width, classes)
        # A random head would spend much of so short a run on unlearning its start.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, inputs: Any) -> Any:
        return self.head(self.encoder(inputs))


def adapted(
    task: Task, arm: str, series: Series | None
) -> tuple[nn.Module, dict[str, list[nn.Parameter]]]:
    """A frozen copy of the encoder, and by kind the parameters that the arm trains in it.

    Every arm is patched, so that time and memory differ by what is trained, not by the kernels.
    """
    encoder = copy.deepcopy(task.encoder).requires_grad_(False)
    groups = {}
    if arm == BIASES:
        groups["biases"] = [p for name, p in encoder.named_parameters() if name.endswith(".bias")]
    if arm in (LORA, LORA_AND_CURVE, LORA_AND_SHARED):
        config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=task.projections)
        peft.inject_adapter_in_model(config, encoder)
        groups["LoRA"] = [p for name, p in encoder.named_parameters() if ".lora_" in name]
    if series is None:
        fa.patch(encoder)
    else:
        keys = {"fourier_harmonics": series.harmonics, "fourier_omega": series.omega}
        fa.patch(encoder, "fourier", residual=True, **CURVES[arm], **keys)
        groups["curve"] = list(fa.activation_parameters(encoder))
    for parameters in groups.values():
        for parameter in parameters:
            parameter.requires_grad_()
    return encoder.eval(), groups
