"""Rows of a tensor train through libqdist: beside NumPy, and with and without the cache."""

import itertools
import json
import math
import struct
import sys
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.context import Context
from bench.groups.tt import COLUMN_NAMES, COLUMNS, ONE_THREAD, RANK, Factors, Q, decompose, scaled_factors
from bench.process import BenchError, Word, capture
from bench.report import MIB, Spread, Table, count, progress, size, verdict

PEER = Path(__file__).parents[1] / "peers" / "numpy_lookup.py"
BATCH, NUMPY_BATCHES = 4096, (16, 32, 64, 256, 1024, 4096)
RANDOM_BATCHES, ZIPF_BATCHES, CACHE_BYTES = 32, 512, (32 * MIB, 128 * MIB)


@dataclass(frozen=True)
class Lookups:
    row_seconds: float
    hit_rate: float
    last_rows: NDArray[np.float32]


@dataclass(frozen=True)
class Case:
    context: Context
    folder: Path
    p: Factors

    def write_archive(self) -> None:
        """Speed does not depend on the values. So a sparse file of zeros is decomposed, which takes seconds
        and no space, and random cores are written over the result's."""
        source, n_bytes = self.folder / "table.safetensors", 4 * math.prod(self.p) * COLUMNS
        entry = {"dtype": "F32", "shape": [math.prod(self.p), COLUMNS], "data_offsets": [0, n_bytes]}
        header = json.dumps({"table": entry}).encode().ljust(4088)
        with source.open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            file.truncate(file.tell() + n_bytes)
        command = decompose(self.context, source, self.p, self.context.ranks, more=":sample")
        self.context.run(command)
        with tarfile.open(command.output) as tar:
            manifest = tar.extractfile("manifest.jsonl")
            assert manifest
            parts = json.loads(manifest.readlines()[1])["parts"]
        shapes = [(self.p[0], 1, Q * RANK), (self.p[1], RANK, Q * RANK), (self.p[2], RANK, Q)]
        generator = np.random.default_rng(0)
        cores = [generator.standard_normal(shape, np.float32) for shape in shapes]
        np.savez(self.folder / "cores.npz", *cores)
        with command.output.open("r+b") as archive:
            for part, core in zip(parts, cores, strict=True):
                archive.seek(part["offset"])
                archive.write(core.tobytes())

    def count_ids(self, n_timed_batches: int) -> int:
        """As many again warm up."""
        return 2 * BATCH * max(1, self.context.scaled(n_timed_batches))

    def measure(self, *words: Word) -> Lookups:
        seconds, hit_rate = map(float, capture(*words, self.folder / "rows").split())
        return Lookups(seconds, hit_rate, np.fromfile(self.folder / "rows", np.float32)[-16 * COLUMNS :])

    def qdist(self, batch: int, cache_bytes: int = 0) -> Lookups:
        program = self.context.helper_program("lookup")
        return self.measure(program, self.folder / "table.qd", self.folder / "ids", batch, cache_bytes)

    def numpy(self, batch: int) -> Lookups:
        cores = self.folder / "cores.npz"
        return self.measure(*ONE_THREAD, sys.executable, PEER, cores, self.folder / "ids", batch)


def nanoseconds(runs: list[Lookups]) -> str:
    return Spread.of(1e9 * run.row_seconds for run in runs).text(" ns")


def compare(table: Table, work: str, target: int | None, fast: list[Lookups], slow: list[Lookups]) -> None:
    if np.linalg.norm(fast[0].last_rows - slow[0].last_rows) > 1e-5 * np.linalg.norm(slow[0].last_rows):
        raise BenchError(f"{work}: the two sides gave different rows")
    ratio = Spread.of(b.row_seconds / a.row_seconds for a, b in zip(fast, slow, strict=True))
    table.add(
        work,
        f"{target}x faster" if target else "",
        ratio.text("x"),
        verdict(ratio.median >= target) if target else "",
        f"{nanoseconds(fast)} against {nanoseconds(slow)}",
    )


def measure_random(case: Case, table: Table) -> None:
    progress("random rows")
    ids = np.random.default_rng(1).integers(math.prod(case.p), size=case.count_ids(RANDOM_BATCHES))
    ids.tofile(case.folder / "ids")
    best = min(NUMPY_BATCHES, key=lambda batch: case.numpy(batch).row_seconds)
    rounds = [
        (case.qdist(BATCH), case.numpy(BATCH), case.numpy(best), case.qdist(1))
        for _ in range(case.context.repeats)
    ]
    ours, theirs, their_best, singly = map(list, zip(*rounds, strict=True))
    compare(table, f"random rows, against NumPy, both in batches of {BATCH}", 10, ours, theirs)
    compare(table, f"the same, against NumPy in its fastest batches, of {best}", 10, ours, their_best)
    table.add("random rows, one a call", "", nanoseconds(singly))


def measure_zipf(case: Case, table: Table) -> None:
    progress("Zipf rows")
    n_rows, generator = math.prod(case.p), np.random.default_rng(2)
    odds = np.cumsum(1 / np.arange(1, n_rows + 1))
    places = np.searchsorted(odds, generator.random(case.count_ids(ZIPF_BATCHES)) * odds[-1])
    generator.permutation(n_rows)[places].tofile(case.folder / "ids")
    for (batch, target), budget in itertools.product([(BATCH, 2), (1, None)], CACHE_BYTES):
        cache_bytes = case.context.scaled(budget)
        rounds = [(case.qdist(batch, cache_bytes), case.qdist(batch)) for _ in range(case.context.repeats)]
        cached, uncached = map(list, zip(*rounds, strict=True))
        work = f"Zipf rows, {batch} a call: a cache of {size(cache_bytes)} against none"
        compare(table, work, target, cached, uncached)
        table.rows[-1][-1] += f"; {cached[0].hit_rate:.0%} hits"


def run(context: Context) -> Iterator[Table]:
    """reading rows of a tensor train: against NumPy, and with the cache"""
    p = scaled_factors(context, (200, 200, 250))
    table = Table(
        "Row lookups",
        COLUMN_NAMES,
        note=f"{count(math.prod(p))} x {COLUMNS} in F32 cores of ranks {RANK}. Times are the CPU time of "
        "a row on one thread, after a warm-up. NumPy gathers each core's slices and multiplies them with "
        "`matmul`. Zipf's exponent is 1, and its frequent rows are scattered over the table.",
    )
    with context.scratch(64 * MIB) as folder:
        case = Case(context, folder, p)
        case.write_archive()
        measure_random(case, table)
        measure_zipf(case, table)
    yield table
