"""What a suite's report is made from, and what it consists of."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_benchmark.stats import Stats

from bench.case import COPY, compiled
from bench.measure import Measurement

MEGABYTE = 1e6


@dataclass
class Entry:
    """One contender in one case."""

    measured: Measurement
    stats: dict[str, Stats]

    def time(self, of: str = "both") -> float:
        return float(self.stats[of].median)

    def bandwidth(self, of: str = "both") -> float | None:
        """GB/s."""
        moved = self.measured.moved_bytes
        return None if moved is None else moved[of] / self.time(of) / 1e9

    def shown(self) -> str:
        """The median in milliseconds, and half of the interquartile range."""
        return f"{milliseconds(self.time())} ±{self.stats['both'].iqr / 2 / self.time():.0%}"


@dataclass
class Outcome:
    """One case: the parameters of its `bench` function, and its entries."""

    name: str
    parameters: dict[str, Any]
    entries: list[Entry]

    def on(self, backend: str) -> "Outcome":
        """Without the other backends' entries."""
        entries = [each for each in self.entries if each.measured.backend in (None, backend)]
        return Outcome(self.name, self.parameters, entries)

    def get(self, name: str) -> Entry | None:
        return next((each for each in self.entries if each.measured.name == name), None)

    def __getitem__(self, name: str) -> Entry:
        entry = self.get(name)
        if entry is None:
            raise KeyError(f"{self.name} has no contender {name!r}")
        return entry

    def ratio(self, name: str, to: str) -> float | None:
        """Of their times, if both ran."""
        first, second = self.get(name), self.get(to)
        return first.time() / second.time() if first and second else None

    def saving(self, figure: str, name: str, to: str) -> float | None:
        """The ratio of a count or a size, such as "kept_bytes", if both have it."""
        entries = self.get(name), self.get(to)
        first, second = (each and getattr(each.measured, figure) for each in entries)
        return first / second if first and second else None

    def share_of_copy(self, name: str, of: str = "both") -> float | None:
        """Its bandwidth, in percent of that of a copy in the same case."""
        copy = self.get(COPY)
        found, limit = self[name].bandwidth(of), copy.bandwidth("forward") if copy else None
        return 100 * found / limit if found and limit else None

    def best(self, peer: str) -> Entry:
        """The faster of a peer's eager and compiled forms."""
        return min(filter(None, (self[peer], self.get(compiled(peer)))), key=Entry.time)


class Target(NamedTuple):
    case: str
    what: str
    measured: float | None
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"
    device: str | None = "cpu"  # the type that it is set for, or None for any

    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        low = self.at_least is not None and not self.measured >= self.at_least
        high = self.at_most is not None and not self.measured <= self.at_most
        return "missed" if low or high else "met"


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Bar(NamedTuple):
    name: str
    length: float
    label: str
    ours: bool


@dataclass
class Report:
    title: str
    subtitle: str
    tables: list[Table] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    panels: dict[str, list[Bar]] = field(default_factory=dict)
    line: float | None = None  # drawn across each panel


def digits(value: float | None) -> str:
    """Three significant ones, and never an exponent."""
    if value is None:
        return ""
    if value == 0 or value >= 99.95:
        return f"{value:.0f}"
    return f"{value:.{2 - int(f'{value:.2e}'.split('e')[1])}f}"


def milliseconds(seconds: float) -> str:
    return digits(1000 * seconds)


def megabytes(size: int | None) -> str:
    return "" if size is None else digits(size / MEGABYTE)


def detailed(title: str, outcome: Outcome, baseline: str) -> Table:
    """Every figure of every contender. Columns that the case does not have are left out."""
    rows = [
        {
            "Contender": _emphasised(entry),
            "Forward, ms": milliseconds(entry.time("forward")),
            "Backward, ms": milliseconds(entry.time("backward")),
            "Both, ms": entry.shown(),
            f"Time / {baseline}": digits(entry.time() / outcome[baseline].time()),
            "Forward, GB/s": digits(entry.bandwidth("forward")),
            "Backward, GB/s": digits(entry.bandwidth("backward")),
            "Both, GB/s": digits(entry.bandwidth()),
            "Kept, MB": megabytes(entry.measured.kept_bytes),
            "Kept, tensors": str(entry.measured.kept_tensors),
            "Peak, MB": megabytes(entry.measured.peak_bytes),
            "Operators": str(entry.measured.operators or ""),
            "Moved, MB": megabytes(entry.measured.traffic_bytes),
        }
        for entry in outcome.entries
    ]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    return Table(title, header, [[row[column] for column in header] for row in rows])


def _emphasised(entry: Entry) -> str:
    return f"**{entry.measured.name}**" if entry.measured.backend else entry.measured.name


def time_bars(entries: Iterable[Entry], baseline: Entry) -> list[Bar]:
    bars = []
    for entry in entries:
        label = f"{milliseconds(entry.time())} ms"
        if entry is not baseline:
            ratio = entry.time() / baseline.time()
            label += f"  ({ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}x)"
        bars.append(Bar(entry.measured.name, entry.time(), label, bool(entry.measured.backend)))
    return bars


def memory_bars(entries: Iterable[Entry], figure: str = "kept_bytes") -> list[Bar]:
    sizes = [(entry.measured, getattr(entry.measured, figure)) for entry in entries]
    return [Bar(of.name, size, f"{megabytes(size)} MB", bool(of.backend)) for of, size in sizes]
