"""qdist against llama-quantize, for the error of weights and of predictions."""

import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from bench.context import Context
from bench.hub import download
from bench.peers.gguf_file import error_ratios, write_random_imatrix
from bench.process import BenchError, Command, Word, capture
from bench.report import Skipped, Table, progress, verdict
from bench.texts import TEXT

TYPES = ["Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
MIXES = [("Q4_K_M", False), ("Q4_K_M", True), ("Q5_K_M", False), ("Q6_K", False)]
WINDOW_TOKENS, N_WINDOWS = 512, 16


def quantize_both(
    context: Context, source: Path, kind: str, imatrix: Path | None, *more: str
) -> tuple[Path, Path]:
    ours, theirs = source.with_name("ours.gguf"), source.with_name("theirs.gguf")
    options: list[Word] = [*more, "--imatrix", imatrix] if imatrix else [*more]
    context.run(context.qdist("convert", source, ours, "--scheme", kind, "--force", *options))
    capture(context.llama("quantize"), *options, source, theirs, kind, context.ranks)
    return ours, theirs


def compare_weights(context: Context, sources: dict[str, tuple[Path, Path]]) -> Table:
    cases = [
        (name + " with an imatrix" * bool(given), source, given)
        for name, (source, imatrix) in sources.items()
        for given in (None, imatrix)
    ]
    table = Table(
        "Error of each tensor, as a share of llama-quantize's",
        ["Type", *(name for name, _, _ in cases), "Result"],
        note="The mean, and in brackets the worst tensor, whose target is 100%. "
        "An imatrix weights each column's error.",
    )
    for kind in TYPES:
        progress(kind)
        results = [
            error_ratios(source, *quantize_both(context, source, kind, given, "--pure"), given)
            for _, source, given in cases
        ]
        cells = (f"{statistics.mean(ratios):.1%} ({max(ratios):.1%})" for ratios in results)
        table.add(kind, *cells, verdict(max(map(max, results)) <= 1))
    return table


def run_on_text(context: Context, program: str, model: Path, text: Path, *options: Word) -> str:
    sizes: list[Word] = ["-c", WINDOW_TOKENS, "--chunks", N_WINDOWS, "-t", context.ranks]
    return capture(context.llama(program), "-m", model, "-f", text, *sizes, *options)


def figure(report: str, label: str) -> tuple[float, float]:
    """A value and its standard error."""
    match = re.search(rf"Mean +{re.escape(label)} *: +(\S+) +± +(\S+)", report)
    if not match:
        raise BenchError(f"llama-perplexity printed no {label}")
    return float(match[1]), float(match[2])


def compare_predictions(context: Context, sources: dict[str, tuple[Path, Path]], text: Path) -> Table:
    table = Table(
        "Predictions, by llama-perplexity",
        ["Model", "Type", "KL divergence, qdist", "llama.cpp", "Perplexity, qdist", "llama.cpp", "Result"],
        note=f"{N_WINDOWS} windows of {WINDOW_TOKENS} tokens: prose.txt, then Python's help texts. "
        "Other help texts give the imatrix. "
        "The target is met unless qdist is worse by more than the two standard errors combined.",
    )
    for name, (source, imatrix) in sources.items():
        base: list[Word] = ["--kl-divergence-base", source.with_name("base.logits")]
        run_on_text(context, "perplexity", source, text, *base)
        for kind, has_imatrix in MIXES:
            progress(f"{name} {kind}")
            files = quantize_both(context, source, kind, imatrix if has_imatrix else None)
            reports = [
                run_on_text(context, "perplexity", file, text, *base, "--kl-divergence") for file in files
            ]
            divergences, perplexities = (
                [figure(report, label) for report in reports] for label in ("KLD", "PPL(Q)")
            )
            is_met = all(a[0] - b[0] <= math.hypot(a[1], b[1]) for a, b in (divergences, perplexities))
            cells = [f"{value:.4f} ± {error:.4f}" for value, error in divergences]
            cells += [f"{value:.2f} ± {error:.2f}" for value, error in perplexities]
            table.add(name, kind + " with an imatrix" * has_imatrix, *cells, verdict(is_met))
    return table


def run(context: Context) -> Iterator[Table]:
    """llama-quantize's types: each tensor's error, perplexity and KL divergence"""
    context.llama("quantize")
    with context.scratch(4 * 10**9) as folder:
        helps, text, calibration = (
            [topics[key] for key in sorted(topics)],
            folder / "text",
            folder / "calibration",
        )
        text.write_text("\n".join([TEXT.read_text(encoding="utf-8"), *helps[::2]]), encoding="utf-8")
        calibration.write_text("\n".join(helps[1::2]), encoding="utf-8")
        files = {
            name: (folder / f"{name}.gguf", folder / f"{name}.imatrix.gguf")
            for name in ("Gaussian", "GPT-2", "SmolLM2")
        }
        gaussian = files["Gaussian"][0]
        context.run(Command([context.qdist_program, "synth", gaussian, "--params", "30M"], gaussian))
        write_random_imatrix(*files["Gaussian"])
        context.run(context.qdist("convert", download("openai-community/gpt2"), files["GPT-2"][0]))
        real = {"GPT-2": files["GPT-2"]}
        try:
            llama_like = download("HuggingFaceTB/SmolLM2-135M-Instruct")
        except Skipped as reason:
            progress(f"without SmolLM2: {reason}")
        else:
            real["SmolLM2"] = files["SmolLM2"]
            context.run(context.qdist("convert", llama_like, real["SmolLM2"][0], "--scheme", "f32"))
        for source, imatrix in real.values():
            run_on_text(context, "imatrix", source, calibration, "-o", imatrix)
        yield compare_weights(context, {name: files[name] for name in ("Gaussian", "GPT-2")})
        yield compare_predictions(context, real, text)
