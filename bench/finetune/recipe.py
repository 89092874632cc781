"""`python -m bench.finetune.recipe`: whether a curve beside LoRA needs more than a stock Trainer.

It takes about a quarter of an hour on one core, and goes on from the runs in its log.
"""

import statistics
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from bench import machine
from bench.finetune import tasks, training
from bench.finetune.arms import LORA, LORA_AND_SHARED
from bench.finetune.comparison import SEEDS
from bench.finetune.log import Log
from bench.finetune.options import parse_options
from bench.finetune.search import FIRST_SERIES
from bench.finetune.tasks import Task
from bench.results import Table
from bench.writing import markdown

# What the searches of `python -m bench.finetune` chose for LoRA and a curve per block.
RATES = {
    "images": {"head": 0.003, "LoRA": 0.01, "curve": 0.01},
    "text": {"head": 0.01, "LoRA": 0.01, "curve": 0.0001},
}
RECIPES = {
    "LoRA, stock Trainer": (LORA, True),
    "LoRA and a shared curve, stock Trainer": (LORA_AND_SHARED, True),
    "LoRA and a shared curve, rated and clipped apart": (LORA_AND_SHARED, False),
}
_METHOD = f"""\
## Method

- The tasks, LoRA, the batches and the schedule are those of `python -m bench.finetune`. The curve \
is residual, with K = {FIRST_SERIES.harmonics} and omega = {FIRST_SERIES.omega:g}.
- Every run goes through `transformers.Trainer`. TRL's `SFTTrainer` takes only language models, \
and inherits its optimiser and its clipping from that class.
- A stock Trainer has one rate, LoRA's, and clips all gradients together to a norm of 1.
- Apart, the head, LoRA and the curve each have a rate and are each clipped to 1. The rates are \
those that were searched for LoRA with a curve per block: none was searched again.
- All seeds share one test split, whose own standard error is about one point."""


@dataclass(frozen=True)
class Run(training.Run):
    stock: bool = True


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.model.eval()(inputs), labels)}  # without dropout


class _ClipEachGroup(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_: Any, optimizer: torch.optim.Optimizer, **__: Any) -> None:
        for group in optimizer.param_groups:
            nn.utils.clip_grad_norm_(group["params"], 1.0)


def train(task: Task, run: Run) -> dict[str, float]:
    model, optimizer = training.prepared(task, run)
    rows = [{"inputs": x, "labels": label} for x, label in zip(*task.data.train, strict=True)]
    apart = {"optimizers": (optimizer, None), "callbacks": [_ClipEachGroup()]}
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            learning_rate=run.rates["LoRA"],
            max_grad_norm=1.0 if run.stock else float("inf"),
            per_device_train_batch_size=training.BATCH,
            num_train_epochs=run.epochs,
            warmup_steps=round(training.WARM_UP * run.epochs * len(rows) / training.BATCH),
            seed=run.seed,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        extras = {} if run.stock else apart
        transformers.Trainer(_WithLoss(model), settings, train_dataset=rows, **extras).train()
    return training.scores(model, task.data.test)


def results(log: Log, task: Task) -> Table:
    rows = []
    for name, (arm, stock) in RECIPES.items():
        series = None if arm == LORA else FIRST_SERIES
        runs = [Run(arm, series, RATES[task.name], task.epochs, s, "test", stock) for s in SEEDS]
        scores = [log.scores(task, run, train) for run in runs]
        each = [score["accuracy"] for score in scores]
        rows.append(
            [
                name,
                f"{statistics.mean(each):.1f} ± {statistics.stdev(each):.1f}",
                ", ".join(f"{accuracy:.1f}" for accuracy in each),
                f"{statistics.mean(score['loss'] for score in scores):.3f}",
            ]
        )
    return Table(task.name.capitalize(), ["Recipe", "Accuracy, %", "Each seed", "Loss"], rows)


def main() -> None:
    options = parse_options("python -m bench.finetune.recipe", __doc__)
    log = Log(options.out / "recipe.jsonl")
    both = [tasks.text(options.wordnet), tasks.images(options.fashion_mnist)]
    parts = [
        "# A curve under a stock Trainer",
        "Written by `python -m bench.finetune.recipe`. Every run is in `recipe.jsonl`.",
        "\n".join(f"- {name.capitalize()}: {fact}" for name, fact in machine.facts().items()),
        "## Results",
        f"On the test split, as the mean and standard deviation of {len(SEEDS)} seeds.",
        *(markdown(results(log, task)) for task in both),
        _METHOD,
    ]
    text = "\n\n".join(parts) + "\n"
    (options.out / "recipe.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
