"""Finished runs, one to a line, so that an interrupted comparison goes on where it stopped."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.finetune.tasks import Task
from bench.finetune.training import Run, train


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self.entries: list[dict[str, Any]] = [json.loads(line) for line in lines]

    def scores(
        self, task: Task, run: Run, trainer: Callable[..., Any] | None = None
    ) -> dict[str, float]:
        """Trains, unless the run is in the log."""
        key = json.loads(json.dumps({"task": task.name, **asdict(run)}))
        entry = next((each for each in self.entries if key.items() <= each.items()), None)
        if entry is None:
            entry = key | {"scores": (trainer or train)(task, run)}
            self.entries.append(entry)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                print(json.dumps(entry), file=file)
            print(json.dumps(entry), flush=True)
        scores: dict[str, float] = entry["scores"]
        return scores
