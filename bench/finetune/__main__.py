"""`python -m bench.finetune`: residual curves beside biases and LoRA, on two frozen models.

It takes about an hour on one core, and goes on from the runs in its log. Delete that to start over.
"""

import argparse
from pathlib import Path

from bench import machine
from bench.finetune import costs, tasks
from bench.finetune.comparison import compare
from bench.finetune.log import Log
from bench.finetune.report import report
from bench.finetune.search import choose_series, mean_loss, search_series

RESULTS = Path(__file__).parents[1] / "results"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.finetune", description=__doc__)
    parser.add_argument("--out", type=Path, help="default: this machine's in bench/results")
    data = {
        "--fashion-mnist": (tasks.FASHION_MNIST, "dataset-fashion-mnist", "train-images*"),
        "--wordnet": (tasks.WORDNET, "wordnet-base", "data.noun"),
    }
    for option, (folder, _, _) in data.items():
        parser.add_argument(option, type=Path, default=folder, help="default: %(default)s")
    options = parser.parse_args()
    for option, (_, package, file) in data.items():
        folder = getattr(options, option[2:].replace("-", "_"))
        if not any(folder.glob(file)):
            parser.error(f"{folder} has no {file}: install Debian's {package}, or give {option}")
    if machine.GPU:
        parser.error("this comparison runs on the CPU: set CUDA_VISIBLE_DEVICES to nothing")
    return options


def main() -> None:
    options = _options()
    folder = options.out or RESULTS / machine.folder_name()
    log = Log(folder / "finetune.jsonl")
    both = [tasks.images(options.fashion_mnist), tasks.text(options.wordnet)]
    searched = search_series(log, both)
    series = choose_series({each: mean_loss(searches) for each, searches in searched.items()})
    outcomes = {task.name: compare(log, task, series) for task in both}
    measured = {
        task.name: costs.measure(task, [each.search.best for each in outcomes[task.name].values()])
        for task in both
    }
    text = report(machine.facts(), searched, series, outcomes, measured)
    (folder / "finetune.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
