"""Runs qdist_probe, which measures qdist from inside: see tests/scale/probe.h."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.process import Word, capture

SLICE_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Probed:
    report: dict[str, Any]
    ranks: list[dict[str, Any]]

    @property
    def seconds(self) -> float:
        """Rank 0's, from the start of MPI to its end."""
        return float(self.ranks[0]["seconds"])

    def total(self, field: str) -> float:
        return float(sum(rank[field] for rank in self.ranks))


def probe(build_dir: Path, ranks: int, words: list[Word], settings: Mapping[str, object]) -> Probed:
    program = build_dir / "tests" / "scale" / "qdist_probe"
    with tempfile.TemporaryDirectory() as folder:
        variables = [f"{name}={value}" for name, value in {"PROBE_FOLDER": folder, **settings}.items()]
        # With far more ranks than cores, mpirun may be too starved to see each one finalize.
        launcher: list[Word] = ["mpirun", "--mca", "orte_allowed_exit_without_sync", 1, "-n", ranks]
        report = json.loads(capture(*launcher, "env", *variables, program, *words, "--json"))
        return Probed(report, [json.loads(Path(folder, f"{i}.json").read_text()) for i in range(ranks)])
