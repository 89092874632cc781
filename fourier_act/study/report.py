"""A comparison as Markdown, which is aligned to be read in a terminal too."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence

from fourier_act.study.comparison import Group, gaps, paired_test

Rows = list[list[str]]
_CHECKPOINTS = {"best": "Best on validation", "last": "Last epoch"}
_NONE = "n/a"
# What Markdown would act on. An underscore inside a word is plain text already.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


def markdown(
    groups: Mapping[str, Group], baseline: str, checkpoint: str, notes: Sequence[str] = ()
) -> str:
    settings = next(iter(groups[baseline].values())).settings
    chosen = _CHECKPOINTS[checkpoint].lower()
    several_seeds = len({seed for group in groups.values() for seed in group}) > 1
    spread = ", mean ± standard deviation" * any(len(group) > 1 for group in groups.values())
    epochs = f"{settings.recipe.epochs} epoch{'s' * (settings.recipe.epochs != 1)}"
    title = f"Test accuracy in %{spread} ({settings.experiment}, {epochs})"
    tables = {title: _accuracies(groups)}
    if several_seeds:
        tables[f"Each seed ({chosen})"] = _seeds(groups, baseline, checkpoint)
    if len(groups) > 1:
        heading = f"Points over {baseline}, paired by seed ({chosen})"
        tables[heading] = _tests(groups, baseline, checkpoint)
    for label, group in groups.items():
        activation = next(iter(group.values())).settings.activation
        if activation.start is not None and not activation.frozen:
            tables[f"Final coefficients of {label}"] = _coefficients(group)
    parts = [f"{_literal(heading)}:\n\n{_table(rows)}" for heading, rows in tables.items()]
    remarks = [*_untested(groups, baseline, checkpoint), *notes]
    return "\n".join([*parts, *(f"{_literal(remark)}\n" for remark in remarks)])


def _accuracies(groups: Mapping[str, Group]) -> Rows:
    rows = [["Activation", "Parameters", "Seeds", *_CHECKPOINTS.values()]]
    for label, group in groups.items():
        runs = list(group.values())
        means = (_summary([run.percent(which) for run in runs]) for which in _CHECKPOINTS)
        rows.append([label, f"{runs[0].result.parameters:,}", str(len(runs)), *means])
    return rows


def _seeds(groups: Mapping[str, Group], baseline: str, checkpoint: str) -> Rows:
    columns = {}
    for label, group in groups.items():
        over = {} if label == baseline else gaps(group, groups[baseline], checkpoint)
        columns[label] = {
            seed: f"{run.percent(checkpoint):.2f}"
            + (f" ({over[seed]:+.2f})" if seed in over else "")
            for seed, run in group.items()
        }
    seeds = sorted({seed for group in groups.values() for seed in group})
    rows = [[str(seed), *(column.get(seed, "") for column in columns.values())] for seed in seeds]
    return [["Seed", *columns], *rows]


def _tests(groups: Mapping[str, Group], baseline: str, checkpoint: str) -> Rows:
    rows = [["Activation", "Pairs", "Gap", "95% interval", "t", "p"]]
    for label, group in groups.items():
        if label == baseline:
            continue
        over = list(gaps(group, groups[baseline], checkpoint).values())
        cells = [_NONE] * 3
        if test := paired_test(over):
            cells = [f"{test.low:+.2f} to {test.high:+.2f}", f"{test.t:.2f}", f"{test.p:#.2g}"]
        rows.append([label, str(len(over)), _summary(over, "+"), *cells])
    return rows


def _untested(groups: Mapping[str, Group], baseline: str, checkpoint: str) -> list[str]:
    """Why a gap has no test, lest it be read as a finding."""
    reasons = (
        "no seed in common",
        "one seed in common, so the gap may be chance",
        "the same gap at every seed",
    )
    labels: dict[str, list[str]] = {}
    for label, group in groups.items():
        over = list(gaps(group, groups[baseline], checkpoint).values())
        if label != baseline and paired_test(over) is None:
            labels.setdefault(reasons[min(len(over), 2)], []).append(label)
    return [
        f"No test of {' or '.join(names)} against {baseline}: {reason}."
        for reason, names in labels.items()
    ]


def _coefficients(group: Group) -> Rows:
    finals = {seed: finished.run.curves()[-1] for seed, finished in group.items()}
    rows: dict[str, Iterable[float]] = {str(seed): c.coefficients for seed, c in finals.items()}
    if len(finals) > 1:
        columns = list(zip(*rows.values(), strict=True))
        rows["Mean"] = map(statistics.mean, columns)
        rows["Deviation"] = map(statistics.stdev, columns)
        rows["Range"] = (max(column) - min(column) for column in columns)
    # A spread means little without the distance that the coefficients have come.
    start = next(iter(group.values())).run.curves()[0]
    rows["Start"] = start.coefficients
    body = [[name, *(f"{value:7.4f}" for value in values)] for name, values in rows.items()]
    return [["Seed", *start.names], *body]


def _summary(values: Sequence[float], sign: str = "") -> str:
    if not values:
        return _NONE
    mean = f"{statistics.mean(values):{sign}.2f}"
    return mean if len(values) == 1 else f"{mean} ± {statistics.stdev(values):.2f}"


def _literal(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.splitlines()))


def _table(rows: Rows) -> str:
    header, *body = (list(map(_literal, row)) for row in rows)
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
