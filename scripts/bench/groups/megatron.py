"""From Hugging Face to Megatron's torch_dist, and from a trained checkpoint back."""

from collections.abc import Iterator

from bench.context import Context
from bench.groups.floor import fastest_floor
from bench.process import Command
from bench.report import MIB, Table, mebibytes, peak_bytes, progress, seconds, time_ratio, verdict

MOST_RATIO, MOST_BYTES = 1.3, 96 * MIB


def race(context: Context, table: Table, work: str, command: Command) -> None:
    progress(work)
    output_bytes = context.run_and_discard(command).output_bytes
    floor, _ = fastest_floor(context, context.checkpoint, command.output, output_bytes)
    runs, floor_runs = context.interleave(command, floor)
    ratio, peak = time_ratio(runs, floor_runs), peak_bytes(runs)
    result = verdict(ratio.median <= MOST_RATIO and peak <= MOST_BYTES)
    table.add(work, ratio.text("x"), result, seconds(runs), seconds(floor_runs), mebibytes(peak))


def run(context: Context) -> Iterator[Table]:
    """Hugging Face to Megatron's torch_dist and back"""
    table = Table(
        "Megatron",
        ["Work", "Against the floor", "Result", "qdist", "Floor", "Memory a rank"],
        note="qdist fuses or parts QKV and the gated MLP, stacks or parts the layers, and writes or checks "
        f"every CRC. The way back reads what the way there wrote. The target is {MOST_RATIO}x, in "
        f"{mebibytes(MOST_BYTES)}.",
    )
    with context.scratch(2 * context.checkpoint.stat().st_size) as folder:
        there = context.qdist("convert", context.checkpoint.parent, folder / "megatron", "--to", "megatron")
        race(context, table, "Hugging Face to Megatron", there)
        context.run(there)
        back = context.qdist("convert", there.output, folder / "back", "--to", "hf")
        race(context, table, "Megatron to Hugging Face", back)
    yield table
