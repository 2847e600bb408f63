"""The tensor-train decomposition: its speed beside tensorly's, its accuracy, its memory and its scaling."""

import json
import math
import struct
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.context import TARGET_PARAMS, Context
from bench.process import BenchError, Command, Run, Word, capture, size_of
from bench.report import MIB, Spread, Table, count, mebibytes, peak_bytes, progress, seconds, verdict

RANK, Q, COLUMNS = 32, 4, 64
NOISE = 0.4
PEER = Path(__file__).parents[1] / "peers" / "tensorly_tt.py"
ONE_THREAD = ["env", "OPENBLAS_NUM_THREADS=1", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1"]
SMALL_FACTORS = (100, 100, 100)
LIKE_ERROR = 1.01
RANDOMIZED_SETTINGS = [f"{backend}:randomized_svd:{n}" for backend in ("numpy", "pytorch") for n in (0, 1, 2)]
# Several times slower, so these are a last resort. symeig_svd squares the longer side, which no memory holds.
EXACT_SETTINGS = ["numpy:truncated_svd", "pytorch:truncated_svd"]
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


def scheme_of(p: Factors) -> str:
    return f"tt:p={p[0]}x{p[1]}x{p[2]}:q={Q}x{Q}x{Q}:rank={RANK}"


def decompose(context: Context, source: Path, p: Factors, ranks: int, *, more: str = "") -> Command:
    output = source.with_suffix(".qd")
    scheme = scheme_of(p) + more
    return Command([context.qdist_program, "convert", source, output, "--scheme", scheme], output, ranks)


def start_up(context: Context, ranks: int) -> Command:
    output = context.work_dir / "tiny.qd"
    return Command([context.qdist_program, "synth", output, "--params", "100K"], output, ranks)


def net_seconds(runs: list[Run], idle: list[Run]) -> list[float]:
    least = Spread.of(run.seconds for run in idle).least
    return [max(run.seconds - least, 1e-3) for run in runs]


def report_of(command: Command) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(capture("mpirun", "-n", command.ranks or 1, *command.words, "--json"))
    command.output.unlink()
    return report


def run_tensorly(context: Context, source: Path, scheme: str, *settings: str) -> tuple[dict[str, Any], Run]:
    """Each setting's seconds and error."""
    results = source.with_suffix(".json")
    words: list[Word] = [*ONE_THREAD, sys.executable, PEER, source, results, scheme, *settings]
    run = context.run(Command(words, results))
    return json.loads(results.read_text()), run


def fastest_setting(context: Context, source: Path, scheme: str, most_error: float) -> str:
    for settings in (RANDOMIZED_SETTINGS, EXACT_SETTINGS):
        trials, _ = run_tensorly(context, source, scheme, *settings)
        progress(json.dumps(trials))
        if close := [setting for setting, trial in trials.items() if trial["error"] <= most_error]:
            return min(close, key=lambda setting: trials[setting]["seconds"])
    raise BenchError(f"no setting of tensorly has an error of {most_error:.4f} or less")


def race(context: Context, work: str, source: Path, scheme: str) -> list[str]:
    progress(work)
    ours = replace(
        context.qdist("convert", source, source.with_suffix(".qd"), "--rule", f"*={scheme}"), ranks=1
    )
    (tensor,) = report_of(ours)["tensors"]
    setting = fastest_setting(context, source, tensor["scheme"], tensor["rel_error"] * LIKE_ERROR)
    results: list[dict[str, float]] = []

    def run_peer() -> Run:
        trials, run = run_tensorly(context, source, tensor["scheme"], setting)
        results.append(trials[setting])
        return replace(run, seconds=trials[setting]["seconds"])

    own_cases = (partial(context.run_and_discard, case) for case in (ours, start_up(context, 1)))
    their_runs, our_runs, idle = context.take_turns(run_peer, *own_cases)
    our_seconds = net_seconds(our_runs, idle)
    speedup = Spread.of(run.seconds / own for run, own in zip(their_runs, our_seconds, strict=True))
    backend, svd, *n_iter = setting.split(":")
    return [
        work,
        f"`{svd}`{''.join(f', `n_iter={n}`' for n in n_iter)}, on {backend}",
        speedup.text("x"),
        Spread.of(our_seconds).text(" s"),
        seconds(their_runs),
        f"{tensor['rel_error']:.4f} / {results[0]['error']:.4f}",
    ]


def run(context: Context) -> Iterator[Table]:
    """decomposing a table, against tensorly's fastest method with a like error"""
    table = Table(
        "Tensor trains, against tensorly",
        ["Table", "tensorly's fastest setting", "Speed-up", "qdist", "tensorly", "Error, qdist / tensorly"],
        note=f"F32 tables at ranks {RANK}, on one rank against one thread. tensorly's error may be "
        f"{LIKE_ERROR - 1:.0%} above qdist's. Its time is its call alone. qdist's is its whole process, "
        "reading, measuring and writing included, less that of a run with next to no work.",
    )
    p = scaled_factors(context, SMALL_FACTORS)
    with context.scratch(4 * COLUMNS * math.prod(p)) as folder:
        source = folder / "table.safetensors"
        write_table(source, p)
        table.add(*race(context, f"a train plus noise, {math.prod(p):,} x {COLUMNS}", source, scheme_of(p)))
    if context.model:
        with context.scratch(size_of(context.model)) as folder:
            source = folder / "table.safetensors"
            options = ["--include", "*embed_tokens.weight", "--rule", "*=f32"]
            context.run(context.qdist("convert", context.model, source, *options))
            table.add(*race(context, "the model's token embedding", source, f"tt:rank={RANK}"))
    yield table


def measure_small(context: Context, table: Table) -> None:
    p = scaled_factors(context, SMALL_FACTORS)
    with context.scratch(4 * COLUMNS * math.prod(p)) as folder:
        source = folder / "table.safetensors"
        offset = write_table(source, p)
        expected = svd_error(np.fromfile(source, np.float32, offset=offset), p)
        for ranks in (1, 3, 64):
            error = report_of(decompose(context, source, p, ranks))["tensors"][0]["rel_error"]
            gap = abs(error - expected)
            work = f"error on {ranks} rank{'s' * (ranks > 1)}, against an F64 TT-SVD"
            table.add(work, "within 1e-5", f"{gap:.0e}", verdict(gap <= 1e-5), f"{error:.7f}")
        report = report_of(decompose(context, source, p, 1, more=":sample"))
        error = report["tensors"][0]["rel_error"]
        table.add("the same with `sample`", "", f"{error - expected:.0e}", "", f"{error:.7f}")
        table.note += f" qdist's OpenBLAS ran its {report['blas']} kernels."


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


def run_scale(context: Context) -> Iterator[Table]:
    """the same against an F64 TT-SVD's error; memory, and 2 ranks against 1"""
    table = Table(
        "Tensor-train decomposition",
        COLUMN_NAMES,
        note=f"F32 tables of {COLUMNS} columns: a train of ranks {RANK} plus noise, decomposed at those "
        "ranks. qdist's time is its whole process, reading, measuring and writing included, less that of a "
        "run with next to no work.",
    )
    measure_small(context, table)
    measure_large(context, table)
    yield table
