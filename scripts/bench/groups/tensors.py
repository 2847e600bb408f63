"""How time and memory grow with the number of tensors."""

from collections.abc import Iterator
from pathlib import Path

from bench.context import Context
from bench.groups.memory import TARGET_BYTES
from bench.process import Command, Run
from bench.report import Spread, Table, mebibytes, progress, seconds, time_ratio, verdict
from bench.tensor_files import expert_names, gaussian_bf16, write_copies

MOST_TENSORS, GROWTH = 100_000, 10
# The smallest matrix that --scheme quantizes, so that the cost is the metadata's.
SHAPE = (64, 64)
COPY, ARCHIVE = "copy to safetensors", "convert to an `int8` archive"
MOST_TIMES_THE_COPY, AIM = 2, 1.2
# Ten times the tensors take 10x the time if growth is linear, and 100x if it is quadratic.
MOST_GROWTH = 12.5
# With fewer tensors than this, their cost drowns in the variation of starting MPI.
FEWEST_TO_JUDGE = 5_000


def commands_for(context: Context, folder: Path, n_tensors: int) -> dict[str, Command]:
    source, archive = folder / f"{n_tensors}.safetensors", folder / f"{n_tensors}.qd"
    write_copies(source, expert_names(n_tensors), gaussian_bf16(SHAPE))
    context.run(context.qdist("convert", source, archive, "--scheme", "int8"))
    return {
        COPY: context.qdist("convert", source, folder / "output.safetensors"),
        ARCHIVE: context.qdist("convert", source, folder / "output.qd", "--scheme", "int8"),
        "restore that archive": context.qdist("restore", archive, folder / "output.safetensors"),
        "copy to `.h5`": context.qdist("convert", source, folder / "output.h5"),
    }


def growth(few: list[Run], many: list[Run], start_up: list[Run], n_few: int) -> str:
    idle, short, long = (Spread.of(run.seconds for run in runs).median for runs in (start_up, few, many))
    if n_few < FEWEST_TO_JUDGE or short <= idle:
        return "too small to measure"
    ratio = (long - idle) / (short - idle)
    return f"{ratio:.1f}x, {verdict(ratio <= MOST_GROWTH)}"


def other_rank_bytes(runs: list[Run]) -> int:
    return max(max(run.peak_bytes[1:], default=0) for run in runs)


def run(context: Context) -> Iterator[Table]:
    """100,000 small tensors: an archive against a copy, and growth from 10,000"""
    n_few = max(context.scaled(MOST_TENSORS) // GROWTH, 2)
    n_many = n_few * GROWTH
    progress(f"up to {n_many:,} tensors")
    with context.scratch(4 * n_many * gaussian_bf16(SHAPE).nbytes) as folder:
        one, few, many = (commands_for(context, folder, n_tensors) for n_tensors in (1, n_few, n_many))
        start_up, *runs = context.interleave(one[COPY], *few.values(), *many.values(), bytes_a_parameter=1)
    few_runs = dict(zip(few, runs[: len(few)], strict=True))
    many_runs = dict(zip(many, runs[len(few) :], strict=True))

    costs = Table(
        "Many tensors",
        [
            "Work",
            f"{n_few:,} tensors",
            f"{n_many:,} tensors",
            "Growth",
            "Memory of rank 0",
            "Of another rank",
        ],
        note=f"Matrices of {SHAPE[0]} by {SHAPE[1]}. Growth leaves out the time of a run with one tensor, "
        f"and its target is {MOST_GROWTH}x. Memory is that of the larger job.",
    )
    for work, own in many_runs.items():
        costs.add(
            work,
            seconds(few_runs[work]),
            seconds(own),
            growth(few_runs[work], own, start_up, n_few),
            mebibytes(max(run.peak_bytes[0] for run in own)),
            mebibytes(other_rank_bytes(own)),
        )
    yield costs

    targets = Table("Many tensors: the targets", [f"With {n_many:,} tensors", "Target", "Measured", "Result"])
    ratio = time_ratio(many_runs[ARCHIVE], many_runs[COPY])
    for target, most in (("at most", MOST_TIMES_THE_COPY), ("aim:", AIM)):
        work = "the `int8` archive's time, against the copy's"
        targets.add(work, f"{target} {most}x", ratio.text("x"), verdict(ratio.median <= most))
    if context.ranks > 1:
        peak = max(map(other_rank_bytes, many_runs.values()))
        work = "memory of a rank other than 0"
        targets.add(work, mebibytes(TARGET_BYTES), mebibytes(peak), verdict(peak <= TARGET_BYTES))
    yield targets
