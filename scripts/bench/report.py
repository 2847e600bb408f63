"""Markdown tables, and the statistics and units of their cells."""

import statistics
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from bench.process import Run

MIB = 1 << 20


class Skipped(Exception):
    """This machine lacks what a case needs. The message says what."""


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    note: str = ""

    def add(self, *cells: str) -> None:
        """Cells left off the end are empty."""
        self.rows.append([*cells, *[""] * (len(self.columns) - len(cells))])

    def markdown(self) -> str:
        header, *body = ("| " + " | ".join(row) + " |" for row in [self.columns, *self.rows])
        lines = [f"## {self.title}", "", header, "|" + "---|" * len(self.columns), *body, ""]
        return "\n".join([*lines, self.note, ""] if self.note else lines)


@dataclass(frozen=True)
class Spread:
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Spread":
        values = sorted(samples)
        return cls(statistics.median(values), values[0], values[-1])

    def text(self, unit: str) -> str:
        digits = 0 if self.median >= 100 else 1 if self.median >= 10 else 2
        median = f"{self.median:.{digits}f}{unit}"
        if self.least == self.most:
            return median
        return f"{median} ({self.least:.{digits}f} to {self.most:.{digits}f})"


def seconds(runs: list[Run]) -> str:
    return Spread.of(run.seconds for run in runs).text(" s")


def time_ratio(runs: list[Run], baseline: list[Run], factor: float = 1) -> Spread:
    """Ratios are taken within each pair, where both runs met the same machine."""
    return Spread.of(factor * run.seconds / base.seconds for run, base in zip(runs, baseline, strict=True))


def peak_bytes(runs: list[Run]) -> int:
    return max(max(run.peak_bytes) for run in runs)


def anonymous_bytes(runs: list[Run]) -> int:
    """Of all ranks together."""
    return max(sum(run.anonymous_bytes) for run in runs)


def compared_memory(ours: list[Run], theirs: list[Run]) -> str:
    return f"{mebibytes(anonymous_bytes(ours))} / {mebibytes(anonymous_bytes(theirs))}"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def mebibytes(n_bytes: float) -> str:
    return f"{n_bytes / MIB:,.0f} MiB"


def size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.1f} MB"


def count(number: int) -> str:
    return f"{number / 1e9:g}B" if number >= 1e9 else f"{number / 1e6:g}M"


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
