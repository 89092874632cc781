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
UNPATCHED, PATCHED, RECOMPUTING = "unpatched", "patched", "patched, recompute"


def checkpointed(form: str) -> str:
    """The form, with the model's own gradient checkpointing of each layer."""
    return f"{form}, checkpointed"


CHECKPOINTED = checkpointed(UNPATCHED)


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


def with_lora(model: Any, rank: int = 16) -> nn.Module:
    """On every Linear but a head. Over a 16-bit base, PEFT keeps the adapter in float32."""
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def repeated_blocks(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "mlp")]


class Checkpointed(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Tensor) -> Any:
        return checkpoint(self.mlp, x, use_reentrant=False)


def in_form(form: str, task: nn.Module) -> nn.Module:
    """A twin with the same parameter objects, so that one optimiser serves all forms."""
    twin = copy.deepcopy(task, {id(each): each for each in task.parameters()})
    model: Any = twin.model
    if not form.startswith(UNPATCHED):
        fa.patch(model, recompute=form.startswith(RECOMPUTING))
    if form.endswith(checkpointed("")):
        if hasattr(model, "set_grad_checkpointing"):  # timm's
            model.set_grad_checkpointing()
        else:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()  # which only a reentrant checkpoint needs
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
