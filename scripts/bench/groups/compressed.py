"""qdist against llm-compressor's model_free_ptq."""

import json
from collections.abc import Iterator
from pathlib import Path

from bench.context import Context
from bench.process import Command, capture, remove
from bench.report import Skipped, Table, mebibytes, peak_bytes, progress, seconds, time_ratio, verdict

PRESETS = {
    "W8A16": "int8:group=128",
    "W8A8": "int8 --activations int8",
    "W4A16": "int4",
    "W4A16_ASYM": "int4:asym",
    "FP8_DYNAMIC": "fp8 --activations fp8",
    "FP8_BLOCK": "fp8:block=128 --activations fp8",
}
LEAST_SPEEDUP = 5


def errors_of(context: Context, command: Command, model: Path) -> dict[str, float]:
    context.run(command)
    report = json.loads(
        capture(context.qdist_program, "verify", command.output, "--against", model, "--json")
    )
    remove(command.output)
    return {tensor["name"]: tensor["rel_error"] for tensor in report["tensors"] if tensor["rel_error"]}


def run(context: Context) -> Iterator[Table]:
    """llm-compressor's model_free_ptq: time and error"""
    if not context.llm_compressor:
        raise Skipped("give --llm-compressor, a Python that has that package")
    table = Table(
        "Against llm-compressor",
        ["Work", "Time", "Error, worst tensor", "Result", "qdist", "Peer", "Memory, qdist a rank / peer"],
        note=f"The targets are {LEAST_SPEEDUP}x faster, and 100% of the peer's error. "
        "Both read the same shards of 500 MB.",
    )
    script = Path(__file__).parents[1] / "peers" / "model_free_ptq.py"
    with context.scratch(4 * context.params) as folder:
        model = folder / "model"
        context.run(
            context.qdist("convert", context.checkpoint.parent, model, "--to", "hf", "--shard-size", "500MB")
        )
        for preset, options in PRESETS.items():
            progress(preset)
            theirs = Command(
                [context.llm_compressor, script, model, folder / "a", preset, context.ranks], folder / "a"
            )
            ours = context.qdist("convert", model, folder / "b", "--to", "hf", "--scheme", *options.split())
            their_errors, our_errors = (errors_of(context, command, model) for command in (theirs, ours))
            worst = max(our_errors[name] / error for name, error in their_errors.items())
            their_runs, our_runs = context.interleave(theirs, ours)
            speedup = time_ratio(their_runs, our_runs)
            table.add(
                f"`{options}` against {preset}",
                speedup.text("x"),
                f"{worst:.1%}",
                verdict(speedup.median >= LEAST_SPEEDUP and worst <= 1),
                seconds(our_runs),
                seconds(their_runs),
                f"{mebibytes(peak_bytes(our_runs))} / {mebibytes(peak_bytes(their_runs))}",
            )
    yield table
