"""The archive is what its documentation says, as seen by a reader that shares no code with qdist."""

from pathlib import Path

import numpy as np
import pytest

from support import catalog, hdf5_files, hf_folders, qdist, safetensors_files
from support.archive_reader import CHECKSUMS, MANIFEST, Archive, checksum
from support.tensors import BITS, WIDE_FLOATS, gaussian, random_bits, relative_error, small_model


@pytest.mark.parametrize("scheme", catalog.SCHEMES)
def test_values_errors_and_checksums(scheme):
    tensors = {dtype: gaussian(131, 257, dtype=dtype) for dtype in WIDE_FLOATS}
    tensors |= {f"width{width}": gaussian(4100 // width + 2, width) for width in (1, 33, 4544)}
    tensors |= {"kernel": gaussian(70, 9, 3, 3), "experts": gaussian(3, 50, 131)}
    tensors |= {"tall": gaussian(2200, 1001), "long": gaussian(1, catalog.SLICE_ELEMENTS + 77)}
    hf_folders.write("in", tensors)
    report = qdist.convert("in", "out.qd", "--scheme", scheme, ranks=2)

    archive = Archive("out.qd")
    assert {name: archive.tensor(name) for name in archive.tensors} == catalog.QD.read("out.qd")
    errors = {name: relative_error(archive.values(name), tensor.array) for name, tensor in tensors.items()}
    expected = pytest.approx(errors, rel=1e-3, abs=1e-7)
    assert {name: line["rel_error"] for name, line in archive.tensors.items()} == expected
    assert qdist.column(report, "rel_error") == expected
    assert archive.stored_checksums() == archive.computed_checksums(tensors)


def test_every_dtype_is_stored_as_its_bytes():
    tensors = {dtype: random_bits(dtype, 3, 4) for dtype in BITS}
    tensors |= {"scalar": random_bits("I32"), "empty": random_bits("F32", 0, 3)}
    tensors["several slices"] = random_bits("F6_E2M3", 4, catalog.SLICE_ELEMENTS // 2 + 1)
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "out.qd")
    archive = Archive("out.qd")
    assert {name: archive.tensor(name) for name in archive.tensors} == tensors
    assert archive.stored_checksums() == archive.computed_checksums(tensors)


def test_the_members_and_the_first_line():
    hf_folders.write("in", small_model() | {"large": gaussian(1024, 1024)})
    qdist.convert("in", "out.qd", "--scheme", "int8", "--rule", "embed.*=fp8")
    archive = Archive("out.qd")
    assert list(archive.members)[:3] == ["weights.h5", MANIFEST, CHECKSUMS]
    assert archive.members["weights.h5"].offset_data == 4096
    assert archive.member("weights.h5").startswith(b"\x89HDF\r\n\x1a\n")
    assert {(member.mtime, member.uid, member.uname) for member in archive.members.values()} == {(0, 0, "")}
    assert archive.files.items() >= hf_folders.SIDE_FILES.items()
    expected = {"format": "qdist", "version": 2, "source_format": "hf", "tensors": len(archive.tensors)}
    assert archive.header.items() >= expected.items()
    assert [word for word in ("int8", "embed.*", "fp8") if word not in str(archive.header["recipe"])] == []
    assert archive.tensors["large"]["parts"][0]["offset"] % 4096 == 0


def test_tied_names_share_one_line():
    hdf5_files.write("in.h5", {"a": gaussian(64, 64)}, tied={"b": "a", "c": "a"})
    qdist.convert("in.h5", "out.qd")
    assert {name: line["tied"] for name, line in Archive("out.qd").tensors.items()} == {"a": ["b", "c"]}


def rewrite_manifest(path, old, new):
    """Replaces text by text of the same length, and mends the checksums that are read on opening."""
    archive = Archive(path)
    manifest = archive.member(MANIFEST).replace(old.encode(), new.encode(), 1)
    assert len(old) == len(new)
    assert manifest != archive.member(MANIFEST)
    words = archive.stored_checksums()
    words[-3] = checksum(manifest)
    words[-1] = checksum(np.array(words[:-1], "<u8").tobytes())
    with Path(path).open("r+b") as file:
        for name, content in [(MANIFEST, manifest), (CHECKSUMS, np.array(words, "<u8").tobytes())]:
            file.seek(archive.members[name].offset_data)
            file.write(content)


@pytest.mark.parametrize(
    ("old", "new", "saying"),
    [
        ('"version":2', '"version":9', ["version", "9"]),
        ('"scheme":"int8","rel', '"scheme":"nf44","rel', "nf44"),
        ('"tokenizer.model"', '"../escaped.file"', "../escaped.file"),
        ('"tokenizer.model"', '"a/../../escaped"', "a/../../escaped"),
        ('"shape":[96,160]', '"shape":[99,160]', "embed.weight"),
        ('"view":[96,160]', '"view":[96,999]', "embed.weight"),
        ('"slice":[96,160]', '"slice":[0, 160]', "embed.weight"),
        ('"dtype":"I8"', '"dtype":"U8"', "embed.weight"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(old, new, saying):
    hf_folders.write("in", small_model())
    qdist.convert("in", "out.qd", "--rule", "embed.*=int8")
    rewrite_manifest("out.qd", old, new)
    qdist.refuses("restore", "out.qd", "back", saying=saying)
