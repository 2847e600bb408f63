"""Inputs whose cost could outgrow their size: a gzip .nemo, many chunks, and a scale for every value."""

import dataclasses
import functools
import itertools
import json
import math
import random
import statistics
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from bench.context import Context
from bench.process import Command, Run
from bench.report import Table, progress, seconds, size, time_ratio, verdict
from bench.tensor_files import BF16_BYTES, gaussian_bf16, write_copies

MAX_REPEATS = 3

N_TENSORS, TENSOR_SHAPE = 128, (1024, 1024)
N_SIDE_FILES, SIDE_FILE_BYTES = 9000, 2000
TARGET_SPEED_UP = 2

N_CHUNKS, CHUNK_SHAPE = 5000, (64, 16)
GRID_COLUMNS = 50
# For ten times the chunks.
LINEAR_GROWTH = 12.5

ROW_VALUES = 1 << 27

Shape = tuple[int, int]


class Pieces(list[bytes]):
    """A file that keeps what is written to it as it comes, so that copies of a tensor take no room."""

    def write(self, piece: bytes) -> int:
        self.append(piece)
        return len(piece)

    def flush(self) -> None:
        pass


def pickled(value: object) -> bytes:
    """Opcodes that leave the value on the stack. Bytes are such opcodes already."""
    match value:
        case bytes():
            return value
        case None:
            return b"N"
        case int():
            return b"J" + struct.pack("<i", value)
        case str():
            return b"X" + struct.pack("<I", len(value)) + value.encode()
        case dict():
            return b"}(" + b"".join(pickled(key) + pickled(item) for key, item in value.items()) + b"u"
        case tuple() | list():
            return b"(" + b"".join(map(pickled, value)) + (b"t" if isinstance(value, tuple) else b"l")
    raise TypeError(value)


def dcp_object(kind: str, **state: object) -> bytes:
    return f"ctorch.distributed.checkpoint.metadata\n{kind}\n)\x81".encode("latin-1") + pickled(state) + b"b"


def torch_tensor(key: int, shape: Shape) -> bytes:
    storage = pickled(("storage", b"ctorch\nBFloat16Storage\n", str(key), "cpu", math.prod(shape))) + b"Q"
    return (
        b"ctorch._utils\n_rebuild_tensor_v2\n" + pickled((storage, 0, shape, (shape[1], 1), 0, None)) + b"R"
    )


def torch_zip(root: object, storages: Sequence[bytes]) -> Pieces:
    """As in torch's own, a member's size comes only after its data."""
    pieces = Pieces()
    with zipfile.ZipFile(pieces, "w") as archive:  # type: ignore[call-overload]
        archive.writestr("archive/data.pkl", b"\x80\x02" + pickled(root) + b".")
        for key, storage in enumerate(storages):
            archive.writestr(f"archive/data/{key}", storage)
        archive.writestr("archive/version", "3\n")
    return pieces


def tar(members: Mapping[str, Sequence[bytes]]) -> Iterator[bytes]:
    for name, pieces in members.items():
        header = tarfile.TarInfo(f"./{name}")
        header.size, header.mtime = sum(map(len, pieces)), 0.5
        yield from (header.tobuf(), *pieces, bytes(-header.size % tarfile.BLOCKSIZE))
    yield bytes(tarfile.RECORDSIZE)


@functools.lru_cache(maxsize=2)
def deflated(piece: bytes) -> bytes:
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    return compressor.compress(piece) + compressor.flush(zlib.Z_FULL_FLUSH)


def write_gzip(path: Path, pieces: Iterator[bytes], weights: bytes) -> None:
    """One gzip member, in which the copies of `weights` are compressed only once."""
    crc = n_bytes = 0
    with path.open("wb") as file:
        file.write(b"\x1f\x8b\x08" + bytes(7))
        for is_weights, group in itertools.groupby(pieces, weights.__eq__):
            for piece in group if is_weights else [b"".join(group)]:
                file.write(deflated(piece))
                crc, n_bytes = zlib.crc32(piece, crc), n_bytes + len(piece)
        file.write(b"\x03\x00" + struct.pack("<II", crc, n_bytes % 2**32))


