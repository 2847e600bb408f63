"""qdist against floor.c, which moves as many bytes and computes nothing."""

from collections.abc import Iterator
from pathlib import Path

from bench.context import Context
from bench.process import Command, remove
from bench.report import Table, progress, seconds, time_ratio, verdict

CONVERT_TARGETS = {"none": None, "int8": 1.2, "int4": 1.5, "fp8": 1.2}
RESTORE_TARGET = 2.0
BUFFER_KIB = (64, 128, 256, 512, 1024, 4096)


def fastest_floor(
    context: Context, source: Path, output: Path, output_bytes: int, *others: Path
) -> tuple[Command, int]:
    """The floor with the buffer size, in KiB, that suits this machine and this case best."""
    program = context.helper_program("floor")
    commands = {
        kib: Command([program, source, output, output_bytes, kib * 1024, *others], output, context.ranks)
        for kib in BUFFER_KIB
    }
    trials = [
        (context.run_and_discard(command).seconds, kib)
        for _ in range(min(2, context.repeats))
        for kib, command in commands.items()
    ]
    _, best_kib = min(trials)
    return commands[best_kib], best_kib


def compare(context: Context, work: str, source: Path, command: Command, target: float | None) -> list[str]:
    progress(work)
    output_bytes = context.run_and_discard(command).output_bytes
    floor, buffer_kib = fastest_floor(context, source, command.output, output_bytes)
    runs, floor_runs = context.interleave(command, floor)
    ratio = time_ratio(runs, floor_runs)
    return [
        work,
        f"at most {target:g}x" if target else "",
        ratio.text("x"),
        verdict(ratio.median <= target) if target else "",
        seconds(runs),
        seconds(floor_runs),
        f"{buffer_kib} KiB",
    ]


def run(context: Context) -> Iterator[Table]:
    """converting and restoring, against a program that only reads and writes"""
    table = Table(
        "Time against the floor",
        ["Work", "Target", "Measured", "Result", "qdist", "Floor", "Floor's buffer"],
        note="The floor starts MPI as qdist does, reads the input, writes as many bytes as qdist's output "
        f"and syncs. It gets the fastest of {len(BUFFER_KIB)} buffer sizes in each row.",
    )
    source = context.checkpoint
    with context.scratch(2 * source.stat().st_size) as folder:
        archive = folder / "model.qd"
        for scheme, target in CONVERT_TARGETS.items():
            convert = context.qdist("convert", source, archive, "--scheme", scheme)
            table.add(*compare(context, f"convert `{scheme}`", source, convert, target))
            context.run(convert)
            restore = context.qdist("restore", archive, folder / "restored.safetensors")
            table.add(*compare(context, f"restore `{scheme}`", archive, restore, RESTORE_TARGET))
            remove(archive)
    yield table
