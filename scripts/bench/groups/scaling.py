"""What rank 0 spends alone on a model of a trillion parameters, which no number of ranks shortens."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from bench.context import TARGET_PARAMS, Context
from bench.probe import SLICE_ELEMENTS, Probed, probe
from bench.process import Word, remove
from bench.report import MIB, Spread, Table, mebibytes, progress, size, verdict
from bench.tensor_files import BF16_BYTES, data_bytes, expert_names, write_sparse

N_TENSORS, SHAPE, TENSORS_A_SHARD = 100_000, (2442, 4096), 500
RANK_COUNTS = (2, 8, 32, 128)
STREAM_SECONDS = 4
MOST_SHARE_OF_EARLIER, MOST_BYTES = 0.1, 128 * MIB


def write_model(folder: Path, n_tensors: int) -> int:
    """A Hugging Face folder of sparse shards. Returns its tensors' bytes."""
    names = expert_names(n_tensors)
    weight_map: dict[str, str] = {}
    folder.mkdir()
    for first in range(0, n_tensors, TENSORS_A_SHARD):
        shapes = dict.fromkeys(names[first : first + TENSORS_A_SHARD], SHAPE)
        write_sparse(folder / f"model-{first:06}.safetensors", shapes)
        weight_map |= dict.fromkeys(shapes, f"model-{first:06}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return data_bytes(dict.fromkeys(names, SHAPE))


def run_hollow(build_dir: Path, ranks: int, model: Path) -> Probed:
    progress(f"{ranks} ranks of {build_dir}")
    output = model.with_suffix(".qd")
    words: list[Word] = ["convert", model, output, "--scheme", "int8"]
    # At full size, the sleeps add up to STREAM_SECONDS on each rank.
    slice_seconds = STREAM_SECONDS * ranks * SLICE_ELEMENTS / (N_TENSORS * math.prod(SHAPE))
    probed = probe(build_dir, ranks, words, {"PROBE_HOLLOW": 1, "PROBE_SLICE_SECONDS": slice_seconds})
    remove(output)
    return probed


def alone_seconds(runs: list[Probed]) -> Spread:
    return Spread.of(run.ranks[0]["serial_cpu_seconds"] for run in runs)


def first_rank_bytes(runs: list[Probed]) -> float:
    return float(max(run.ranks[0]["peak_bytes"] for run in runs))


def costs(runs: list[Probed]) -> list[str]:
    dealing = Spread.of(run.ranks[0]["dealing_cpu_seconds"] for run in runs)
    return [
        alone_seconds(runs).text(" s"),
        f"{dealing.median:.2f} s",
        f"{runs[0].total('messages'):,.0f} in {size(runs[0].total('message_bytes'))}",
        mebibytes(first_rank_bytes(runs)),
        mebibytes(max(rank["peak_bytes"] for run in runs for rank in run.ranks[1:])),
    ]


def judge(runs: list[Probed], earlier: list[Probed]) -> Table:
    table = Table("Rank 0's targets", ["Rank 0, of 2 ranks", "Target", "Measured", "Result"])
    work, target = "time alone, against the earlier build's", f"at most {MOST_SHARE_OF_EARLIER:.0%}"
    if earlier:
        share = alone_seconds(runs).median / alone_seconds(earlier).median
        table.add(work, target, f"{share:.1%}", verdict(share <= MOST_SHARE_OF_EARLIER))
    else:
        table.add(work, target, "", "skipped: it needs --earlier-build")
    peak = first_rank_bytes(runs)
    table.add("peak memory", mebibytes(MOST_BYTES), mebibytes(peak), verdict(peak <= MOST_BYTES))
    return table


def run(context: Context) -> Iterator[Table]:
    """rank 0's time alone and its memory, for 1T parameters on up to 128 ranks"""
    n_tensors = max(context.scaled(N_TENSORS), 1)
    fewest, *more = RANK_COUNTS if context.params >= TARGET_PARAMS else RANK_COUNTS[:2]
    with context.scratch(n_tensors * 5000, on_disk=True) as folder:
        model = folder / "model"
        n_bytes = write_model(model, n_tensors)
        runs = {fewest: [run_hollow(context.build_dir, fewest, model) for _ in range(context.repeats)]}
        earlier = [run_hollow(context.earlier_build, fewest, model)] if context.earlier_build else []
        runs |= {ranks: [run_hollow(context.build_dir, ranks, model)] for ranks in more}
    table = Table(
        f"{n_bytes / BF16_BYTES / 1e12:.2f}T parameters in {n_tensors:,} tensors",
        ["Ranks", "Rank 0 alone", "Rank 0 dealing", "Messages", "Memory of rank 0", "Of another rank"],
        note=f"A folder of sparse shards, {size(n_bytes)}, to an `int8` archive with a `--json` report. Each "
        "rank converts its first slices, and then sleeps in place of converting. Times are rank 0's "
        "processor time: alone, before and after the stream; and dealing, during it. Only the first row "
        "is repeated.",
    )
    for ranks, own_runs in runs.items():
        table.add(str(ranks), *costs(own_runs))
    if earlier:
        table.add(f"{fewest}, the earlier build", *costs(earlier))
    yield table
    yield judge(runs[fewest], earlier)
