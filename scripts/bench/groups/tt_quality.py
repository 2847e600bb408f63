"""What a tensor train does to trained tables, beside plain quantization and the mean row."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from bench.context import Context
from bench.hub import download
from bench.process import BenchError, capture
from bench.report import Skipped, Table, progress, verdict

Values = NDArray[np.float32]

MODEL = "openai-community/gpt2"
MEMORY = "512MiB"
N_QUERIES, N_NEIGHBOURS = 1000, 10
QUANTIZED = ["int8", "int4"]
SEARCHED, REORDERED = "tt:cores=int8", "tt:cores=int8:reorder"
GPT2_EVEN, VECTORS_EVEN = "tt:p=30x40x50:q=8x8x12", "tt:p=25x25x32:q=5x6x10"
GPT2_RATIOS = [4, 8, 16, 30, 100]
TARGET_ROWS = 20_000
TARGET_ERRORS = {10: 0.52, 30: 0.70, 100: 0.75}
COLUMNS = ["Scheme", "Smaller by", "Error", "Recall@10", "Shape"]


@dataclass(frozen=True)
class Outcome:
    asked: str
    settled: str
    ratio: float
    error: float
    mean_row_error: float
    recall: float

    def cells(self) -> list[str]:
        shape = [option for option in self.settled.split(":") if option.startswith(("p=", "q=", "rank="))]
        figures = [f"{self.ratio:.1f}x", f"{self.error:.3f}", f"{self.recall:.2f}"]
        return [f"`{self.asked}`", *figures, " ".join(shape)]


def neighbours(values: Values) -> list[set[int]]:
    """Of seeded rows, by cosine."""
    unit = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-30)
    found: list[set[int]] = []
    for queries in np.split(np.random.default_rng(0).choice(len(unit), N_QUERIES, replace=False), 10):
        cosines = unit[queries] @ unit.T
        cosines[np.arange(len(queries)), queries] = -np.inf
        found += [set(np.argpartition(-row, N_NEIGHBOURS)[:N_NEIGHBOURS].tolist()) for row in cosines]
    return found


def measure(context: Context, values: Values, schemes: list[str]) -> list[Outcome]:
    """Errors come from the restored values, and must agree with qdist's own."""
    expected, outcomes = neighbours(values), []
    with context.scratch(3 * values.nbytes, on_disk=True) as folder:
        source, archive, restored = folder / "in.safetensors", folder / "out.qd", folder / "back.safetensors"
        save_file({"table": values}, source)
        for scheme in schemes:
            progress(f"{len(values):,} rows, {scheme}")
            convert = context.qdist("convert", source, archive, "--scheme", scheme, "--memory", MEMORY)
            report = json.loads(capture("mpirun", "-n", context.ranks, *convert.words, "--force", "--json"))
            context.run(context.qdist("restore", archive, restored, "--force", "--memory", MEMORY))
            tensor, back = report["tensors"][0], load_file(restored)["table"]
            error = relative_error(back, values)
            if abs(error - tensor["rel_error"]) > 1e-4:
                raise BenchError(f"{scheme} reported an error of {tensor['rel_error']}, and restored {error}")
            n_found = sum(len(a & b) for a, b in zip(neighbours(back), expected, strict=True))
            mean_row_error = relative_error(values.mean(0, np.float64).astype(np.float32), values)
            ratio, recall = values.nbytes / tensor["bytes"], n_found / (N_QUERIES * N_NEIGHBOURS)
            outcomes.append(Outcome(scheme, tensor["scheme"], ratio, error, mean_row_error, recall))
    return outcomes


def relative_error(approximation: Values, values: Values) -> float:
    difference, source = (
        np.square(array).sum(dtype=np.float64) for array in (approximation - values, values)
    )
    return float(np.sqrt(difference / source))


def at_ratios(schemes: list[str], ratios: list[int]) -> list[str]:
    return [f"{scheme}:ratio={ratio}" for scheme in schemes for ratio in ratios]


def tabulate(title: str, values: Values, outcomes: list[Outcome]) -> Table:
    table = Table(f"{title}, {values.shape[0]:,} x {values.shape[1]}", COLUMNS)
    for outcome in outcomes:
        table.add(*outcome.cells())
    table.add("the mean row alone", "", f"{outcomes[0].mean_row_error:.3f}")
    return table


def plot(outcomes: list[Outcome], path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.axhline(outcomes[0].mean_row_error, color="gray", linestyle="--", label="the mean row alone")
    curves = {GPT2_EVEN: "tt, even factors, F32 cores", SEARCHED: "tt, searched, int8 cores"}
    for scheme, label in (curves | {REORDERED: "the same, reordered"}).items():
        points = [(o.ratio, o.error) for o in outcomes if o.asked.startswith(f"{scheme}:ratio")]
        axes.plot(*zip(*points, strict=True), marker=".", label=label)
    for outcome in (o for o in outcomes if o.asked in QUANTIZED):
        axes.plot(outcome.ratio, outcome.error, "s", color="black")
        axes.annotate(outcome.asked, (outcome.ratio, outcome.error), (7, 0), textcoords="offset points")
    axes.set(xscale="log", ylim=(-0.03, 1), title="GPT-2's token embedding")
    axes.set(xlabel="times smaller than F32", ylabel="relative error")
    axes.set_xticks(GPT2_RATIOS, [str(ratio) for ratio in GPT2_RATIOS])
    axes.minorticks_off()
    axes.legend(loc="lower right", frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qdist"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def measure_gpt2(context: Context) -> Table:
    with safe_open(download(MODEL) / "model.safetensors", "np") as file:
        values = file.get_tensor("wte.weight")
    outcomes = measure(context, values, QUANTIZED + at_ratios([GPT2_EVEN, SEARCHED, REORDERED], GPT2_RATIOS))
    if context.plot:
        plot(outcomes, context.plot)
    return tabulate("GPT-2's token embedding", values, outcomes)


def read_vectors(path: Path | None) -> Values:
    if not path:
        raise Skipped("it needs --word-vectors, the file vocab/vectors of spaCy's en_core_web_lg")
    try:
        values = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise BenchError(f"--word-vectors: {path} is not a NumPy array: {error}") from error
    if getattr(values, "ndim", 0) != 2 or len(values) < TARGET_ROWS:
        raise BenchError(f"--word-vectors: {path} is not a table of {TARGET_ROWS:,} rows or more")
    return np.asarray(values, np.float32)


def run(context: Context) -> Iterator[Table]:
    """error against size on GPT-2's embedding and on --word-vectors; downloads 550 MB"""
    yield measure_gpt2(context)
    vectors, ratios = read_vectors(context.word_vectors), list(TARGET_ERRORS)
    first = vectors[:TARGET_ROWS]
    outcomes = measure(context, first, QUANTIZED + at_ratios([VECTORS_EVEN, SEARCHED, REORDERED], ratios))
    yield tabulate("The first word vectors", first, outcomes)
    targets = Table("The first word vectors, reordered", ["Size", "Target", "Error", "Result"])
    for (ratio, most), outcome in zip(TARGET_ERRORS.items(), outcomes[-len(ratios) :], strict=True):
        is_met = outcome.error <= most and outcome.ratio >= ratio
        targets.add(f"{ratio}x smaller", f"at most {most:.2f}", f"{outcome.error:.4f}", verdict(is_met))
    yield targets
    outcomes = measure(context, vectors, QUANTIZED + at_ratios([SEARCHED, REORDERED], ratios))
    yield tabulate("All word vectors", vectors, outcomes)
