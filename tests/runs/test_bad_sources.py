"""Damaged or incomplete sources are refused before any work starts."""

import bz2
import lzma
import os
import struct
from pathlib import Path

import pytest

from support import faults, hf_folders, qdist, safetensors_files
from support.hf_folders import INDEX, shard_name
from support.tensors import gaussian, small_model

LFS_PLACEHOLDER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n"
LAST_SHARD = Path("in", shard_name(2, 2))


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


ENTRY_TEXT = b'{"dtype":"U8","shape":[4],"data_offsets":[%d,%d]}'

# Each comes with 8 bytes of data.
BAD_HEADERS = {
    "shape against size": ({"odd": entry(shape=[3])}, "odd"),
    "overlap": ({"a": entry(), "odd": entry(shape=[1], offsets=[4, 8])}, ["odd", "overlap"]),
    "gap": ({"odd": entry(shape=[1], offsets=[4, 8])}, "odd"),
    "trailing bytes": ({"a": entry(shape=[1], offsets=[0, 4])}, "bytes"),
    "past the end": ({"odd": entry(shape=[4], offsets=[0, 16])}, "truncated"),
    "reversed offsets": ({"odd": entry(offsets=[8, 0])}, "odd"),
    "negative offset": ({"odd": entry(offsets=[-8, 0])}, "odd"),
    "one offset": ({"odd": entry(offsets=[8])}, "odd"),
    "negative extent": ({"odd": entry(shape=[-1, -2])}, "odd"),
    "fractional extent": ({"odd": entry(shape=[2.5])}, "odd"),
    "shape of text": ({"odd": entry(shape="2")}, "odd"),
    "product wraps to the size": ({"odd": entry(shape=[2**63 + 1, 2])}, "odd"),
    "extent past 64 bits": ({"odd": entry(shape=[2**64 + 2])}, "odd"),
    "33 axes": ({"odd": entry(shape=[1] * 32 + [2])}, ["odd", "32"]),
    "half a byte": ({"odd": entry("F4", [15])}, "odd"),
    "unknown dtype": ({"odd": entry("F128")}, ["odd", "F128"]),
    "no dtype": ({"odd": {"shape": [2], "data_offsets": [0, 8]}}, ["odd", "dtype"]),
    "null entry": ({"a": entry(), "odd": None}, "odd"),
    "metadata not text": ({"__metadata__": {"step": 1}, "a": entry()}, "metadata"),
    "long name": ({"n" * 4097: entry()}, "4096|4,096"),
    "NUL in a name": ({"a\0b": entry()}, "NUL"),
    "name not UTF-8": (b'{"\xff":' + ENTRY_TEXT.replace(b"[4]", b"[8]") % (0, 8) + b"}", "UTF-8"),
    "repeated name": (b'{"odd":' + ENTRY_TEXT % (0, 4) + b',"odd":' + ENTRY_TEXT % (4, 8) + b"}", "odd"),
    "unfinished JSON": (b'{"a":{"dtype":"F32"', "JSON|header"),
    "text after the JSON": (b'{"a":' + ENTRY_TEXT.replace(b"[4]", b"[8]") % (0, 8) + b"}x", "JSON|header"),
    "deep JSON": (b'{"a":' + b"[" * 100_000, "JSON|header"),
}


@pytest.mark.parametrize(("header", "saying"), BAD_HEADERS.values(), ids=BAD_HEADERS)
def test_a_header_that_contradicts_itself_or_the_file(header, saying):
    safetensors_files.write_raw("in.safetensors", header, bytes(8))
    assert "in.safetensors" in qdist.refuses("inspect", "in.safetensors", saying=saying).error


