"""What each scheme does to a real model: GPT-2 through convert, restore and transformers."""

import shlex
from collections.abc import Iterator

from bench.context import Context
from bench.hub import download
from bench.process import remove, size_of
from bench.report import Table, progress, size, verdict
from bench.texts import TEXT

MODEL = "openai-community/gpt2"
# Options of `convert`, and the largest change in perplexity that they may cause.
RECIPES = {
    "--scheme f16": None,
    "--scheme bf16": None,
    "--scheme int8": 0.01,
    "--scheme int8:axis=1": None,
    "--scheme fp8": None,
    "--scheme fp8:block=128": None,
    "--scheme int4": None,
    "--scheme int4:asym": None,
    "--scheme int4:group=32": None,
    "--scheme int4 --rule 'wte.*=int8'": None,
}


def run(context: Context) -> Iterator[Table]:
    """GPT-2's perplexity before and after each scheme; downloads 550 MB"""
    # Importing torch takes seconds, which the other groups and --help should not wait for.
    from bench.language_model import predict, tokenize

    source = download(MODEL)
    windows = tokenize(source)
    original = predict(source, windows)
    table = Table(
        "GPT-2 after converting and restoring",
        ["Options", "Size", "Perplexity", "Change", "Target", "Result", "KL divergence", "Same top token"],
        note=f"`{MODEL}` in F32 on `scripts/bench/{TEXT.name}`: {original.n_tokens:,} predicted tokens of "
        "prose that a language model wrote for this benchmark, so GPT-2 cannot have seen it. On so short a "
        "text perplexity can fall by chance; the KL divergence from the original's predictions, in nats a "
        "token, ranks the schemes more reliably.",
    )
    table.add("the original", size(size_of(source)), f"{original.perplexity:.2f}")
    with context.scratch(2 * size_of(source)) as folder:
        archive, restored = folder / "model.qd", folder / "restored"
        for options, target in RECIPES.items():
            progress(options)
            convert = context.run(context.qdist("convert", source, archive, *shlex.split(options)))
            context.run(context.qdist("restore", archive, restored))
            predictions = predict(restored, windows)
            change = predictions.perplexity / original.perplexity - 1
            table.add(
                f"`{options}`",
                size(convert.output_bytes),
                f"{predictions.perplexity:.2f}",
                f"{change:+.2%}",
                f"within {target:.0%}" if target else "",
                verdict(abs(change) <= target) if target else "",
                f"{predictions.divergence_from(original):.5f}",
                f"{predictions.agreement_with(original):.1%}",
            )
            remove(archive)
            remove(restored)
    yield table
