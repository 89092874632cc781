"""Every arm on one task: its search of rates, then its seeds."""

import statistics
from typing import NamedTuple

from bench.finetune.arms import ARMS, CURVES, Series
from bench.finetune.log import Log
from bench.finetune.search import Search, in_full, search
from bench.finetune.tasks import Task

SEEDS = (1, 2, 3)  # The search has seed 0.


class Outcome(NamedTuple):
    search: Search
    scores: list[dict[str, float]]  # on the test split, by seed

    def each(self, score: str = "accuracy") -> list[float]:
        return [seed[score] for seed in self.scores]

    def mean(self, score: str = "accuracy") -> float:
        return statistics.mean(self.each(score))


def compare(log: Log, task: Task, series: Series) -> dict[str, Outcome]:
    outcomes = {}
    for arm in ARMS:
        found = search(log, task, arm, series if arm in CURVES else None)
        scores = [log.scores(task, in_full(task, found, seed)) for seed in SEEDS]
        outcomes[arm] = Outcome(found, scores)
    return outcomes
