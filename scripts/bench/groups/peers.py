"""qdist against the tools that people use for the same jobs."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from bench.context import Context
from bench.process import Command
from bench.report import Skipped, Table, mebibytes, peak_bytes, progress, seconds, size, time_ratio, verdict


@dataclass(frozen=True)
class Peer:
    name: str
    prepare: Callable[[Context, Path], Command]
    """Writes the peer's input into the folder, off the clock, and returns the command to time."""
    scheme: str
    """What qdist does in the same race."""
    target_speedup: float
    fraction: int = 1
    """The peer gets one part in this many of the input, and its time and output are multiplied back."""


GZIP_FRACTION = 10


def llama_quantize(context: Context, folder: Path) -> Command:
    program, source, output = context.llama("quantize"), folder / "bf16.gguf", folder / "q8_0.gguf"
    context.run(context.qdist("convert", context.checkpoint.parent, source))
    return Command([program, "--pure", source, output, "Q8_0", context.ranks], output)


def torch_script(context: Context, folder: Path) -> Command:
    script = Path(__file__).parents[1] / "peers" / "torch_int8.py"
    output = folder / "int8.safetensors"
    return Command([sys.executable, script, context.checkpoint, output, context.ranks], output)


def tar_gzip(context: Context, folder: Path) -> Command:
    part, output = folder / "part", folder / "part.tar.gz"
    part_bytes = context.checkpoint.stat().st_size // GZIP_FRACTION
    with context.checkpoint.open("rb") as whole, part.open("wb") as file:
        while os.sendfile(file.fileno(), whole.fileno(), None, part_bytes - file.tell()):
            pass
    return Command(["tar", "-I", "gzip -9", "-cf", output, "-C", folder, part.name], output)


PEERS = [
    Peer("`llama-quantize --pure` Q8_0", llama_quantize, "int8", 3),
    Peer("a torch and safetensors script", torch_script, "int8", 6),
    Peer("`tar` with `gzip -9`", tar_gzip, "none", 100, GZIP_FRACTION),
]


def race(context: Context, peer: Peer) -> list[str]:
    source = context.checkpoint
    with context.scratch(2 * source.stat().st_size) as folder:
        theirs = peer.prepare(context, folder)
        ours = context.qdist("convert", source, folder / "model.qd", "--scheme", peer.scheme)
        # A first start reads libraries from disk and compiles Python modules, which would flatter qdist.
        for command in (theirs, ours):
            context.run_and_discard(command)
        their_runs, our_runs = context.interleave(theirs, ours)
    speedup = time_ratio(their_runs, our_runs, peer.fraction)
    return [
        speedup.text("x"),
        verdict(speedup.median >= peer.target_speedup),
        seconds(our_runs),
        seconds(their_runs) + (f" for 1/{peer.fraction}" if peer.fraction > 1 else ""),
        f"{mebibytes(peak_bytes(our_runs))} a rank / {mebibytes(peak_bytes(their_runs))}",
        f"{size(our_runs[0].output_bytes)} / {size(their_runs[0].output_bytes * peer.fraction)}",
    ]


def run(context: Context) -> Iterator[Table]:
    """llama-quantize, a torch script, and tar with gzip, on the same weights"""
    table = Table(
        "Time against other tools",
        [
            "Work",
            "Target",
            "Measured",
            "Result",
            "qdist",
            "Peer",
            "Memory, qdist / peer",
            "Output, qdist / peer",
        ],
        note=f"llama-quantize reads the same weights from a BF16 GGUF file. The script uses torch "
        f"{version('torch')}. gzip has one thread; it gets 1/{GZIP_FRACTION} of the file, and its ratio and "
        "output size are scaled to the whole. A peer's memory includes the pages of any file that it maps.",
    )
    for peer in PEERS:
        work = f"`{peer.scheme}` against {peer.name}"
        progress(work)
        try:
            cells = race(context, peer)
        except Skipped as reason:
            cells = ["", f"skipped: {reason}"]
        table.add(work, f"{peer.target_speedup:g}x faster", *cells)
    yield table
