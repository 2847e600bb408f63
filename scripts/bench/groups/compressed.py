"""qdist against llm-compressor's model_free_ptq."""

import json
from collections.abc import Iterator
from pathlib import Path

from bench.context import Context
from bench.process import Command, capture, remove
from bench.report import (
    MIB,
    Skipped,
    Table,
    compared_memory,
    mebibytes,
    peak_bytes,
    progress,
    seconds,
    time_ratio,
    verdict,
)

PRESETS = {
    "W8A16": "int8:group=128",
    "W8A8": "int8 --activations int8",
    "W4A16": "int4",
    "W4A16_ASYM": "int4:asym",
    "FP8_DYNAMIC": "fp8 --activations fp8",
    "FP8_BLOCK": "fp8:block=128 --activations fp8",
}
LEAST_SPEEDUP = 5
FP4_PRESETS = {"NVFP4A16": "nvfp4", "MXFP4A16": "mxfp4"}
LEAST_FP4_SPEEDUP = 15
MOST_RANK_BYTES = 96 * MIB


def errors_of(context: Context, command: Command, model: Path) -> dict[str, float]:
    context.run(command)
    report = json.loads(
        capture(context.qdist_program, "verify", command.output, "--against", model, "--json")
    )
    remove(command.output)
    return {tensor["name"]: tensor["rel_error"] for tensor in report["tensors"] if tensor["rel_error"]}


def race(context: Context, title: str, presets: dict[str, str], least_speedup: int) -> Table:
    if not context.llm_compressor:
        raise Skipped("give --llm-compressor, a Python that has that package")
    table = Table(
        title,
        ["Work", "Time", "Error, worst tensor", "Result", "qdist", "Peer", "Memory, qdist / peer"],
        note=f"The targets are {least_speedup}x faster, 100% of the peer's error, and "
        f"{mebibytes(MOST_RANK_BYTES)} a rank. Both read the same shards of 500 MB, of {context.model_name}.",
    )
    script = Path(__file__).parents[1] / "peers" / "model_free_ptq.py"
    source = context.model or context.checkpoint.parent
    with context.scratch(2 * sum(file.stat().st_size for file in source.glob("*.safetensors"))) as folder:
        model = folder / "model"
        context.run(context.qdist("convert", source, model, "--to", "hf", "--shard-size", "500MB"))
        for preset, options in presets.items():
            progress(preset)
            theirs = Command(
                [context.llm_compressor, script, model, folder / "a", preset, context.ranks], folder / "a"
            )
            ours = context.qdist("convert", model, folder / "b", "--to", "hf", "--scheme", *options.split())
            their_errors, our_errors = (errors_of(context, command, model) for command in (theirs, ours))
            worst = max(our_errors[name] / error for name, error in their_errors.items())
            their_runs, our_runs = context.interleave(theirs, ours)
            speedup = time_ratio(their_runs, our_runs)
            is_small = peak_bytes(our_runs) <= MOST_RANK_BYTES
            table.add(
                f"`{options}` against {preset}",
                speedup.text("x"),
                f"{worst:.1%}",
                verdict(speedup.median >= least_speedup and worst <= 1 and is_small),
                seconds(our_runs),
                seconds(their_runs),
                compared_memory(our_runs, their_runs),
            )
    return table


def run(context: Context) -> Iterator[Table]:
    """llm-compressor's model_free_ptq: time and error"""
    yield race(context, "Against llm-compressor", PRESETS, LEAST_SPEEDUP)


def run_fp4(context: Context) -> Iterator[Table]:
    """the same in NVFP4 and MXFP4"""
    yield race(context, "FP4, against llm-compressor", FP4_PRESETS, LEAST_FP4_SPEEDUP)
