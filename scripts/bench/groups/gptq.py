"""qdist's compensated int4 against llm-compressor's GPTQ, on the same token ids and cores."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.context import Context
from bench.groups.gguf_low_bit import compare
from bench.hub import download
from bench.process import Command, Word, remove, size_of
from bench.report import Skipped, Table, compared_memory, progress, seconds, time_ratio, verdict
from bench.texts import CALIBRATION_WINDOW, calibration_sample, evaluation_samples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 64
LEAST_SPEEDUP = 3
# The peer's precision and pipeline. `sequential`, its default, calibrates each layer on what the quantized
# ones before it give; `basic` runs the model once, and holds every Hessian.
SETTINGS = [("float32", "sequential"), ("float32", "basic"), ("bfloat16", "basic")]


def run(context: Context) -> Iterator[Table]:
    """llm-compressor's GPTQ: time, and KL divergence on prose and on code"""
    if not context.llm_compressor:
        raise Skipped("give --llm-compressor, a Python that has that package")
    context.require_text()
    # Importing torch takes seconds, which the other groups and --help should not wait for.
    from bench.language_model import divergences_by_window, load

    model = context.model or download(MODEL)
    script = Path(__file__).parents[1] / "peers" / "gptq.py"
    times = Table(
        "Time of int4, against llm-compressor's GPTQ",
        ["Peer's setting", "Faster by", "Result", "qdist", "Peer", "Memory, all ranks / peer"],
    )
    quality = Table(
        "KL divergence of int4, by transformers in F32",
        ["Peer's setting", "Text", "qdist", "Peer", "Difference", "Result"],
    )
    with context.scratch(3 * size_of(model)) as folder:
        text, samples = calibration_sample(context, model, folder), evaluation_samples(context, model, folder)
        times.note = (
            f"The target is {LEAST_SPEEDUP}x faster than the fastest setting. Both take the same {text} of "
            f"prose, and symmetric groups of {GROUP_SIZE}. The peer runs once in each setting."
        )
        quality.note = (
            "The target is to be no higher. "
            f"The other prose and Python's standard library each give {samples['prose']}."
        )
        ids, output = folder / "ids.npy", folder / "output"
        np.save(ids, np.array(text.windows, np.int32).ravel())

        def judge_output() -> dict[str, list[float]]:
            original, quantized = load(model), load(output)
            divergences = {
                kind: divergences_by_window(quantized, original, sample.windows)
                for kind, sample in samples.items()
            }
            remove(output)
            return divergences

        progress("qdist")
        options: list[Word] = ["--to", "hf", "--scheme", f"int4:group={GROUP_SIZE}", "--calibrate", ids]
        options += ["--context", CALIBRATION_WINDOW, "--tokens", text.n_tokens]
        own = context.qdist("convert", model, output, *options)
        (our_runs,) = context.interleave(own, bytes_a_parameter=1, keeps_outputs=True)
        ours = judge_output()
        for setting in SETTINGS:
            name = ", ".join(setting)
            progress(name)
            words: list[Word] = [script, model, output, ids, CALIBRATION_WINDOW, GROUP_SIZE, context.ranks]
            context.warm(1)
            their_run = context.run(Command([context.llm_compressor, *words, *setting], output))
            speedup = time_ratio([their_run] * context.repeats, our_runs)
            times.add(
                name,
                speedup.text("x"),
                verdict(speedup.median >= LEAST_SPEEDUP),
                seconds(our_runs),
                f"{their_run.seconds:.0f} s",
                compared_memory(our_runs, [their_run]),
            )
            for kind, theirs in judge_output().items():
                quality.add(name, kind, *compare(ours[kind], theirs))
    yield times
    yield quality