@pytest.mark.parametrize(
    ("content", "saying"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(b"abc", "format|checkpoint", id="three bytes"),
        pytest.param(b"<!DOCTYPE html><html>Sign in</html>", "format|checkpoint", id="web page"),
        pytest.param(lzma.compress(b"weights"), "with xz", id="xz"),
        pytest.param(bz2.compress(b"weights"), "with bzip2", id="bzip2"),
        pytest.param(LFS_PLACEHOLDER.encode(), "Git LFS", id="placeholder"),
        pytest.param(struct.pack("<Q", 4000) + b'{"a":{"dtype"', "truncated", id="cut in the header"),
        pytest.param(struct.pack("<Q", 2**64 - 1) + b'{"a":{}}', "format|header", id="absurd length"),
    ],
)
def test_a_file_that_is_no_checkpoint(content, saying):
    Path("in.safetensors").write_bytes(content)
    qdist.refuses("convert", "in.safetensors", "out.qd", saying=["in.safetensors", saying])


def test_a_header_past_the_formats_limit():
    Path("in.safetensors").write_bytes(struct.pack("<Q", 100_000_008) + b"{")
    os.truncate("in.safetensors", 100_000_016)
    qdist.assert_failed(qdist.run("inspect", "in.safetensors"), "100")


@pytest.mark.parametrize(
    ("make", "saying"),
    [
        (lambda _: None, "no such file"),
        (os.mkdir, "no checkpoint"),
        (os.mkfifo, "file"),
        (lambda path: Path(path, "snapshots").mkdir(parents=True), "snapshots/"),
    ],
    ids=["nothing", "empty folder", "pipe", "hub cache"],
)
def test_a_path_that_holds_no_checkpoint(make, saying):
    make("source")
    qdist.refuses("convert", "source", "out.qd", saying=["source", saying])


def truncate_shard():
    os.truncate(LAST_SHARD, LAST_SHARD.stat().st_size - 1)


def break_link_to_shard():
    LAST_SHARD.unlink()
    LAST_SHARD.symlink_to("../blobs/gone")


def map_in_index(name, shard):
    hf_folders.write_index("in", hf_folders.read_index("in")["weight_map"] | {name: shard})


BAD_FOLDERS = {
    "truncated shard": (truncate_shard, [LAST_SHARD.name, "truncated"]),
    "missing shard": (LAST_SHARD.unlink, [LAST_SHARD.name, "no such file|missing"]),
    "dangling shard": (break_link_to_shard, [LAST_SHARD.name, "no such file|missing"]),
    "placeholder shard": (lambda: LAST_SHARD.write_text(LFS_PLACEHOLDER), [LAST_SHARD.name, "Git LFS"]),
    "tensor in no shard": (lambda: map_in_index("ghost", LAST_SHARD.name), "ghost"),
    "shard is a number": (lambda: map_in_index("steps", 2), INDEX),
    "cut index": (lambda: os.truncate(Path("in", INDEX), 100), INDEX),
    "index in UTF-16": (lambda: Path("in", INDEX).write_text("{}", "utf-16"), [INDEX, "UTF-16"]),
    "index without a map": (lambda: Path("in", INDEX).write_text("{}"), [INDEX, "weight_map"]),
    "shards without an index": (Path("in", INDEX).unlink, "index"),
}


@pytest.mark.parametrize(("damage", "saying"), BAD_FOLDERS.values(), ids=BAD_FOLDERS)
def test_a_damaged_folder(damage, saying):
    hf_folders.write("in", small_model())
    damage()
    Path("out.qd").write_text("older")
    qdist.refuses("convert", "in", "out.qd", "--force", saying=saying, ranks=3)


def test_the_last_shard_is_checked_before_anything_is_written():
    hf_folders.write("in", small_model())
    truncate_shard()
    outcome = faults.run(faults.Fault("pwrite", "qdist-partial"), "convert", "in", "out.qd")
    qdist.assert_failed(outcome.result, "truncated")
    assert not outcome.fired


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_index_cannot_lead_out_of_its_folder(is_absolute):
    safetensors_files.write("outside.safetensors", {"w": gaussian(3)})
    Path("in").mkdir()
    hf_folders.write_index(
        "in", {"w": str(Path("outside.safetensors").resolve()) if is_absolute else "../outside.safetensors"}
    )
    qdist.refuses("convert", "in", "out.qd", saying=["outside.safetensors", "folder"])
