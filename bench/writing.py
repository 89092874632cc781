"""Writes a suite's Markdown, JSON and plots."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench import machine, plots
from bench.results import Entry, Outcome, Report, Table, Target

Reporter = Callable[[list[Outcome]], Report]


def write(
    suite: str, reporter: Reporter, outcomes: list[Outcome], folder: Path, caveats: Sequence[str]
) -> Path:
    """Returns the Markdown's path. A run with caveats goes to a subfolder, to spare a full one."""
    folder = folder / "partial" if caveats else folder
    folder.mkdir(parents=True, exist_ok=True)
    facts = machine.facts()
    reports = {
        backend: reporter([outcome.on(backend) for outcome in outcomes])
        for backend in machine.fused_backends()
    }
    parts = [f"# {next(iter(reports.values())).title}", f"Written by `python -m bench {suite}`."]
    if caveats:
        parts.append(f"**Partial run: {'; '.join(caveats)}.**")
    parts.append("\n".join(f"- {name.capitalize()}: {fact}" for name, fact in facts.items()))
    parts.append("Times are medians, and ± is half of the interquartile range.")

    targets: list[dict[str, Any]] = []
    for index, (backend, report) in enumerate(reports.items()):
        parts += [f"## The {backend} backend", report.subtitle + "."]
        if report.panels:
            picture = f"{suite}-{backend}.png" if index else f"{suite}.png"
            plots.draw(report, _caption(backend, caveats), folder / picture)
            parts.append(f"![{report.title}]({picture})")
        here = [each for each in report.targets if each.device in (None, machine.DEVICE.type)]
        parts += [markdown(table) for table in (*report.tables, targets_table(here)) if table.rows]
        targets += [
            {"backend": backend, **_without_none(each._asdict()), "verdict": each.verdict()}
            for each in here
        ]

    entries = [_record(outcome, entry) for outcome in outcomes for entry in outcome.entries]
    record = {"machine": facts, "caveats": caveats, "entries": entries, "targets": targets}
    (folder / f"{suite}.json").write_text(_one_item_a_line(record), encoding="utf-8")
    path = folder / f"{suite}.md"
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return path


def _caption(backend: str, caveats: Sequence[str]) -> str:
    facts = machine.facts()
    threads = f"{facts['threads']} thread{'s' * (facts['threads'] != '1')}"
    words = [facts["hardware"], facts["instruction set"], threads, f"{backend} backend"]
    return "  ·  ".join([*words, facts["versions"], *["partial run"] * bool(caveats)])


def targets_table(targets: list[Target]) -> Table:
    rows = []
    for target in targets:
        bounds = (("at least", target.at_least), ("at most", target.at_most))
        goal = ", ".join(f"{side} {n:g}{target.unit}" for side, n in bounds if n is not None)
        measured = "" if target.measured is None else f"{target.measured:.4g}{target.unit}"
        verdict = "**missed**" if target.verdict() == "missed" else target.verdict()
        rows.append((target.case, target.what, goal, measured, verdict))
    return Table("Targets", ("Case", "Figure", "Target", "Measured", "Result"), rows)


def markdown(table: Table) -> str:
    """With padded columns, since it is read in a terminal too."""
    rows = [table.header, *table.rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join([f"### {table.title}", "", *lines])


def sizes(entry: Entry) -> dict[str, Any]:
    """An entry's figures other than its times."""
    found = asdict(replace(entry.measured, samples={}))
    del found["samples"]
    return _without_none(found)


def _record(outcome: Outcome, entry: Entry) -> dict[str, Any]:
    quartiles = {
        name: [float(f"{seconds:.4g}") for seconds in (stats.q1, stats.median, stats.q3)]
        for name, stats in entry.stats.items()
    }
    steps = entry.stats["both"].rounds
    return {"case": outcome.name, **sizes(entry), "steps": steps, "quartiles_s": quartiles}


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _one_item_a_line(record: dict[str, Any]) -> str:
    """Compact, and yet a new run makes a readable diff."""
    return json.dumps(record, separators=(",", ":")).replace("},{", "},\n{") + "\n"
