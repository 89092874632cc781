"""`python -m bench.finetune`: residual curves beside biases and LoRA, on two frozen models.

It takes about an hour on one core, and goes on from the runs in its log. Delete that to start over.
"""

from bench import machine
from bench.finetune import costs, tasks
from bench.finetune.comparison import compare
from bench.finetune.log import Log
from bench.finetune.options import parse_options
from bench.finetune.report import report
from bench.finetune.search import choose_series, mean_loss, search_series


def main() -> None:
    options = parse_options("python -m bench.finetune", __doc__)
    log = Log(options.out / "finetune.jsonl")
    both = [tasks.images(options.fashion_mnist), tasks.text(options.wordnet)]
    searched = search_series(log, both)
    series = choose_series({each: mean_loss(searches) for each, searches in searched.items()})
    outcomes = {task.name: compare(log, task, series) for task in both}
    measured = {
        task.name: costs.measure(task, [each.search.best for each in outcomes[task.name].values()])
        for task in both
    }
    text = report(machine.facts(), searched, series, outcomes, measured)
    (options.out / "finetune.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
