"""What a report says of the records that `python -m bench` writes."""

import json
import statistics
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]
VERDICTS = ("missed", "not measured", "met")


def read(folder: Path, suite: str) -> tuple[Path, Record] | None:
    """A suite's record in a stage's folder, and the path of its tables."""
    for path in folder.rglob(f"{suite}.json"):
        with suppress(ValueError):  # It was cut off.
            return path.with_suffix(".md"), json.loads(path.read_text(encoding="utf-8"))
    return None


def targets(record: Record) -> list[Record]:
    """The missed ones first. Those about a torch.compile peer are left out where none ran."""
    kept = [
        each for each in record["targets"] if "measured" in each or "compile" not in each["what"]
    ]
    return sorted(kept, key=lambda each: VERDICTS.index(each["verdict"]))


def tally(record: Record) -> str:
    verdicts = [each["verdict"] for each in targets(record)]
    counts = [f"{verdicts.count(each)} {each}" for each in VERDICTS if each in verdicts]
    return f"targets: {', '.join(counts)}" if counts else "no targets"


def described(target: Record) -> str:
    measured = f" {target['measured']:.4g}{target['unit']}" if "measured" in target else ""
    return "{verdict}: {case}: {what}".format(**target) + measured


def _median(entry: Record) -> float:
    return float(entry["quartiles_s"]["both"][1])


def times(record: Record) -> Iterator[str]:
    yield "| Case | Contender | Median, ms | Peak, MB |"
    yield "|---|---|---|---|"
    for entry in record["entries"]:
        peak = f"{entry['peak_bytes'] / 1e6:.0f}" if "peak_bytes" in entry else ""
        yield f"| {entry['case']} | {entry['name']} | {1000 * _median(entry):.4g} | {peak} |"


def time_ratio(first: Record, second: Record) -> float | None:
    """The geometric mean, over our own entries that both backends' records have."""
    mine, others = (
        {(each["case"], each["name"]): _median(each) for each in entries if "backend" in each}
        for entries in (first["entries"], second["entries"])
    )
    ratios = [mine[key] / others[key] for key in mine if key in others]
    return statistics.geometric_mean(ratios) if ratios else None
