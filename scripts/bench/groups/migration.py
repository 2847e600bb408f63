"""Lossless moves between safetensors and the checkpoints of torch and NeMo."""

import io
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from bench.context import Context
from bench.groups.floor import fastest_floor
from bench.groups.memory import TARGET_BYTES
from bench.process import Command, capture, remove
from bench.report import Table, mebibytes, peak_bytes, progress, seconds, time_ratio, verdict

PLAIN_TARGET, SCATTERED_TARGET = 1.5, 3.0
PEER_SCRIPTS = Path(__file__).parents[1] / "peers"
SCATTERED_INPUTS = {
    "torch zip, every matrix transposed": ["transposed"],
    "torch zip, one transposed tensor": ["transposed", "one-tensor"],
    "DCP, every matrix chunked by columns": ["columns"],
    "DCP, one tensor chunked by columns": ["columns", "one-tensor"],
}


@contextmanager
def saved_by_torch(context: Context, layout: str, *options: str) -> Iterator[Path]:
    """The input, in a folder with room for one output."""
    with context.scratch(2 * context.checkpoint.stat().st_size) as folder:
        progress(f"saving the input: {' '.join([layout, *options])}")
        source = folder / "input"
        capture(
            sys.executable, PEER_SCRIPTS / "torch_inputs.py", layout, context.checkpoint, source, *options
        )
        yield source


def pack_nemo(weights: Path) -> Path:
    """Moves the weights into an archive, with tarfile as NeMo does."""
    progress("packing the .nemo")
    archive, config = weights.with_name("input.nemo"), b"target: benchmark\n"
    with tarfile.open(archive, "w:") as tar:
        entry = tarfile.TarInfo("./model_config.yaml")
        entry.size = len(config)
        tar.addfile(entry, io.BytesIO(config))
        tar.add(weights, "./model_weights.ckpt")
    remove(weights)
    return archive


@dataclass
class Races:
    context: Context
    targets: Table

    def to_safetensors(self, source: Path) -> Command:
        return self.context.qdist("convert", source, source.with_name("output.safetensors"))

    def against_floor(self, work: str, command: Command, target: float) -> None:
        progress(work)
        context = self.context
        output_bytes = context.run_and_discard(command).output_bytes
        floor, _ = fastest_floor(context, context.checkpoint, command.output, output_bytes)
        runs, floor_runs = context.interleave(command, floor)
        ratio, peak = time_ratio(runs, floor_runs), peak_bytes(runs)
        self.targets.add(
            work,
            f"at most {target:g}x the floor",
            ratio.text("x"),
            verdict(ratio.median <= target),
            seconds(runs),
            seconds(floor_runs),
            f"{mebibytes(peak)}, {verdict(peak <= TARGET_BYTES)}",
        )

    def there_and_back(self, name: str, source: Path, format_name: str) -> None:
        self.against_floor(f"{name} to safetensors", self.to_safetensors(source), PLAIN_TARGET)
        output = source.with_name("output")
        back = self.context.qdist("convert", self.context.checkpoint, output, "--to", format_name)
        self.against_floor(f"safetensors to {name}", back, PLAIN_TARGET)


def run(context: Context) -> Iterator[Table]:
    """torch, DCP and .nemo checkpoints to safetensors and back"""
    targets = Table(
        "Migration",
        [
            "Work",
            "Target",
            "Measured",
            "Result",
            "qdist",
            "Floor",
            f"A rank, of {mebibytes(TARGET_BYTES)}",
        ],
        note=f"torch {version('torch')} saves the inputs, each DCP from 4 ranks. The floor reads the same "
        "weights from one file. qdist checks and writes every CRC.",
    )
    races = Races(context, targets)
    with saved_by_torch(context, "zip") as source:
        races.there_and_back("torch zip", source, "pt")
        races.there_and_back("plain `.nemo`", pack_nemo(source), "nemo")
    with saved_by_torch(context, "rows") as source:
        races.there_and_back("DCP", source, "dcp")
    for name, layout in SCATTERED_INPUTS.items():
        with saved_by_torch(context, *layout) as source:
            races.against_floor(f"{name}, to safetensors", races.to_safetensors(source), SCATTERED_TARGET)
    yield targets