def write_nemo(path: Path, n_tensors: int, n_side_files: int) -> None:
    """The members are in no order, as `tar` finds them in a folder."""
    weights = gaussian_bf16(TENSOR_SHAPE).tobytes()
    state = {f"layers.{key}.weight": torch_tensor(key, TENSOR_SHAPE) for key in range(n_tensors)}
    generator = random.Random(0)
    members: list[tuple[str, Sequence[bytes]]] = [
        ("model_config.yaml", [b"target: a.Model\n"]),
        ("model_weights.ckpt", torch_zip(state, [weights] * n_tensors)),
    ]
    for index in range(n_side_files):
        members.append((f"{index}.txt", [generator.randbytes(SIDE_FILE_BYTES // 2).hex().encode()]))
    generator.shuffle(members)
    write_gzip(path, tar(dict(members)), weights)


def write_dcp(folder: Path, grid: Shape) -> None:
    chunk = b"".join(torch_zip(torch_tensor(0, CHUNK_SHAPE), [gaussian_bf16(CHUNK_SHAPE).tobytes()]))
    origins = [(i * CHUNK_SHAPE[0], j * CHUNK_SHAPE[1]) for i, j in itertools.product(*map(range, grid))]
    entry = dcp_object(
        "TensorStorageMetadata",
        properties=dcp_object("TensorProperties", dtype=b"ctorch\nbfloat16\n"),
        size=(grid[0] * CHUNK_SHAPE[0], grid[1] * CHUNK_SHAPE[1]),
        chunks=[dcp_object("ChunkStorageMetadata", offsets=origin, sizes=CHUNK_SHAPE) for origin in origins],
    )
    places = {
        dcp_object("MetadataIndex", fqn="weight", offset=origin): dcp_object(
            "_StorageInfo", relative_path="__0_0.distcp", offset=index * len(chunk), length=len(chunk)
        )
        for index, origin in enumerate(origins)
    }
    folder.mkdir()
    (folder / "__0_0.distcp").write_bytes(chunk * len(origins))
    metadata = dcp_object("Metadata", state_dict_metadata={"weight": entry}, storage_data=places)
    (folder / ".metadata").write_bytes(b"\x80\x02" + metadata + b".")


def write_zarr(folder: Path, grid: Shape) -> None:
    array = folder / "weight"
    array.mkdir(parents=True)
    shape = (grid[0] * CHUNK_SHAPE[0], grid[1] * CHUNK_SHAPE[1])
    description = {"chunks": CHUNK_SHAPE, "dtype": "bfloat16", "order": "C", "shape": shape, "zarr_format": 2}
    (array / ".zarray").write_text(json.dumps(description))
    chunk = gaussian_bf16(CHUNK_SHAPE).tobytes()
    for i, j in itertools.product(*map(range, grid)):
        (array / f"{i}.{j}").write_bytes(chunk)


def interleave(context: Context, output_bytes: int, *commands: Command) -> list[list[Run]]:
    """With few repeats, and no more memory readied than the output needs."""
    brief = dataclasses.replace(context, repeats=min(context.repeats, MAX_REPEATS), params=output_bytes)
    return brief.interleave(*commands, bytes_a_parameter=1)


def net_ratio(runs: list[Run], baseline: list[Run], start_up: list[Run]) -> float | None:
    """None if the baseline is lost in the time that starting takes."""
    first, second, start = (statistics.median(run.seconds for run in of) for of in (runs, baseline, start_up))
    return (first - start) / (second - start) if second > start else None


def measure_gzip(context: Context) -> Table:
    table = Table(
        "A gzip .nemo against gzip -dc",
        ["Members", "Unpacked", "qdist", "gzip -dc", "Speed-up", "Target", "Result"],
        note="Both write a plain `.nemo`. The weights are Gaussian BF16 in one torch file, and the other "
        "members are text.",
    )
    n_tensors = max(context.scaled(N_TENSORS), 1)
    n_bytes = BF16_BYTES * n_tensors * math.prod(TENSOR_SHAPE)
    for n_side_files in (0, min(context.scaled(N_SIDE_FILES), N_SIDE_FILES)):
        progress(f"a gzip .nemo with {n_side_files:,} side files")
        with context.scratch(3 * n_bytes) as folder:
            source, output = folder / "gzip.nemo", folder / "plain.nemo"
            write_nemo(source, n_tensors, n_side_files)
            gzip = Command(["sh", "-c", 'exec gzip -dc <"$0" >"$1"', source, output], output)
            own, peer = interleave(context, n_bytes, context.qdist("convert", source, output), gzip)
        speed_up = time_ratio(peer, own)
        table.add(
            f"{n_side_files + 2:,}",
            size(peer[0].output_bytes),
            seconds(own),
            seconds(peer),
            speed_up.text("x"),
            f"{TARGET_SPEED_UP}x",
            verdict(speed_up.median >= TARGET_SPEED_UP),
        )
    return table


def measure_chunks(context: Context) -> Table:
    few = GRID_COLUMNS * max(context.scaled(N_CHUNKS) // GRID_COLUMNS, 1)
    table = Table(
        "One tensor in many chunks",
        ["Format", "Chunks", f"{few:,}", f"{10 * few:,}", "Growth", "Result"],
        note=f"A copy to safetensors, from BF16 chunks of {CHUNK_SHAPE[0]} by {CHUNK_SHAPE[1]}. The growth "
        f"leaves out the time of a run with one chunk, and should be at most {LINEAR_GROWTH:g}x.",
    )
    n_bytes = BF16_BYTES * 10 * few * math.prod(CHUNK_SHAPE)
    cuts: dict[str, Callable[[int], Shape]] = {
        "rows": lambda count: (count, 1),
        "columns": lambda count: (1, count),
        "a grid": lambda count: (GRID_COLUMNS, count // GRID_COLUMNS),
    }
    for (name, write), (cut, grid_of) in itertools.product(
        {"DCP": write_dcp, "zarr": write_zarr}.items(), cuts.items()
    ):
        progress(f"{name} in {cut}")
        with context.scratch(4 * n_bytes) as folder:
            commands = []
            for index, grid in enumerate([(1, 1), grid_of(few), grid_of(10 * few)]):
                write(folder / str(index), grid)
                commands.append(context.qdist("convert", folder / str(index), folder / "copy.safetensors"))
            start_up, small, large = interleave(context, n_bytes, *commands)
        growth = net_ratio(large, small, start_up)
        result = (
            (f"{growth:.1f}x", verdict(growth <= LINEAR_GROWTH)) if growth else ("", "too small to measure")
        )
        table.add(name, cut, seconds(small), seconds(large), *result)
    return table


def measure_long_row(context: Context) -> Table:
    n_values = max(context.scaled(ROW_VALUES), 1 << 16) >> 16 << 16
    progress(f"one row of {n_values:,} values")
    with context.scratch(6 * n_values) as folder:
        row, tiny, output = folder / "row.safetensors", folder / "tiny.safetensors", folder / "row.qd"
        write_copies(
            row, ["weight"], gaussian_bf16((1 << 16,))[None].repeat(n_values >> 16, 0).reshape(1, -1)
        )
        write_copies(tiny, ["weight"], gaussian_bf16(CHUNK_SHAPE))
        start_up, along, down = interleave(
            context,
            3 * n_values,
            context.qdist("convert", tiny, output),
            context.qdist("convert", row, output, "--rule", "weight=int8"),
            context.qdist("convert", row, output, "--rule", "weight=int8:axis=0"),
        )
    ratio = net_ratio(down, along, start_up)
    table = Table(
        "One long row",
        ["Scheme", "Output", "Time", "Against int8"],
        note=f"{n_values:,} BF16 values. With `axis=0` each has a scale of its own. The ratio leaves out "
        "the time of a run with one small tensor.",
    )
    table.add("`int8`", size(along[0].output_bytes), seconds(along))
    table.add("`int8:axis=0`", size(down[0].output_bytes), seconds(down), f"{ratio:.1f}x" if ratio else "")
    return table


def run(context: Context) -> Iterator[Table]:
    """a gzip .nemo against gzip -dc, ten times the chunks, and one long row"""
    yield measure_gzip(context)
    yield measure_chunks(context)
    yield measure_long_row(context)
