"""The tensor-train decomposition: its speed beside tensorly's, its accuracy, its memory and its scaling."""

import json
import math
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.context import TARGET_PARAMS, Context
from bench.process import Command, Run, Word, capture
from bench.report import MIB, Spread, Table, count, mebibytes, peak_bytes, progress, verdict

RANK, Q, COLUMNS = 32, 4, 64
NOISE = 0.4
PEER = Path(__file__).parents[1] / "peers" / "tensorly_tt.py"
ONE_THREAD = ["env", "OPENBLAS_NUM_THREADS=1", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1"]
COLUMN_NAMES = ["Work", "Target", "Measured", "Result", "Detail"]

Factors = tuple[int, int, int]


def scaled_factors(context: Context, p: Factors) -> Factors:
    shrink = (context.params / TARGET_PARAMS) ** (1 / 3)
    first, second, third = (max(RANK // Q, round(factor * shrink)) for factor in p)
    return first, second, third


def write_table(path: Path, p: Factors) -> int:
    """A train of the benchmark's ranks plus noise, in F32. Returns where the values start."""
    n_rows = math.prod(p)
    entry = {"dtype": "F32", "shape": [n_rows, COLUMNS], "data_offsets": [0, 4 * n_rows * COLUMNS]}
    header = json.dumps({"table": entry}).encode().ljust(4088)
    generator = np.random.default_rng(0)
    shapes = [(p[0], Q, RANK), (p[1], RANK, Q, RANK), (p[2], RANK, Q)]
    first, middle, last = (generator.standard_normal(shape, np.float32) for shape in shapes)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for matrix in first:
            rows = np.einsum("ja,xakb,ybl->xyjkl", matrix / RANK, middle, last, optimize=True)
            file.write((rows + NOISE * generator.standard_normal(rows.shape, np.float32)).tobytes())
    return 8 + len(header)


def svd_error(table: NDArray[np.float32], p: Factors) -> float:
    """Of a TT-SVD in F64, from the last core to the first."""
    rest = table.reshape(*p, Q, Q, Q).transpose(0, 3, 1, 4, 2, 5).astype(np.float64).reshape(-1, p[2] * Q)
    right = np.linalg.svd(np.linalg.qr(rest, mode="r"))[2][:RANK]
    kept = np.linalg.svd((rest @ right.T).reshape(p[0] * Q, -1), compute_uv=False)[:RANK]
    return math.sqrt(1 - float(kept @ kept) / float(np.vdot(rest, rest)))


def decompose(context: Context, source: Path, p: Factors, ranks: int, *, more: str = "") -> Command:
    output = source.with_suffix(".qd")
    scheme = f"tt:p={p[0]}x{p[1]}x{p[2]}:q={Q}x{Q}x{Q}:rank={RANK}{more}"
    return Command([context.qdist_program, "convert", source, output, "--scheme", scheme], output, ranks)


def start_up(context: Context, ranks: int) -> Command:
    output = context.work_dir / "tiny.qd"
    return Command([context.qdist_program, "synth", output, "--params", "100K"], output, ranks)


def net_seconds(runs: list[Run], idle: list[Run]) -> list[float]:
    least = Spread.of(run.seconds for run in idle).least
    return [max(run.seconds - least, 1e-3) for run in runs]


def report_of(command: Command) -> tuple[float, str]:
    """The error, and the kernels that OpenBLAS chose."""
    report = json.loads(capture("mpirun", "-n", command.ranks or 1, *command.words, "--json"))
    command.output.unlink()
    return report["tensors"][0]["rel_error"], report["blas"]


def compare_with_tensorly(context: Context, table: Table, source: Path, p: Factors) -> None:
    for svd, target in [("truncated_svd", 20), ("randomized_svd", 3)]:
        progress(f"tensorly, {svd}")
        timing = source.with_suffix(".txt")
        words: list[Word] = [*ONE_THREAD, sys.executable, PEER, source, timing, svd, RANK, *p]
        theirs, ours = [], []
        for _ in range(min(context.repeats, 3)):
            peak = max(context.run(Command(words, timing)).peak_bytes)
            theirs.append(float(timing.read_text()))
            run, idle = map(context.run_and_discard, [decompose(context, source, p, 1), start_up(context, 1)])
            ours += net_seconds([run], [idle])
        ratio = Spread.of(slow / fast for slow, fast in zip(theirs, ours, strict=True))
        table.add(
            f"{count(math.prod(p))} rows, against tensorly's `{svd}`",
            f"{target}x faster",
            ratio.text("x"),
            verdict(ratio.median >= target),
            f"{Spread.of(ours).text(' s')} against {Spread.of(theirs).text(' s')} and {mebibytes(peak)}",
        )


def measure_small(context: Context, table: Table) -> None:
    p = scaled_factors(context, (100, 100, 100))
    with context.scratch(4 * COLUMNS * math.prod(p)) as folder:
        source = folder / "table.safetensors"
        offset = write_table(source, p)
        compare_with_tensorly(context, table, source, p)
        expected = svd_error(np.fromfile(source, np.float32, offset=offset), p)
        for ranks in (1, 3, 64):
            error, blas = report_of(decompose(context, source, p, ranks))
            gap = abs(error - expected)
            work = f"error on {ranks} rank{'s' * (ranks > 1)}, against an F64 TT-SVD"
            table.add(work, "within 1e-5", f"{gap:.0e}", verdict(gap <= 1e-5), f"{error:.7f}")
        error, _ = report_of(decompose(context, source, p, 1, more=":sample"))
        table.add("the same with `sample`", "", f"{error - expected:.0e}", "", f"{error:.7f}")
        table.note += f" qdist's OpenBLAS ran its {blas} kernels."


def measure_large(context: Context, table: Table) -> None:
    p = scaled_factors(context, (200, 200, 250))
    rows = f"{count(math.prod(p))} rows"
    progress(rows)
    with context.scratch(4 * COLUMNS * math.prod(p)) as folder:
        source = folder / "table.safetensors"
        write_table(source, p)
        one, two, sampled, idle_one, idle_two = context.interleave(
            decompose(context, source, p, 1),
            decompose(context, source, p, 2),
            decompose(context, source, p, 2, more=":sample"),
            start_up(context, 1),
            start_up(context, 2),
        )
    peak = peak_bytes(one + two)
    table.add(f"{rows}, peak memory of a rank", "128 MiB", mebibytes(peak), verdict(peak <= 128 * MIB))
    alone, together = net_seconds(one, idle_one), net_seconds(two, idle_two)
    ratio = Spread.of(slow / fast for slow, fast in zip(alone, together, strict=True))
    times = f"{Spread.of(together).text(' s')} against {Spread.of(alone).text(' s')}"
    table.add(
        f"{rows}, 2 ranks against 1", "1.7x faster", ratio.text("x"), verdict(ratio.median >= 1.7), times
    )
    table.add(f"{rows}, 2 ranks with `sample`", "", Spread.of(net_seconds(sampled, idle_two)).text(" s"))


def run(context: Context) -> Iterator[Table]:
    """decomposing a table: against tensorly and an F64 TT-SVD; memory and scaling"""
    table = Table(
        "Tensor-train decomposition",
        COLUMN_NAMES,
        note=f"F32 tables of {COLUMNS} columns: a train of ranks {RANK} plus noise, decomposed at those "
        "ranks. qdist's time is its whole process, reading, measuring and writing included, less that of a "
        "run with next to no work. tensorly's is its call alone, on one thread.",
    )
    measure_small(context, table)
    measure_large(context, table)
    yield table
