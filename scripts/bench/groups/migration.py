"""Lossless moves between safetensors and the checkpoints of torch and NeMo."""

import io
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from bench.context import Context
from bench.groups.floor import fastest_floor
from bench.groups.memory import TARGET_BYTES
from bench.process import Command, Run, capture, remove
from bench.report import Table, mebibytes, peak_bytes, progress, seconds, time_ratio, verdict

PLAIN_TARGET, SCATTERED_TARGET, GZIP_TARGET = 1.5, 3.0, 1.7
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


def pack_nemo(weights: Path, mode: Literal["w:", "w:gz"]) -> Path:
    """Moves the weights into an archive, with tarfile as NeMo does."""
    progress("packing the .nemo")
    archive, config = weights.with_name("input.nemo"), b"target: benchmark\n"
    with tarfile.open(archive, mode) as tar:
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
    peers: Table

    def to_safetensors(self, source: Path) -> Command:
        return self.context.qdist("convert", source, source.with_name("output.safetensors"))

    def add_target(self, work: str, target: float, against: str, runs: list[Run], others: list[Run]) -> None:
        ratio, peak = time_ratio(runs, others), peak_bytes(runs)
        self.targets.add(
            work,
            f"at most {target:g}x {against}",
            ratio.text("x"),
            verdict(ratio.median <= target),
            seconds(runs),
            seconds(others),
            f"{mebibytes(peak)}, {verdict(peak <= TARGET_BYTES)}",
        )

    def against_floor(self, work: str, command: Command, target: float) -> None:
        progress(work)
        context = self.context
        output_bytes = context.run_and_discard(command).output_bytes
        floor, _ = fastest_floor(context, context.checkpoint, command.output, output_bytes)
        self.add_target(work, target, "the floor", *context.interleave(command, floor))

    def there_and_back(self, name: str, source: Path, format_name: str) -> None:
        self.against_floor(f"{name} to safetensors", self.to_safetensors(source), PLAIN_TARGET)
        output = source.with_name("output")
        back = self.context.qdist("convert", self.context.checkpoint, output, "--to", format_name)
        self.against_floor(f"safetensors to {name}", back, PLAIN_TARGET)

    def against_torch(self, work: str, job: str, source: Path, output_name: str) -> None:
        progress(work)
        context, output = self.context, source.with_name(output_name)
        script = PEER_SCRIPTS / "torch_migration.py"
        theirs = Command([sys.executable, script, job, source, output, context.ranks], output)
        # A first start reads libraries from disk and compiles Python modules, which would flatter qdist.
        context.run_and_discard(theirs)
        their_runs, our_runs = context.interleave(theirs, context.qdist("convert", source, output))
        self.peers.add(
            work,
            time_ratio(their_runs, our_runs).text("x"),
            seconds(our_runs),
            seconds(their_runs),
            f"{mebibytes(peak_bytes(our_runs))} a rank / {mebibytes(peak_bytes(their_runs))}",
        )

    def against_gzip(self, source: Path) -> None:
        work = "gzip `.nemo` to safetensors"
        progress(work)
        ours, done = self.to_safetensors(source), source.with_name("done")
        # Not even root can create a file under /dev/null. mpirun keeps its own TMPDIR, which it needs.
        ours = replace(ours, words=["env", "TMPDIR=/dev/null", *ours.words])
        gzip = Command(["sh", "-c", 'gzip -dc "$1" >/dev/null && : >"$2"', "sh", source, done], done)
        self.add_target(work, GZIP_TARGET, "`gzip -dc`", *self.context.interleave(ours, gzip))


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
            "Baseline",
            f"A rank, of {mebibytes(TARGET_BYTES)}",
        ],
        note=f"torch {version('torch')} saves the inputs, each DCP from 4 ranks. The floor reads the same "
        "weights from one file. qdist checks and writes every CRC. `gzip -dc` writes to /dev/null, and in "
        "that row the ranks' TMPDIR is unwritable.",
    )
    peers = Table(
        "Migration against torch",
        ["Work", "qdist is faster by", "qdist", "torch", "Memory, qdist / torch"],
        note="torch's time includes importing it.",
    )
    races = Races(context, targets, peers)
    with saved_by_torch(context, "zip") as source:
        races.there_and_back("torch zip", source, "pt")
        work = "torch zip to safetensors, against `torch.load` with `save_file`"
        races.against_torch(work, "save_file", source, "output.safetensors")
        races.there_and_back("plain `.nemo`", pack_nemo(source, "w:"), "nemo")
    with saved_by_torch(context, "rows") as source:
        races.there_and_back("DCP", source, "dcp")
        work = "DCP to torch zip, against `dcp_to_torch_save`"
        races.against_torch(work, "dcp_to_torch_save", source, "output.pt")
    for name, layout in SCATTERED_INPUTS.items():
        with saved_by_torch(context, *layout) as source:
            races.against_floor(f"{name}, to safetensors", races.to_safetensors(source), SCATTERED_TARGET)
    with saved_by_torch(context, "zip") as source:
        races.against_gzip(pack_nemo(source, "w:gz"))
    yield targets
    yield peers
