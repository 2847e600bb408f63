"""qdist against llama-quantize on a trained model that no search was tuned on, for time and KL divergence."""

import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from bench.context import Context
from bench.hub import download
from bench.process import BenchError, Command, Word, capture, remove
from bench.report import MIB, Table, mebibytes, peak_bytes, progress, seconds, time_ratio, verdict
from bench.texts import halves

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SPEEDUPS = {
    **dict.fromkeys(["Q6_K", "Q5_K_M", "Q4_K_M"], 8),
    **dict.fromkeys(["IQ4_NL", "IQ4_XS", "Q3_K_M", "Q2_K"], 15),
    **dict.fromkeys(["IQ3_M", "IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS"], 10),
    **dict.fromkeys(["IQ1_M", "IQ1_S"], 8),
}
MOST_BYTES = 96 * MIB
CALIBRATION: list[Word] = ["-c", 512, "--chunks", 6, "--no-ppl"]
EVALUATION: list[Word] = ["-c", 256, "--chunks", 8, "-b", 1024, "-ub", 1024, "--no-warmup"]


def window_divergences(report: str) -> list[float]:
    """llama-perplexity prints the mean so far after each window."""
    rows = re.findall(r"^ *\d+ +\S+ +± +\S+ +\S+ +± +\S+ +(\S+) +±", report, re.MULTILINE)
    if len(rows) < 2:
        raise BenchError("llama-perplexity printed no divergences")
    totals = [count * float(mean) for count, mean in enumerate(rows, 1)]
    return [total - earlier for total, earlier in zip(totals, [0.0, *totals], strict=False)]


def compare(ours: list[float], theirs: list[float], least_gain: float = 0) -> list[str]:
    """Both means, and their difference with the standard error of the windows' pairs."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    base, change = statistics.mean(theirs), statistics.mean(differences)
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    return [
        f"{base + change:#.3g}",
        f"{base:#.3g}",
        f"{change / base:+.1%} ± {error / base:.1%}",
        verdict(change <= -least_gain * base),
    ]


def race(context: Context, model: Path, folder: Path, mix: str) -> list[str]:
    """The peer takes minutes, so it runs once, between qdist's runs. Both outputs stay."""
    imatrix: list[Word] = ["--imatrix", folder / "imatrix.gguf"]
    theirs = folder / "theirs.gguf"
    peer = Command(
        [context.llama("quantize"), *imatrix, folder / "bf16.gguf", theirs, mix, context.ranks], theirs
    )
    own = context.qdist("convert", model, folder / "ours.gguf", "--scheme", mix, *imatrix)
    their_runs, our_runs = [], []
    for repeat in range(context.repeats):
        remove(own.output)
        context.warm(1)
        our_runs.append(context.run(own))
        if repeat == 0:
            their_runs = [context.run(peer)] * context.repeats
    speedup, memory = time_ratio(their_runs, our_runs), peak_bytes(our_runs)
    return [
        f"{SPEEDUPS[mix]}x",
        speedup.text("x"),
        verdict(speedup.median >= SPEEDUPS[mix] and memory <= MOST_BYTES),
        seconds(our_runs),
        f"{their_runs[0].seconds:.0f} s",
        mebibytes(memory),
    ]


def run(context: Context) -> Iterator[Table]:
    """llama-quantize's mixes from 1.5 to 6.6 bits on a trained model: time and KL divergence"""
    context.llama("quantize")
    first, second = halves(context)
    model = context.model or download(MODEL)
    times = Table("Time", ["Mix", "Target", "Measured", "Result", "qdist", "Peer", "Memory a rank"])
    quality = Table("KL divergence", ["Mix", "qdist", "llama.cpp", "Difference", "Result"])
    with context.scratch(7 * 10**9) as folder:

        def llama(program: str, file: str, text: str, *options: Word) -> str:
            files: list[Word] = ["-m", folder / f"{file}.gguf", "-f", folder / text]
            return capture(context.llama(program), *files, "-t", context.ranks, *options)

        (folder / "first").write_bytes(first)
        (folder / "second").write_bytes(second)
        context.run(context.qdist("convert", model, folder / "bf16.gguf", "--scheme", "bf16"))
        llama("imatrix", "bf16", "first", *CALIBRATION, "-o", folder / "imatrix.gguf")
        evaluation = [*EVALUATION, "--kl-divergence-base", folder / "base.logits"]
        llama("perplexity", "bf16", "second", *evaluation)
        for mix in SPEEDUPS:
            progress(mix)
            times.add(mix, *race(context, model, folder, mix))
            ours, theirs = (
                window_divergences(llama("perplexity", file, "second", *evaluation, "--kl-divergence"))
                for file in ("ours", "theirs")
            )
            quality.add(mix, *compare(ours, theirs))
    yield times
    yield quality
