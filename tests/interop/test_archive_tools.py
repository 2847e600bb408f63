"""An archive is a tar to GNU tar, and an HDF5 file to h5py and HDF5's own tools."""

import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import hdf5_files, hf_folders, qdist
from support.archive_reader import Archive
from support.folders import file_names, snapshot
from support.tensors import small_model

SIDE_FILES = hf_folders.SIDE_FILES | {f"{'long' * 40}/modèle {'name' * 30}.txt": b"beyond ustar"}


@pytest.fixture(autouse=True)
def archive(in_an_empty_folder):
    hf_folders.write("in", small_model(), side_files=SIDE_FILES)
    qdist.convert("in", "model.qd", "--rule", "embed.*=int8")
    return Archive("model.qd")


def tool(*command):
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=qdist.TIMEOUT_SECONDS, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def extract():
    Path("out").mkdir()
    tool("tar", "--extract", "--file", "model.qd", "--directory", "out", "--warning=no-timestamp")


def test_tar_extracts_every_member(archive):
    extract()
    assert file_names("out") == archive.members.keys()
    assert {name: Path("out/files", name).read_bytes() for name in SIDE_FILES} == SIDE_FILES


def test_h5py_reads_the_archive_and_the_extracted_weights():
    extract()
    before = snapshot("model.qd")
    for path in ("model.qd", "out/weights.h5"):
        tensors = hdf5_files.read(path)
        for name in ("layers.0.mlp.weight", "lm_head.weight", "steps"):
            assert tensors[name] == small_model()[name]
    assert snapshot("model.qd") == before


def test_h5py_alone_can_decode_a_quantized_tensor(archive):
    with h5py.File("model.qd", "r") as file:
        group = file["embed.weight"]
        assert (group.attrs["scheme"], group.attrs["dtype"]) == ("int8", "BF16")
        assert group.attrs["shape"].tolist() == [96, 160]
        values = group["codes"][...] * group["scales"][...].astype(np.float32)
    assert np.array_equal(values, archive.values("embed.weight"))


def test_h5ls_lists_every_tensor():
    listing = tool("h5ls", "--recursive", "model.qd")
    assert [name for name in small_model() if f"/{name}" not in listing] == []


@pytest.mark.parametrize("path", ["model.qd", "plain.h5"])
def test_h5dump_writes_a_tensors_bytes(path):
    qdist.convert("in", "plain.h5")
    tool("h5dump", "--dataset", "/lm_head.weight", "--binary=LE", "--output=dump.bin", path)
    assert Path("dump.bin").read_bytes() == small_model()["lm_head.weight"].data
