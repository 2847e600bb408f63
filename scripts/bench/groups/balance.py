"""How well ranks share a job, and what the journal costs them."""

import filecmp
import statistics
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from bench.context import Context
from bench.hardware import file_system
from bench.probe import SLICE_ELEMENTS, Probed, probe
from bench.process import BenchError, Word, remove
from bench.report import Spread, Table, progress, verdict

BALANCE_RANKS, SLOWNESS, BALANCE_TARGET = 8, 4, 1.25
# Several times a slice's real cost, even when 8 ranks share 2 cores.
BALANCE_SLICE_SECONDS = 0.1
SPEED_UP_TARGET = 1.8
JOURNAL_TARGET = 0.03


def take_turns(
    context: Context, output: Path, *cases: tuple[int, list[Word], Mapping[str, object]]
) -> list[list[Probed]]:
    def run_once(ranks: int, words: list[Word], settings: Mapping[str, object]) -> Probed:
        context.warm()
        probed = probe(context.build_dir, ranks, words, settings)
        remove(output)
        return probed

    return context.take_turns(*(partial(run_once, *case) for case in cases))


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
                runs.append(probe(context.build_dir, BALANCE_RANKS, words, settings))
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


def run(context: Context) -> Iterator[Table]:
    """a slow rank, 2 ranks against 1, and the journal"""
    for case in (balance, speed_up, journal):
        yield case(context)
