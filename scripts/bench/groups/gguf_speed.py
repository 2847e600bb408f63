"""qdist against llama-quantize, for time and memory."""

from collections.abc import Iterator
from functools import partial

from bench.context import Context
from bench.peers.gguf_file import write_random_imatrix
from bench.process import Command, Word, size_of
from bench.report import (
    MIB,
    Table,
    compared_memory,
    mebibytes,
    peak_bytes,
    progress,
    seconds,
    time_ratio,
    verdict,
)

# The type, whether there is an imatrix, and the speed-up to reach.
CASES = [("Q4_K_M", False, 10), ("Q5_K_M", False, 8), ("Q6_K", False, 8), ("Q4_K_M", True, 8)]
MOST_BYTES = 96 * MIB


def run(context: Context) -> Iterator[Table]:
    """llama-quantize's K-quants: time and memory"""
    program = context.llama("quantize")
    table = Table(
        "Time against llama-quantize",
        ["Work", "Target", "Measured", "Result", "qdist", "Peer", "Memory, qdist / peer"],
        note=f"{context.model_name}. qdist reads the Hugging Face folder. "
        "llama-quantize reads a BF16 GGUF file, which is made off the clock.",
    )
    with context.scratch(2 * size_of(context.model_folder)) as folder:
        model, floats, imatrix = context.model_folder, folder / "bf16.gguf", folder / "imatrix.gguf"
        context.run(context.qdist("convert", model, floats))
        write_random_imatrix(floats, imatrix)
        for kind, has_imatrix, least in CASES:
            work = kind + " with an imatrix" * has_imatrix
            progress(work)
            options: list[Word] = ["--imatrix", imatrix] if has_imatrix else []
            theirs = Command(
                [program, *options, floats, folder / "a.gguf", kind, context.ranks], folder / "a.gguf"
            )
            ours = context.qdist("convert", model, folder / "b.gguf", "--scheme", kind, *options)
            their_runs, our_runs = context.interleave(
                theirs, ours, prepare=partial(context.warm_for_model, 1)
            )
            speedup, memory = time_ratio(their_runs, our_runs), peak_bytes(our_runs)
            table.add(
                work,
                f"{least}x faster, in {mebibytes(MOST_BYTES)}",
                speedup.text("x"),
                verdict(speedup.median >= least and memory <= MOST_BYTES),
                seconds(our_runs),
                seconds(their_runs),
                compared_memory(our_runs, their_runs),
            )
    yield table
