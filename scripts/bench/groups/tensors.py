"""How time and memory grow with the number of tensors."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from bench.context import Context
from bench.groups.memory import TARGET_BYTES
from bench.process import Run
from bench.report import Table, mebibytes, progress, seconds, verdict
from bench.tensor_files import gaussian_bf16, write_copies

COUNTS = (25_000, 50_000, 100_000)
# The smallest matrix that --scheme quantizes, so that the cost is the metadata's.
SHAPE = (64, 64)
# Over four times the tensors, the cost of one stays the same if growth is linear, and is 4x if quadratic.
LINEAR_GROWTH = 1.25
# With fewer tensors than this, their cost drowns in the variation of starting MPI.
FEWEST_TO_JUDGE = 5_000


@dataclass(frozen=True)
class Cost:
    seconds: float
    first_rank_bytes: float
    other_rank_bytes: float

    @classmethod
    def of(cls, runs: list[Run]) -> "Cost":
        return cls(
            statistics.median(run.seconds for run in runs),
            max(run.peak_bytes[0] for run in runs),
            max(max(run.peak_bytes[1:], default=0) for run in runs),
        )

    def per_tensor(self, start_up: "Cost", n_tensors: int) -> "Cost":
        return Cost(
            (self.seconds - start_up.seconds) / n_tensors,
            (self.first_rank_bytes - start_up.first_rank_bytes) / n_tensors,
            (self.other_rank_bytes - start_up.other_rank_bytes) / n_tensors,
        )


def measure(context: Context, counts: list[int]) -> dict[str, list[list[Run]]]:
    """For each command, its runs at each count."""
    tensor = gaussian_bf16(SHAPE)
    with context.scratch(3 * sum(counts) * tensor.nbytes) as folder:
        converts, restores = [], []
        for n_tensors in counts:
            source, archive = folder / f"{n_tensors}.safetensors", folder / f"{n_tensors}.qd"
            names = [
                f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.up_proj.weight" for i in range(n_tensors)
            ]
            write_copies(source, names, tensor)
            context.run(context.qdist("convert", source, archive, "--scheme", "int8"))
            converts.append(context.qdist("convert", source, folder / "model.qd", "--scheme", "int8"))
            restores.append(context.qdist("restore", archive, folder / "restored.safetensors"))
        return {"convert": context.interleave(*converts), "restore": context.interleave(*restores)}


def add_growth(table: Table, work: str, at_fewest: float, at_most: float, fewest: int) -> None:
    target = f"at most {LINEAR_GROWTH:g}x"
    if fewest < FEWEST_TO_JUDGE or at_fewest <= 0 or at_most <= 0:
        table.add(work, target, "", "too small to measure")
    else:
        growth = at_most / at_fewest
        table.add(work, target, f"{growth:.2f}x", verdict(growth <= LINEAR_GROWTH))


def run(context: Context) -> Iterator[Table]:
    """time and memory at 25,000, 50,000 and 100,000 tensors"""
    counts = [max(context.scaled(count), 2 + i) for i, count in enumerate(COUNTS)]
    progress(f"up to {counts[-1]:,} tensors")
    costs = Table(
        "Many tensors",
        ["Work", "Tensors", "Time", "a tensor", "Rank 0", "a tensor", "Other ranks", "a tensor"],
        note=f"`int8` on matrices of {SHAPE[0]} by {SHAPE[1]}. The cost a tensor leaves out that of a run "
        "with one tensor.",
    )
    targets = Table(
        "Growth with the number of tensors",
        ["Work", "Target", "Measured", "Result"],
        note=f"A ratio is the cost a tensor at {counts[-1]:,} tensors over that at {counts[0]:,}: linear "
        "growth gives 1x.",
    )
    for verb, (start_up_runs, *runs_by_count) in measure(context, [1, *counts]).items():
        totals = [Cost.of(runs) for runs in runs_by_count]
        each = [total.per_tensor(Cost.of(start_up_runs), n) for total, n in zip(totals, counts, strict=True)]
        for n_tensors, runs, total, one in zip(counts, runs_by_count, totals, each, strict=True):
            costs.add(
                verb,
                f"{n_tensors:,}",
                seconds(runs),
                f"{one.seconds * 1e6:.0f} µs",
                mebibytes(total.first_rank_bytes),
                f"{one.first_rank_bytes:,.0f} B",
                mebibytes(total.other_rank_bytes),
                f"{one.other_rank_bytes:,.0f} B",
            )
        add_growth(targets, f"{verb}: time", each[0].seconds, each[-1].seconds, counts[0])
        add_growth(
            targets,
            f"{verb}: memory of rank 0",
            each[0].first_rank_bytes,
            each[-1].first_rank_bytes,
            counts[0],
        )
        if context.ranks > 1:
            peak = totals[-1].other_rank_bytes
            work = f"{verb}: memory of the other ranks at {counts[-1]:,}"
            targets.add(work, mebibytes(TARGET_BYTES), mebibytes(peak), verdict(peak <= TARGET_BYTES))
    yield costs
    yield targets
