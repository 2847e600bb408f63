"""What can be shown of a large job on a few cores. Runs go through qdist_probe: see tests/scale/probe.h."""

import filecmp
import json
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from bench.context import TARGET_PARAMS, Context
from bench.hardware import file_system
from bench.process import BenchError, Word, capture, remove
from bench.report import Spread, Table, mebibytes, progress, size, verdict
from bench.tensor_files import data_bytes, write_sparse

SLICE_ELEMENTS = 1 << 21

BALANCE_RANKS, SLOWNESS, BALANCE_TARGET = 8, 4, 1.25
# Several times a slice's real cost, even when 8 ranks share 2 cores.
BALANCE_SLICE_SECONDS = 0.1
SPEED_UP_TARGET = 1.8
JOURNAL_TARGET = 0.03

HUGE_TENSORS, HUGE_SHAPE, TENSORS_A_SHARD = 100_000, (2442, 4096), 500
HUGE_RANKS, PROJECTED_RANKS = (2, 8, 32, 128), 1024
HOLLOW_STREAM_SECONDS = 4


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


def probe(context: Context, ranks: int, words: list[Word], settings: Mapping[str, object]) -> Probed:
    program = context.build_dir / "tests" / "scale" / "qdist_probe"
    with tempfile.TemporaryDirectory() as folder:
        variables = [f"{name}={value}" for name, value in {"PROBE_FOLDER": folder, **settings}.items()]
        # With far more ranks than cores, mpirun may be too starved to see each one finalize.
        launcher: list[Word] = ["mpirun", "--mca", "orte_allowed_exit_without_sync", 1, "-n", ranks]
        report = json.loads(capture(*launcher, "env", *variables, program, *words, "--json"))
        return Probed(report, [json.loads(Path(folder, f"{i}.json").read_text()) for i in range(ranks)])


def take_turns(
    context: Context, output: Path, *cases: tuple[int, list[Word], Mapping[str, object]]
) -> list[list[Probed]]:
    """As Context.interleave does."""
    runs: list[list[Probed]] = [[] for _ in cases]
    turns = list(zip(cases, runs, strict=True))
    for _ in range(context.repeats):
        for case, own_runs in turns:
            context.warm()
            own_runs.append(probe(context, *case))
            remove(output)
        turns.reverse()
    return runs


