"""The searches: of learning rates, the same for every arm, and of K and omega.

They see only the validation split, and judge by its loss, which is steadier than its accuracy.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from bench.finetune.arms import BIASES, HEAD, LORA, LORA_AND_CURVE, PER_BLOCK, Series
from bench.finetune.log import Log
from bench.finetune.tasks import Task
from bench.finetune.training import Run

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0)
FIRST_RATE = 1e-2
SEARCH_EPOCHS = 0.5
OMEGAS = (0.0625, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
FIRST_SERIES = Series(2, 1.0)
# Harmonics cost time, so a series whose loss is within this share of the lowest is as good.
AS_GOOD = 0.01


class Search(NamedTuple):
    best: Run
    rate: float
    losses: dict[float, float]  # by rate

    @property
    def loss(self) -> float:
        return self.losses[self.rate]


def descend(
    grid: Sequence[float], first: float, loss_at: Callable[[float], float]
) -> dict[float, float]:
    """Tries points of the grid until both neighbours of the best one are worse."""
    losses: dict[float, float] = {}
    untried = [first]
    while untried:
        loss = loss_at(untried[0])
        losses[untried[0]] = math.inf if math.isnan(loss) else loss
        best = grid.index(_best(losses))
        if best in (0, len(grid) - 1):
            raise RuntimeError(f"the best point is at the edge of the grid: {losses}")
        untried = [each for each in (grid[best - 1], grid[best + 1]) if each not in losses]
    return losses


def _best(losses: dict[float, float]) -> float:
    return min(sorted(losses), key=losses.__getitem__)


def search(log: Log, task: Task, arm: str, series: Series | None = None) -> Search:
    """Of the rate of what the arm adds. Its other rates are those of the arm that it adds to."""
    if arm == HEAD:  # whose runs cost nothing, as the features are kept
        kind, start = "head", Run(arm, None, {}, task.epochs)
    else:
        kind = {BIASES: "biases", LORA: "LoRA"}.get(arm, "curve")
        inherited = search(log, task, LORA if arm == LORA_AND_CURVE else HEAD).best.rates
        start = Run(arm, series, inherited, SEARCH_EPOCHS)

    def at(rate: float) -> Run:
        return replace(start, rates=start.rates | {kind: rate})

    losses = descend(RATES, FIRST_RATE, lambda rate: log.scores(task, at(rate))["loss"])
    return Search(at(_best(losses)), _best(losses), losses)


def search_series(log: Log, tasks: Sequence[Task]) -> dict[Series, list[Search]]:
    """For a curve per block: omega at K = 2, then the K on either side. Each gets its own rate."""
    found: dict[Series, list[Search]] = {}

    def loss_of(series: Series) -> float:
        found[series] = [search(log, task, PER_BLOCK, series) for task in tasks]
        return mean_loss(found[series])

    harmonics, first = FIRST_SERIES
    omega = _best(descend(OMEGAS, first, lambda omega: loss_of(Series(harmonics, omega))))
    for each in (harmonics // 2, harmonics * 2):
        loss_of(Series(each, omega))
    return dict(sorted(found.items()))


def mean_loss(searches: Sequence[Search]) -> float:
    return statistics.mean(each.loss for each in searches)


def choose_series(losses: dict[Series, float]) -> Series:
    good = [each for each in losses if losses[each] <= (1 + AS_GOOD) * min(losses.values())]
    return min(good, key=lambda series: (series.harmonics, losses[series]))


def in_full(task: Task, found: Search, seed: int) -> Run:
    """The run that is scored on the test split."""
    return replace(found.best, epochs=task.epochs, seed=seed, scored_on="test")
