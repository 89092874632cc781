"""One run: train an arm, then score it on examples that it has not seen."""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from bench.finetune.arms import HEAD, Classifier, Series, adapted
from bench.finetune.tasks import Split, Task

BATCH = 32
WARM_UP = 0.1  # of the steps. The rates then fall to zero in a line.


@dataclass(frozen=True)
class Run:
    arm: str
    series: Series | None
    rates: dict[str, float]  # of the head, and of each kind of parameter that the arm trains
    epochs: float
    seed: int = 0
    scored_on: str = "validation"


@torch.no_grad()
def _outputs(model: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in inputs.split(BATCH)])


@cache
def _features(encoder: nn.Module, inputs: Tensor) -> Tensor:
    return _outputs(encoder.eval(), inputs)


def _examples(task: Task, run: Run, split: str) -> Split:
    """For the head alone, the frozen encoder's features stand for the inputs."""
    inputs, labels = getattr(task.data, split)
    return Split(_features(task.encoder, inputs) if run.arm == HEAD else inputs, labels)


def prepared(task: Task, run: Run) -> tuple[Classifier, torch.optim.Optimizer]:
    """The model is in eval mode, as nothing here uses dropout."""
    width = _outputs(task.encoder, task.data.train.inputs[:1]).shape[-1]
    torch.manual_seed(run.seed)
    model = Classifier(nn.Identity(), width, task.classes)
    model.encoder, groups = adapted(task, run.arm, run.series)
    groups["head"] = list(model.head.parameters())
    rated = [{"params": group, "lr": run.rates[kind]} for kind, group in groups.items()]
    return model, torch.optim.AdamW(rated, weight_decay=0, fused=True)


def _batches(examples: int, run: Run) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(run.seed)
    epochs = [torch.randperm(examples, generator=generator) for _ in range(math.ceil(run.epochs))]
    return torch.cat(epochs)[: round(run.epochs * examples)].split(BATCH)


def _fitted(task: Task, run: Run) -> Classifier:
    model, optimizer = prepared(task, run)
    if run.arm == HEAD:
        model.encoder = nn.Identity()
    inputs, labels = _examples(task, run, "train")
    batches = _batches(len(labels), run)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, round(WARM_UP * len(batches)), len(batches)
    )
    for batch in batches:
        F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        for group in optimizer.param_groups:  # so that no kind of parameter clips another
            nn.utils.clip_grad_norm_(group["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def train(task: Task, run: Run) -> dict[str, float]:
    held_out = _examples(task, run, run.scored_on)
    return scores(_fitted(task, run), held_out)


def scores(model: nn.Module, examples: Split) -> dict[str, float]:
    """The loss, and the accuracy in percent."""
    logits, labels = _outputs(model, examples.inputs), examples.labels
    correct = int((logits.argmax(-1) == labels).sum())
    return {"loss": float(F.cross_entropy(logits, labels)), "accuracy": 100 * correct / len(labels)}
