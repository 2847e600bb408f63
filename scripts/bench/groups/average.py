"""An average of several checkpoints, against the floor of reading them all."""

from collections.abc import Iterator

from bench.context import Context
from bench.groups.floor import fastest_floor
from bench.groups.memory import TARGET_BYTES
from bench.process import Command, Word
from bench.report import Table, mebibytes, peak_bytes, progress, seconds, time_ratio, verdict

N_INPUTS, MOST_RATIO = 4, 1.3


def run(context: Context) -> Iterator[Table]:
    """an average of 4 checkpoints, against reading all 4 and writing one"""
    table = Table(
        f"An average of {N_INPUTS}",
        ["Target", "Measured", "Result", "qdist", "Floor", "Memory a rank"],
        note="The inputs are safetensors files of different seeds. The floor reads them all and writes one.",
    )
    first = context.checkpoint
    with context.scratch(N_INPUTS * first.stat().st_size) as folder:
        progress("making the other inputs")
        others = [folder / f"{seed}.safetensors" for seed in range(1, N_INPUTS)]
        for seed, path in enumerate(others, 1):
            synth: list[Word] = [
                context.qdist_program,
                "synth",
                path,
                "--params",
                context.params,
                "--seed",
                seed,
            ]
            context.run(Command(synth, path, context.ranks))
        progress("averaging")
        output = folder / "average.safetensors"
        ours = Command(
            [context.qdist_program, "average", first, *others, "-o", output], output, context.ranks
        )
        floor, _ = fastest_floor(context, first, output, context.run_and_discard(ours).output_bytes, *others)
        runs, floor_runs = context.interleave(ours, floor)
    ratio, peak = time_ratio(runs, floor_runs), peak_bytes(runs)
    table.add(
        f"at most {MOST_RATIO:g}x, in {mebibytes(TARGET_BYTES)}",
        ratio.text("x"),
        verdict(ratio.median <= MOST_RATIO and peak <= TARGET_BYTES),
        seconds(runs),
        seconds(floor_runs),
        mebibytes(peak),
    )
    yield table
