"""Compensated and fitted GGUF files against llama-quantize's with llama-imatrix's imatrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.context import Context
from bench.groups.calibration import llama_imatrix, qdist_calibrate
from bench.groups.gguf_low_bit import MODEL, compare, window_divergences
from bench.hub import download
from bench.process import BenchError, Command, Run, Word, capture, remove, size_of
from bench.report import Table, anonymous_bytes, mebibytes, progress, size, verdict
from bench.texts import EVALUATION_WINDOW, Sample, calibration_sample, evaluation_samples

LEAST_FILL = 0.99
N_ATTEMPTS = 3


@dataclass(frozen=True)
class Case:
    mix: str
    least_gain: float
    fits_size: bool = False
    """qdist is given the size of the peer's file, and not the mix."""

    def __str__(self) -> str:
        return f"`--size` of {self.mix}" if self.fits_size else self.mix


CASES = [
    Case("Q4_K_M", 0.2),
    Case("Q3_K_M", 0.3),
    Case("Q2_K", 0.3),
    *(Case(mix, 0.35, fits_size=True) for mix in ("Q4_K_M", "Q3_K_M", "IQ2_M")),
]


@dataclass(frozen=True)
class Outcome:
    run: Run
    divergences: dict[str, list[float]]
    """Of each window, by the kind of text."""


def perplexity(context: Context, model: Path, sample: Sample, *options: Word) -> str:
    """Without --kl-divergence, it records the logits that later runs are compared with."""
    logits = sample.file.with_suffix(".logits")
    files: list[Word] = ["-m", model, "-f", sample.file, "--kl-divergence-base", logits]
    sizes: list[Word] = ["-c", EVALUATION_WINDOW, "--chunks", len(sample.windows), "-b", 1024, "-ub", 1024]
    return capture(context.llama("perplexity"), *files, *sizes, "-t", context.ranks, "--no-warmup", *options)


def divergences_of(context: Context, model: Path, sample: Sample) -> list[float]:
    """llama.cpp prints from a thread, and on a busy machine may exit before that has caught up."""
    for _ in range(N_ATTEMPTS):
        report = perplexity(context, model, sample, "--kl-divergence")
        if "Perplexity statistics" in report:
            return window_divergences(report)
    raise BenchError(f"llama-perplexity did not finish its table:\n{report[-2000:]}")


def make_and_judge(context: Context, command: Command, samples: dict[str, Sample]) -> Outcome:
    try:
        made = context.run(command)
        return Outcome(
            made, {kind: divergences_of(context, command.output, sample) for kind, sample in samples.items()}
        )
    finally:
        remove(command.output)


def cost(run: Run) -> list[str]:
    return [f"{run.seconds:.0f} s", mebibytes(anonymous_bytes([run])), size(run.output_bytes)]


def add_rows(quality: Table, costs: Table, case: Case, ours: Outcome, theirs: Outcome) -> None:
    for kind, divergences in ours.divergences.items():
        cells = compare(divergences, theirs.divergences[kind], case.least_gain)
        quality.add(str(case), kind, f"{-case.least_gain:.0%}", *cells)
        progress(" | ".join(quality.rows[-1]))
    fill = ours.run.output_bytes / theirs.run.output_bytes
    fit = f", {verdict(LEAST_FILL <= fill <= 1)}" if case.fits_size else ""
    costs.add(str(case), *cost(ours.run), *cost(theirs.run), f"{fill:.2%}{fit}")


def run(context: Context) -> Iterator[Table]:
    """compensated mixes and --size against llama-quantize: KL divergence on prose and on code"""
    quantize = context.llama("quantize")
    context.require_text()
    model = context.model or download(MODEL)
    quality = Table(
        "KL divergence with compensation, by llama-perplexity",
        ["File", "Text", "Target", "qdist", "llama.cpp", "Difference", "Result"],
    )
    costs = Table(
        "Cost of compensation",
        ["File", "Time, qdist", "Memory", "Size", "Time, llama.cpp", "Memory", "Size", "Of the peer's size"],
        note="One run each, with the files on disk. Memory is summed over ranks. "
        f"`--size` must fill {LEAST_FILL:.0%} to 100%.",
    )
    failures = []
    # The Hessians alone may be twice as large as the model.
    with context.scratch(5 * size_of(model), on_disk=True) as folder:
        text, samples = calibration_sample(context, model, folder), evaluation_samples(context, model, folder)
        quality.note = (
            f"Both calibrate on the same {text} of prose, on which `--size` checks its choice. The other "
            f"prose and Python's standard library each give {samples['prose']}, whose second halves count."
        )
        source, output = folder / "bf16.gguf", folder / "output.gguf"
        our_imatrix, their_imatrix = folder / "hessians.gguf", folder / "imatrix.gguf"
        progress("calibrating")
        own = context.run(qdist_calibrate(context, model, text, our_imatrix, "--hessians", "--sensitivities"))
        context.run(context.qdist("convert", model, source, "--scheme", "bf16"))
        costs.add(
            "imatrix", *cost(own), *cost(context.run(llama_imatrix(context, source, text, their_imatrix)))
        )
        for sample in samples.values():
            perplexity(context, source, sample)

        peers: dict[str, Outcome] = {}
        for case in CASES:
            progress(str(case))
            if case.mix not in peers:
                words: list[Word] = ["--imatrix", their_imatrix, source, output, case.mix, context.ranks]
                peers[case.mix] = make_and_judge(context, Command([quantize, *words], output), samples)
            theirs = peers[case.mix]
            budget: list[Word] = ["--size", theirs.run.output_bytes, "--text", text.file]
            options = budget if case.fits_size else ["--scheme", case.mix]
            command = context.qdist("convert", model, output, "--imatrix", our_imatrix, *options)
            try:
                add_rows(quality, costs, case, make_and_judge(context, command, samples), theirs)
            except BenchError as error:
                # The other cases took too long to lose.
                quality.add(str(case), *[""] * 5, "**failed**")
                failures.append(str(error))
    yield quality
    yield costs
    if failures:
        raise BenchError("\n".join(failures))
