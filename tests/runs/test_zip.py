"""The zip container, seen through npz files."""

import io
import os
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import qdist, safetensors_files
from support.tensors import Tensor, gaussian

ARRAYS = {"a": np.arange(500), "b": np.ones((3, 3), np.float32)}


class Unseekable(io.BytesIO):
    """Makes zipfile put sizes and CRCs in descriptors after the data."""

    def seek(self, *_):
        raise OSError


def zipped(stream=None, method=zipfile.ZIP_STORED, comment=b""):
    stream = stream or io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as file:
        file.comment = comment
        for name, array in ARRAYS.items():
            with file.open(f"{name}.npy", "w") as member:
                np.save(member, array)
        file.writestr("folder/", b"")
    return stream.getvalue()


def with_first_entry(offset, layout, *values):
    content = bytearray(zipped())
    struct.pack_into(layout, content, content.index(b"PK\1\2") + offset, *values)
    return bytes(content)


def assert_holds_the_arrays(path):
    qdist.convert(path, "out.safetensors")
    assert safetensors_files.read("out.safetensors") == {name: Tensor.of(a) for name, a in ARRAYS.items()}


GOOD_ZIPS = {
    "descriptors": zipped(Unseekable(), zipfile.ZIP_DEFLATED),
    "a comment that imitates the end": zipped(comment=b"x" * 60000 + b"PK\5\6" + bytes(30)),
    "padding": zipped() + bytes(5000),
}


@pytest.mark.parametrize("variant", GOOD_ZIPS)
def test_a_variant_is_read(variant):
    Path("in").write_bytes(GOOD_ZIPS[variant])
    assert_holds_the_arrays("in")


def test_zip64_fields_are_read(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    with zipfile.ZipFile("in", "w") as file:
        for name, array in ARRAYS.items():
            with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    assert b"PK\6\6" in Path("in").read_bytes()
    assert_holds_the_arrays("in")


BAD_ZIPS = {
    "another name": with_first_entry(46, "c", b"c"),
    "truncated": zipped()[:-30],
    "'a.npy' is compressed with bzip2": zipped(method=zipfile.ZIP_BZIP2),
    "'a.npy' is encrypted": with_first_entry(8, "<H", 1),
    "'a.npy' does not fit": with_first_entry(20, "<II", 1 << 30, 1 << 30),
    "'a.npy' claims": with_first_entry(24, "<I", 1 << 30),
    "'a.npy' is not where": with_first_entry(42, "<I", 7),
    "malformed": with_first_entry(28, "<H", 60000),
    "two members named 'a.npy'": zipped().replace(b"b.npy", b"a.npy"),
}


@pytest.mark.parametrize("cause", BAD_ZIPS)
def test_a_bad_zip_is_refused(cause):
    Path("in.npz").write_bytes(BAD_ZIPS[cause])
    qdist.refuses("inspect", "in.npz", saying=["in.npz", cause])


def test_the_output_is_aligned_and_the_same_on_any_number_of_ranks():
    tensors = {"n" * length: gaussian(length, 3, dtype="F32") for length in range(1, 70)}
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "one.npz")
    qdist.convert("in.safetensors", "three.npz", ranks=3)
    content = Path("one.npz").read_bytes()
    assert content == Path("three.npz").read_bytes()
    assert all(content.index(tensor.data) % 64 == 0 for tensor in tensors.values())
    assert zipfile.ZipFile("one.npz").testzip() is None


def test_more_than_65535_members_are_written_and_read():
    tensors = {str(i): Tensor("I32", [], struct.pack("<i", i)) for i in range(66000)}
    safetensors_files.write("in.safetensors", tensors)
    qdist.succeeds("convert", "in.safetensors", "out.npz")
    loaded = np.load("out.npz")
    assert (len(loaded), loaded["65999"]) == (66000, 65999)
    qdist.succeeds("convert", "out.npz", "back.safetensors")
    assert safetensors_files.read("back.safetensors") == tensors


@pytest.mark.skipif(os.environ.get("QDIST_HUGE_FILES") != "1", reason="writes 4.3 GB; set QDIST_HUGE_FILES=1")
def test_sizes_and_offsets_past_4_gib_are_written_and_read():
    n_bytes = (1 << 32) + 5
    header = {
        "large": {"dtype": "U8", "shape": [n_bytes], "data_offsets": [3, 3 + n_bytes]},
        "late": {"dtype": "U8", "shape": [3], "data_offsets": [3 + n_bytes, 6 + n_bytes]},
        "early": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
    }
    start = safetensors_files.write_raw("in.safetensors", header, b"abc")
    with Path("in.safetensors").open("r+b") as file:
        file.seek(start + n_bytes)
        file.write(b"endxyz")
    qdist.convert("in.safetensors", "out.npz", ranks=2)
    with zipfile.ZipFile("out.npz") as file:
        assert file.getinfo("late.npy").header_offset > n_bytes
        assert file.testzip() is None
    assert qdist.column(qdist.inspect("out.npz"), "shape")["large"] == [n_bytes]
    qdist.convert("out.npz", "late.npy", "--include", "late")
    assert np.load("late.npy").tobytes() == b"xyz"
    Path("out.npz").unlink()
