"""Whole models as they are trained and run, each in several forms that share their parameters."""

import copy
from typing import Any

import peft
import timm
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fourier_act as fa
from bench import machine, pretrained
from bench.pretrained import SOURCES, Task

VIT, LLAMA = "ViT-S", "SmolLM2-135M"
UNPATCHED, CHECKPOINTED = "unpatched", "unpatched, checkpointed MLPs"
PATCHED, RECOMPUTING = "patched", "patched, recompute"


def load(model: str, dtype: torch.dtype) -> Task:
    """ViT-S has random weights, on which its time does not depend."""
    if model == VIT:
        task = Task(timm.create_model("vit_small_patch16_224"))
    else:
        task = pretrained.load(SOURCES["smollm2"])
    return task.to(machine.DEVICE, dtype)


def batch(model: str, task: Task, count: int, tokens: int) -> tuple[Tensor, Tensor]:
    if model == LLAMA:
        inputs, labels = pretrained.examples(SOURCES["smollm2"], task, count, tokens)
    else:
        dtype = next(task.parameters()).dtype
        inputs, labels = torch.randn(count, 3, 224, 224, dtype=dtype), torch.arange(count)
    return inputs.to(machine.DEVICE), labels.to(machine.DEVICE)


def add_lora(task: Task) -> None:
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    task.model = peft.get_peft_model(task.model, config)


def repeated_blocks(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "mlp")]


class _Checkpointed(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Tensor) -> Any:
        return checkpoint(self.mlp, x, use_reentrant=False)


def in_form(form: str, task: nn.Module) -> nn.Module:
    """A twin with the same parameter objects, so that one optimiser serves all forms."""
    twin = copy.deepcopy(task, {id(each): each for each in task.parameters()})
    if form == CHECKPOINTED:
        for block in repeated_blocks(twin):
            block.mlp = _Checkpointed(block.mlp)
    elif form != UNPATCHED:
        fa.patch(twin.model, recompute=form == RECOMPUTING)
    return twin


class Inference(Task):
    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.logits(inputs).logsumexp(-1).mean()


class Generation(Task):
    TOKENS = 16

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        counts = {"min_new_tokens": self.TOKENS, "max_new_tokens": self.TOKENS}
        model: Any = self.model
        tokens: Tensor = model.generate(inputs, do_sample=False, use_cache=True, **counts)
        return tokens.to(model.dtype).mean()


class WithoutLogits(Task):
    """A language model up to its last hidden state."""

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        model: Any = self.model
        hidden: Tensor = model.get_decoder()(inputs).last_hidden_state
        return hidden.square().mean()
