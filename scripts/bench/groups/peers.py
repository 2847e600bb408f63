"""qdist against the tools that people use for the same jobs, each at its fastest setting."""

import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from bench.context import Context
from bench.process import Command, Word, capture, size_of
from bench.report import Skipped, Table, compared_memory, progress, seconds, size, time_ratio

SCRIPTS = Path(__file__).parents[1] / "peers"


@dataclass(frozen=True)
class Race:
    ours: Command
    theirs: dict[str, Command]
    """By the name of the peer and its setting."""
    n_copies: int = 1
    """How many times the model's size a run may take in fresh pages."""


def weights(context: Context) -> Path:
    return context.model_folder / "model.safetensors"


def python_script(name: str) -> list[Word]:
    # A first start reads libraries from disk and compiles Python modules, which would spoil a trial.
    capture(sys.executable, "-c", "import safetensors.torch")
    return [sys.executable, SCRIPTS / name]


def plain_copy(context: Context, folder: Path) -> Race:
    source, output = weights(context), folder / "copy"
    tar: list[Word] = ["tar", "--blocking-factor=1024", "-cf", output, "-C", source.parent, source.name]
    theirs = {
        "`cp`": Command(["cp", source, output], output),
        "`tar`": Command(tar, output),
    }
    return Race(context.qdist("convert", source, folder / "model.qd"), theirs)


def compressor(context: Context, folder: Path) -> Race:
    if not shutil.which("zstd"):
        raise Skipped("zstd was not found")
    source, output = weights(context), folder / "copy.zst"
    theirs = {
        f"`zstd {level}`": Command(["zstd", level, f"-T{context.ranks}", source, "-o", output], output)
        for level in ("-1", "--fast=1", "--fast=1000")
    }
    return Race(context.qdist("convert", source, folder / "model.qd"), theirs)


def q8_0(context: Context, folder: Path) -> Race:
    program, source, output = context.llama("quantize"), folder / "bf16.gguf", folder / "q8_0.gguf"
    context.run(context.qdist("convert", context.model_folder, source, "--scheme", "bf16"))
    theirs = {"`llama-quantize`": Command([program, source, output, "Q8_0", context.ranks], output)}
    return Race(context.qdist("convert", source, output, "--scheme", "q8_0"), theirs)


def int8(context: Context, folder: Path) -> Race:
    source, output = weights(context), folder / "int8.safetensors"
    words: list[Word] = [*python_script("torch_int8.py"), source, output, context.ranks]
    theirs = {
        f"a torch script, {n_rows} rows at a time": Command([*words, n_rows], output)
        for n_rows in (64, 256, 2048)
    }
    return Race(context.qdist("convert", source, folder / "model.qd", "--scheme", "int8"), theirs, 2)


def torch_file(context: Context, folder: Path) -> Race:
    source, output = folder / "model.pt", folder / "model.safetensors"
    context.run(context.qdist("convert", weights(context), source))
    words: list[Word] = [*python_script("torch_migration.py"), source, output, context.ranks]
    theirs = {
        "`torch.load` and `save_file`": Command([*words, "load"], output),
        "`torch.load(mmap=True)` and `save_file`": Command([*words, "map"], output),
    }
    return Race(context.qdist("convert", source, output), theirs, 2)


def distributed_checkpoint(context: Context, folder: Path) -> Race:
    source, output = folder / "dcp", folder / "model.pt"
    context.run(context.qdist("convert", weights(context), source, "--to", "dcp"))
    peer = Command([*python_script("torch_migration.py"), source, output, context.ranks, "dcp"], output)
    return Race(context.qdist("convert", source, output), {"`dcp_to_torch_save`": peer}, 2)


# Each function writes the inputs into a folder, off the clock.
RACES: dict[str, Callable[[Context, Path], Race]] = {
    "lossless archive, against a plain copy": plain_copy,
    "lossless archive, against a compressor": compressor,
    "BF16 GGUF to Q8_0": q8_0,
    "`int8`, a scale a row": int8,
    "torch file to safetensors": torch_file,
    "DCP to a torch file": distributed_checkpoint,
}


def measure(context: Context, race: Race) -> list[str]:
    warm = partial(context.warm_for_model, race.n_copies)

    def trial_seconds(name: str) -> float:
        warm()
        run = context.run_and_discard(race.theirs[name])
        progress(f"{name}: {run.seconds:.2f} s")
        return run.seconds

    fastest = min(race.theirs, key=trial_seconds)
    their_runs, our_runs = context.interleave(race.theirs[fastest], race.ours, prepare=warm)
    return [
        fastest,
        time_ratio(their_runs, our_runs).text("x"),
        seconds(our_runs),
        seconds(their_runs),
        compared_memory(our_runs, their_runs),
        f"{size(our_runs[0].output_bytes)} / {size(their_runs[0].output_bytes)}",
    ]


def run(context: Context) -> Iterator[Table]:
    """cp, tar, zstd, llama-quantize and torch, on the same weights"""
    table = Table(
        "Time against other tools",
        ["Work", "Fastest peer", "Speed-up", "qdist", "Peer", "Memory, qdist / peer", "Output, qdist / peer"],
        note=f"{context.model_name}. Both programs read the same file. The time of torch {version('torch')} "
        "includes importing it. Memory is anonymous memory, and qdist's is that of all ranks.",
    )
    for work, prepare in RACES.items():
        progress(work)
        try:
            with context.scratch(2 * size_of(context.model_folder)) as folder:
                table.add(work, *measure(context, prepare(context, folder)))
        except Skipped as reason:
            table.add(work, f"skipped: {reason}")
    yield table
