"""A ZeRO-3 checkpoint to safetensors, against the floor and DeepSpeed's zero_to_fp32.py."""

import sys
from collections.abc import Iterator
from pathlib import Path

from bench.context import Context
from bench.groups.floor import fastest_floor
from bench.groups.memory import TARGET_BYTES
from bench.process import Command, capture, remove
from bench.report import Table, compared_memory, mebibytes, peak_bytes, progress, seconds, time_ratio, verdict

MOST_TIMES_THE_FLOOR = 1.3
LEAST_SPEEDUP = 8
PEER_SETTINGS = [
    f"--max_shard_size {size}{form}" for size in ("500MB", "5GB") for form in ("", " --safe_serialization")
]


def against_floor(context: Context, ours: Command, folder: Path) -> list[str]:
    masters = folder / "masters.safetensors"
    n_bytes = context.run(ours).output_bytes
    ours.output.rename(masters)
    floor, _ = fastest_floor(context, masters, ours.output, n_bytes)
    runs, floor_runs = context.interleave(ours, floor, bytes_a_parameter=5)
    remove(masters)
    ratio = time_ratio(runs, floor_runs)
    return [
        "the floor",
        f"at most {MOST_TIMES_THE_FLOOR:g}x, in {mebibytes(TARGET_BYTES)}",
        ratio.text("x"),
        verdict(ratio.median <= MOST_TIMES_THE_FLOOR and peak_bytes(runs) <= TARGET_BYTES),
        seconds(runs),
        seconds(floor_runs),
        f"{mebibytes(peak_bytes(runs))} a rank",
    ]


def against_peer(context: Context, python: str, ours: Command, source: Path) -> list[str]:
    output = source.with_name("theirs")
    commands = {
        setting: Command(
            [python, "-m", "deepspeed.utils.zero_to_fp32", source, output, *setting.split()], output
        )
        for setting in PEER_SETTINGS
    }
    capture(python, "-c", "import deepspeed")  # so that the first setting does not pay for a cold start
    fastest = min(commands, key=lambda setting: context.run_and_discard(commands[setting]).seconds)
    # The peer holds the masters in memory while it writes them.
    their_runs, runs = context.interleave(commands[fastest], ours, bytes_a_parameter=10)
    speedup = time_ratio(their_runs, runs)
    return [
        f"`zero_to_fp32.py {fastest}`",
        f"{LEAST_SPEEDUP}x faster",
        speedup.text("x"),
        verdict(speedup.median >= LEAST_SPEEDUP),
        seconds(runs),
        seconds(their_runs),
        compared_memory(runs, their_runs),
    ]


def run(context: Context) -> Iterator[Table]:
    """ZeRO-3 to safetensors, against the floor and zero_to_fp32.py"""
    peer_note = (
        f"zero_to_fp32.py gets the fastest of {len(PEER_SETTINGS)} settings."
        if context.deepspeed
        else "--deepspeed adds zero_to_fp32.py."
    )
    table = Table(
        "ZeRO-3 to safetensors",
        ["Against", "Target", "Measured", "Result", "qdist", "The other", "Memory"],
        note="The checkpoint is of 8 ranks, and the floor copies as many bytes as its F32 masters have. "
        f"Adam's moments, which nothing here reads, are cut to one element to save space. {peer_note}",
    )
    script = Path(__file__).parents[1] / "peers" / "zero_inputs.py"
    weights = context.checkpoint
    with context.scratch(12 * context.params) as folder:
        source = folder / "checkpoint"
        progress("saving it as ZeRO-3")
        capture(sys.executable, script, weights, source)
        ours = context.qdist("convert", source, folder / "ours.safetensors")
        progress("against the floor")
        table.add(*against_floor(context, ours, folder))
        if context.deepspeed:
            progress("against zero_to_fp32.py")
            table.add(*against_peer(context, context.deepspeed, ours, source))
    yield table