def balance(context: Context) -> Table:
    progress("a slow rank")
    table = Table(
        f"One slow rank of {BALANCE_RANKS}",
        ["Slow rank", "Target", "Measured", "Result", "Time", "Ideal", "Its share of the work"],
        note="A real conversion to `int8`, in which each slice is stretched to "
        f"{BALANCE_SLICE_SECONDS * 1e3:g} ms by a sleep, and to {SLOWNESS} times that on the slow rank. The "
        "ideal is all slices at the ranks' summed speed. The time is the whole job's, without starting "
        "MPI.",
    )
    with context.scratch(context.checkpoint.stat().st_size * 11 // 10) as folder:
        expected, output = folder / "expected.qd", folder / "model.qd"
        context.run(context.qdist("convert", context.checkpoint, expected, "--scheme", "int8"))
        words: list[Word] = ["convert", context.checkpoint, output, "--scheme", "int8"]
        for slow_rank in (None, BALANCE_RANKS - 1, 0):
            settings = {
                "PROBE_SLICE_SECONDS": BALANCE_SLICE_SECONDS,
                "PROBE_SLOW_RANK": BALANCE_RANKS if slow_rank is None else slow_rank,
            }
            runs = []
            for _ in range(min(context.repeats, 3)):
                runs.append(probe(context, BALANCE_RANKS, words, settings))
                if not filecmp.cmp(expected, output, shallow=False):
                    raise BenchError("a slow rank changed the output")
                remove(output)
            n_elements = runs[0].total("elements")
            speed = BALANCE_RANKS if slow_rank is None else BALANCE_RANKS - 1 + 1 / SLOWNESS
            ideal = n_elements / SLICE_ELEMENTS * BALANCE_SLICE_SECONDS / speed
            ratio = Spread.of(run.seconds / ideal for run in runs)
            times = [Spread.of(run.seconds for run in runs).text(" s"), f"{ideal:.2f} s"]
            if slow_rank is None:
                table.add("none", "", ratio.text("x"), "", *times)
                continue
            share = statistics.median(run.ranks[slow_rank]["elements"] for run in runs) / n_elements
            result = verdict(ratio.median <= BALANCE_TARGET)
            table.add(
                str(slow_rank), f"at most {BALANCE_TARGET}x", ratio.text("x"), result, *times, f"{share:.1%}"
            )
    return table


def speed_up(context: Context) -> Table:
    progress("2 ranks against 1")
    table = Table(
        "2 ranks against 1",
        ["Work", "Target", "Measured", "Result", "1 rank", "2 ranks"],
        note="Whole jobs, without starting MPI. The scalar kernels make the work compute-bound.",
    )
    with context.scratch(context.checkpoint.stat().st_size) as folder:
        output = folder / "model.qd"
        words: list[Word] = ["convert", context.checkpoint, output, "--scheme", "int4"]
        for work, settings in [("`int4`, scalar kernels", {"QDIST_ISA": "scalar"}), ("`int4`", {})]:
            one, two = take_turns(context, output, (1, words, settings), (2, words, settings))
            ratio = Spread.of(a.seconds / b.seconds for a, b in zip(one, two, strict=True))
            target, result = f"{SPEED_UP_TARGET}x faster", verdict(ratio.median >= SPEED_UP_TARGET)
            times = (Spread.of(run.seconds for run in runs).text(" s") for runs in (one, two))
            table.add(work, target if settings else "", ratio.text("x"), result if settings else "", *times)
    return table


def journal(context: Context) -> Table:
    progress("the journal")
    table = Table(
        "The journal's cost",
        ["Output in", "Target", "Measured", "Result", "With it", "Without", "Spent in its calls"],
        note="`int8`, whole jobs without starting MPI. Without the journal, nothing is synced before the "
        "commit. Its calls are those that write it and sync the output, as a share of the ranks' time; on "
        "a disk they include waiting that the commit would otherwise do.",
    )
    for on_disk in (False, True):
        with context.scratch(context.checkpoint.stat().st_size, on_disk=on_disk) as folder:
            output = folder / "model.qd"
            words: list[Word] = ["convert", context.checkpoint, output, "--scheme", "int8"]
            kept, dropped = take_turns(
                context, output, (context.ranks, words, {}), (context.ranks, words, {"PROBE_NO_JOURNAL": 1})
            )
            ratio = Spread.of(a.seconds / b.seconds for a, b in zip(kept, dropped, strict=True))
            in_calls = Spread.of(100 * run.total("journal_seconds") / run.total("seconds") for run in kept)
            table.add(
                file_system(folder),
                f"under {1 + JOURNAL_TARGET}x",
                ratio.text("x"),
                verdict(ratio.median < 1 + JOURNAL_TARGET),
                *(Spread.of(run.seconds for run in runs).text(" s") for runs in (kept, dropped)),
                in_calls.text("%"),
            )
    return table


def write_huge(folder: Path, n_tensors: int) -> int:
    """A Hugging Face folder of sparse shards. Returns its tensors' bytes."""
    names = [f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.up_proj.weight" for i in range(n_tensors)]
    weight_map: dict[str, str] = {}
    folder.mkdir()
    for first in range(0, n_tensors, TENSORS_A_SHARD):
        shapes = dict.fromkeys(names[first : first + TENSORS_A_SHARD], HUGE_SHAPE)
        write_sparse(folder / f"model-{first:06}.safetensors", shapes)
        weight_map |= dict.fromkeys(shapes, f"model-{first:06}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return data_bytes(dict.fromkeys(names, HUGE_SHAPE))


@dataclass(frozen=True)
class Costs:
    """Of one job. The collectives are those of one rank."""

    serial_seconds: float
    dealing_seconds: float
    messages: float
    message_bytes: float
    collectives: float
    first_rank_bytes: float
    other_rank_bytes: float

    @classmethod
    def of(cls, run: Probed) -> "Costs":
        first, *others = run.ranks
        return cls(
            first["serial_cpu_seconds"],
            first["dealing_cpu_seconds"],
            run.total("messages"),
            run.total("message_bytes"),
            first["collectives"],
            first["peak_bytes"],
            max(rank["peak_bytes"] for rank in others),
        )

    def cells(self) -> list[str]:
        return [
            f"{self.serial_seconds:.1f} s",
            f"{self.dealing_seconds:.2f} s",
            f"{self.messages:,.0f}",
            size(self.message_bytes),
            f"{self.collectives:.0f}",
            mebibytes(self.first_rank_bytes),
            mebibytes(self.other_rank_bytes),
        ]


def project(costs: Mapping[int, Costs], ranks: int) -> Costs:
    """Continues the line through the two largest jobs, where it rises."""
    (fewer, low), (more, high) = sorted(costs.items())[-2:]
    pairs = zip(astuple(low), astuple(high), strict=True)
    return Costs(*(b + max(b - a, 0) * (ranks - more) / (more - fewer) for a, b in pairs))


def huge(context: Context) -> Table:
    n_tensors = max(context.scaled(HUGE_TENSORS), 1)
    rank_counts = HUGE_RANKS if context.params >= TARGET_PARAMS else HUGE_RANKS[:2]
    costs = {}
    with context.scratch(n_tensors * 5000, on_disk=True) as folder:
        n_bytes = write_huge(folder / "model", n_tensors)
        words: list[Word] = ["convert", folder / "model", folder / "model.qd", "--scheme", "int8"]
        for ranks in rank_counts:
            progress(f"{n_tensors:,} tensors on {ranks} ranks")
            stream_seconds = HOLLOW_STREAM_SECONDS * n_tensors / HUGE_TENSORS
            slice_seconds = stream_seconds * ranks / (n_bytes / 2 / SLICE_ELEMENTS)
            run = probe(context, ranks, words, {"PROBE_HOLLOW": 1, "PROBE_SLICE_SECONDS": slice_seconds})
            costs[ranks] = Costs.of(run)
            remove(folder / "model.qd")
    table = Table(
        f"{n_bytes / 2e12:.2f}T parameters in {n_tensors:,} tensors",
        [
            "Ranks",
            "Rank 0 alone",
            "Rank 0 dealing",
            "Messages",
            "Their bytes",
            "Collectives",
            "Memory of rank 0",
            "of another",
        ],
        note=f"A folder of sparse shards, {size(n_bytes)} in {run.report['slices']:,} slices, to an `int8` "
        "archive; one run a row. Opening, planning, laying out, dealing, the journal and the commit are "
        "real. Each rank converts its first slices, and then sleeps in place of converting, so no figure "
        "includes moving the weights or opening their datasets. Times are rank 0's processor time, since "
        "the ranks share cores: alone, before and after the stream, with a `--json` report; and dealing, "
        "during it. Messages are all ranks' sends, counted through MPI's profiling interface. The last row "
        "is not a measurement: it continues the line through the two rows above it, wherever that rises.",
    )
    for ranks, cost in costs.items():
        table.add(str(ranks), *cost.cells())
    table.add(f"{PROJECTED_RANKS:,}, **projected**", *project(costs, PROJECTED_RANKS).cells())
    return table


def run(context: Context) -> Iterator[Table]:
    """a slow rank, 2 ranks against 1, the journal, and a 1T model on up to 128 ranks"""
    for case in (balance, speed_up, journal, huge):
        yield case(context)
