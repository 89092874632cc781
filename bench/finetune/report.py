"""The comparison as Markdown."""

import statistics
from collections.abc import Mapping, Sequence

from bench.finetune import search, tasks, training
from bench.finetune.arms import BIASES, HEAD, LORA, PER_BLOCK, PER_CHANNEL, RANK, Series
from bench.finetune.comparison import SEEDS, Outcome
from bench.finetune.costs import Cost
from bench.results import Table, Target, megabytes, milliseconds
from bench.writing import markdown, targets_table

Outcomes = Mapping[str, Outcome]  # by arm

_METHOD = f"""\
## Method

- **Images:** `{tasks.VIT}` on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) at {tasks.PIXELS} \
pixels, ten classes, for three epochs.
- **Text:** `{tasks.MINILM}` on definitions from WordNet 3.0 (Princeton University) that are \
{tasks.TOKENS} tokens long, for two epochs. The class is the one of 41 files of nouns and verbs \
in which WordNet's lexicographers put the definition.
- Each task has {tasks.TRAIN:,} examples to train on, {tasks.VALIDATION} to validate and \
{tasks.TEST:,} to test. The encoder is frozen and has no dropout, and a new linear head starts at \
zero. LoRA has rank {RANK}, on every linear layer of the blocks.
- AdamW without weight decay takes batches of {training.BATCH}. The rates rise for \
{training.WARM_UP:.0%} of the steps and then fall to zero. The head, the adapters and the curve \
are each clipped to a norm of 1.
- Each arm searches one learning rate, that of what it adds, from {search.FIRST_RATE:g} in steps \
of about 3, until both neighbours of the best have a higher validation loss. The head keeps the \
rate of the head alone, and LoRA with a curve keeps LoRA's.
- **The searches are short.** Except for the head alone, a run of a search is \
{search.SEARCH_EPOCHS:g} epochs with one seed. A full-length search could choose other rates.
- A seed sets the order of the examples and LoRA's start. All seeds share one test split, whose \
own standard error is about one point.
- Every arm goes through `patch`, so times and memory differ by what is trained and not by the \
kernels. A step is forward, backward and the optimiser. Kept is what is saved for backward, and \
the peak is what both passes add to the weights, their gradients and the batch."""


def report(
    facts: Mapping[str, str],
    searched: Mapping[Series, Sequence[search.Search]],
    series: Series,
    outcomes: Mapping[str, Outcomes],
    costs: Mapping[str, Mapping[str, Cost]],
) -> str:
    parts = [
        "# Fine-tuning frozen models",
        "Written by `python -m bench.finetune`. Every run is in `finetune.jsonl`.",
        "\n".join(f"- {name.capitalize()}: {fact}" for name, fact in facts.items()),
        "## Results",
        f"On the test split, as the mean and standard deviation of {len(SEEDS)} seeds. "
        f"The curves are residual, with K = {series.harmonics} and omega = {series.omega:g}.",
        *(markdown(_results(name, arms, costs[name])) for name, arms in outcomes.items()),
        markdown(targets_table(targets(outcomes["images"]))),
        _METHOD,
        "## Searches",
        "Validation loss, with the choice in bold. K and omega are searched with a curve per "
        "block, each pair at its own best rate. The choice is the smallest K whose mean loss is "
        f"within {search.AS_GOOD:.0%} of the lowest.",
        markdown(_series(searched, series, list(outcomes))),
        *(markdown(_rates(name, arms)) for name, arms in outcomes.items()),
    ]
    return "\n\n".join(parts) + "\n"


def targets(images: Outcomes) -> list[Target]:
    def lead(arm: str, *others: str) -> float:
        return round(images[arm].mean() - max(images[each].mean() for each in others), 2)

    over_head, over_peers = lead(PER_BLOCK, HEAD), lead(PER_CHANNEL, LORA, BIASES)
    return [
        Target(PER_BLOCK, "images, over the head alone", over_head, 3, unit=" points"),
        Target(PER_CHANNEL, "images, over LoRA and biases", over_peers, 0, unit=" points"),
    ]


def _results(name: str, arms: Outcomes, costs: Mapping[str, Cost]) -> Table:
    header = ["Trained", "Numbers beside the head", "Rate", "Accuracy, %", "Each seed", "Loss"]
    rows = [
        [
            arm,
            f"{costs[arm].parameters:,}",
            f"{outcome.search.rate:g}",
            f"{outcome.mean():.1f} ± {statistics.stdev(outcome.each()):.1f}",
            ", ".join(f"{accuracy:.1f}" for accuracy in outcome.each()),
            f"{outcome.mean('loss'):.3f}",
            milliseconds(costs[arm].step_seconds),
            megabytes(costs[arm].kept_bytes),
            megabytes(costs[arm].peak_bytes),
        ]
        for arm, outcome in arms.items()
    ]
    return Table(name.capitalize(), [*header, "Step, ms", "Kept, MB", "Peak, MB"], rows)


def _loss(value: float | None, is_chosen: bool) -> str:
    return "" if value is None else f"**{value:.4f}**" if is_chosen else f"{value:.4f}"


def _series(
    searched: Mapping[Series, Sequence[search.Search]], chosen: Series, names: Sequence[str]
) -> Table:
    rows = [
        [
            str(series.harmonics),
            f"{series.omega:g}",
            *(f"{each.loss:.4f} at {each.rate:g}" for each in searches),
            _loss(search.mean_loss(searches), series == chosen),
        ]
        for series, searches in searched.items()
    ]
    return Table("K and omega", ["K", "Omega", *map(str.capitalize, names), "Mean"], rows)


def _rates(name: str, arms: Outcomes) -> Table:
    searches = {arm: outcome.search for arm, outcome in arms.items()}
    rates = sorted({rate for each in searches.values() for rate in each.losses})
    rows = [
        [arm, *(_loss(each.losses.get(rate), rate == each.rate) for rate in rates)]
        for arm, each in searches.items()
    ]
    return Table(f"Rates, {name}", ["Trained", *(f"{rate:g}" for rate in rates)], rows)
