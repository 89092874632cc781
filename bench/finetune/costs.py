"""What a training step of each arm takes."""

import statistics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import memory, timing
from bench.case import Case, Contender
from bench.finetune.tasks import Task
from bench.finetune.training import BATCH, Run, prepared

ROUNDS = 5


class Cost(NamedTuple):
    parameters: int  # trained beside the head
    step_seconds: float
    kept_bytes: int
    peak_bytes: int


class _Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(inputs), labels)


def measure(task: Task, runs: list[Run]) -> dict[str, Cost]:
    """By arm. The arms take turns, and the head alone computes its features in each step."""
    contenders, counts = [], []
    for run in runs:
        model, optimizer = prepared(task, run)
        contenders.append(Contender(run.arm, _Loss(model), run.arm, optimizer=optimizer))
        counts.append(sum(p.numel() for p in model.encoder.parameters() if p.requires_grad))
    batch = tuple(column[:BATCH] for column in task.data.train)
    case = Case(contenders, batch, torch.ones(()), torch.float32, elements=1, fewest_rounds=ROUNDS)
    samples = timing.interleave(case, seconds=1e-3, effort=1.0)  # one step in each round
    return {
        each.name: Cost(
            count,
            statistics.median(times["both"]),
            memory.kept_for_backward(case, each)[0],
            memory.peak_of_step(case, each),
        )
        for each, count, times in zip(contenders, counts, samples, strict=True)
    }
