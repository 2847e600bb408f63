"""Inputs with many members or chunks, whose cost must follow their size. Calls and bytes stand for time."""

import gzip
import io
import itertools
import json
import random
import signal
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from support import faults, qdist, safetensors_files, storage, torch_files
from support.folders import flip_bit, write_files
from support.nemo_files import CONFIG, WEIGHTS, unpack
from support.tensors import Tensor, random_bits, small_model

LONGEST_GZIP_READ = 128 << 10


def tar_of(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:") as archive:
        for name, content in members:
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def torch_file(tensors):
    stream = io.BytesIO()
    torch_files.write(stream, tensors)
    return stream.getvalue()


def passes_over(path, *arguments):
    """At most how many times a run reads a gzip file."""
    n_reads = faults.count_calls(path, *arguments)["pread", 0]
    return n_reads * LONGEST_GZIP_READ / Path(path).stat().st_size


def test_a_gzip_archive_is_opened_in_one_pass_and_converted_in_another():
    tensors = {f"w{i}": random_bits("U8", 100_000, seed=i) for i in range(120)}
    side_files = {f"{i}.txt": str(i).encode() * i for i in range(500)}
    members = [(WEIGHTS, torch_file(tensors)), *side_files.items()]
    random.Random(0).shuffle(members)
    Path("in.nemo").write_bytes(gzip.compress(tar_of(members), 0))
    assert passes_over("in.nemo", "inspect", "in.nemo") < 1.3
    assert passes_over("in.nemo", "convert", "in.nemo", "out.nemo") < 3.5
    written = unpack("out.nemo")
    assert torch_files.read(io.BytesIO(written.pop(WEIGHTS))) == tensors
    assert written == side_files


def test_side_files_that_are_too_many_to_keep_are_read_one_after_another():
    # Zeros use up the memory for small members, and take few reads themselves.
    side_files = {f"a{i:02}": bytes(1 << 20) for i in range(32)}
    side_files |= {f"b{i:03}": random.Random(i).randbytes(3000) for i in range(300)}
    members = [(WEIGHTS, torch_file(small_model())), *side_files.items()]
    Path("in.nemo").write_bytes(gzip.compress(tar_of(members), 1))
    # They are read for the job's fingerprint, and again to be copied.
    assert faults.count_calls("in.nemo", "convert", "in.nemo", "out.nemo")["pread", 0] < 3 * len(side_files)
    assert side_files.items() <= unpack("out.nemo").items()


def gzip_member(content, name=b"", flags=0b11110):
    """With an extra field, a name, a comment and a CRC of all those."""
    header = b"\x1f\x8b\x08" + bytes([flags]) + bytes(6) + b"\x02\x00xy" + name + b"\0a comment\0"
    return header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + gzip.compress(content)[10:]


def test_gzip_members_may_be_empty_have_long_headers_and_be_padded():
    tar = tar_of([(CONFIG, b"a: b\n"), (WEIGHTS, torch_file(small_model()))])
    first, last = gzip_member(tar[:1000]) + gzip_member(b""), gzip_member(tar[1000:], name=b"n" * 9000)
    Path("in.nemo").write_bytes(first + last + bytes(5000))
    qdist.convert("in.nemo", "out.safetensors")
    assert safetensors_files.read("out.safetensors") == small_model()
    for spoilt, saying in [
        (last[:5000], "truncated"),
        (last.replace(b"a comment", b"b comment"), "header"),
        (gzip_member(tar[1000:], flags=0b111110), "header"),
        (last[:-1] + b"\1", "length"),
    ]:
        Path("in.nemo").write_bytes(first + spoilt)
        qdist.refuses("inspect", "in.nemo", saying=["in.nemo", saying])


def chunks_of(values, chunk_shape):
    starts = (range(0, length, step) for length, step in zip(values.shape, chunk_shape, strict=True))
    for origin in itertools.product(*starts):
        yield origin, values[tuple(slice(at, at + n) for at, n in zip(origin, chunk_shape, strict=True))]


def dcp_object(kind, **state):
    empty = torch_files.call("torch.distributed.checkpoint.metadata", kind)
    return torch_files.Code(empty + torch_files.code(state) + b"b")


def write_dcp(values, chunk_shape):
    """The chunks are listed last first."""
    data, chunks, places = bytearray(), [], {}
    for origin, chunk in reversed(list(chunks_of(values, chunk_shape))):
        stream = io.BytesIO()
        view = torch_files.view(torch_files.storage("0", chunk.size, "U8"), chunk.shape, dtype="U8")
        torch_files.write_zip(stream, view, {"0": chunk.tobytes()})
        chunks.append(dcp_object("ChunkStorageMetadata", offsets=origin, sizes=chunk.shape))
        places[dcp_object("MetadataIndex", fqn="w", offset=origin)] = dcp_object(
            "_StorageInfo", relative_path="__0_0.distcp", offset=len(data), length=len(stream.getvalue())
        )
        data += stream.getvalue()
    properties = dcp_object("TensorProperties", dtype=torch_files.name("torch", "uint8"))
    entry = dcp_object("TensorStorageMetadata", properties=properties, size=values.shape, chunks=chunks)
    metadata = dcp_object("Metadata", state_dict_metadata={"w": entry}, storage_data=places)
    write_files("input", {"__0_0.distcp": bytes(data), ".metadata": b"\x80\x02" + metadata + b"."})


def write_zarr(values, chunk_shape):
    description = {"chunks": chunk_shape, "dtype": "|u1", "order": "C", "shape": values.shape}
    files = {
        "w/" + ".".join(map(str, np.floor_divide(origin, chunk_shape))): chunk.tobytes()
        for origin, chunk in chunks_of(values, chunk_shape)
    }
    write_files("input", files | {"w/.zarray": json.dumps(description).encode()})


def random_values(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def assert_copied(values):
    assert safetensors_files.read("out.safetensors") == {"w": Tensor("U8", values.shape, values.tobytes())}


@pytest.mark.parametrize(("write", "reads_a_chunk"), [(write_dcp, 6), (write_zarr, 6)], ids=["dcp", "zarr"])
def test_narrow_chunks_are_not_read_again_for_every_few_rows(write, reads_a_chunk):
    n_chunks = 200
    values = random_values(64, 2048 * n_chunks)
    write(values, (64, 2048))
    calls = faults.count_calls("input", "convert", "input", "out.safetensors")
    assert calls["pread", 0] < reads_a_chunk * n_chunks
    assert_copied(values)


def test_a_damaged_narrow_chunk_is_found():
    values = random_values(64, 256 * 130)
    write_dcp(values, (64, 256))
    flip_bit("input/__0_0.distcp", 5000)
    qdist.refuses("convert", "input", "out.safetensors", saying=["'w'", "wrong crc"])


def test_a_worker_is_sent_only_the_chunks_of_its_part_of_a_long_row():
    n_chunks = 512
    values = random_values(n_chunks << 16)
    write_dcp(values, (1 << 16,))
    seen = storage.probe("convert", "input", "out.safetensors", ranks=2)
    assert seen[0]["message_bytes"] < 200 * n_chunks
    assert_copied(values)


@pytest.mark.parametrize("write", [write_dcp, write_zarr], ids=["dcp", "zarr"])
def test_a_stop_is_heeded_while_chunks_are_opened(write):
    write(random_values(300, 4), (1, 4))
    stop = faults.Fault("pread", "input", first=30, signal=signal.SIGUSR1)
    outcome = faults.run(stop, "convert", "input", "out.safetensors")
    assert outcome.result.status == qdist.STOPPED, outcome.result.transcript
    assert outcome.calls["pread", 0] < 60
