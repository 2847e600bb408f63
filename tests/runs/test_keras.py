""".keras files, as h5py and zipfile see them. interop/test_keras_loading.py uses Keras itself."""

import io
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import catalog, hdf5_files, qdist, safetensors_files
from support.tensors import Tensor, gaussian, random_bits

WEIGHTS = "model.weights.h5"
SIDE_FILES = {"metadata.json": b'{"keras_version": "3"}', "config.json": b"{}", "assets/words.txt": b"a\nb"}
TENSORS = {
    "layers/dense/vars/0": gaussian(40, 70, dtype="F32"),
    "layers/dense/vars/1": gaussian(70),
    "layers/unused/vars/0": gaussian(0, 3, dtype="F16"),
    "optimizer/vars/0": random_bits("I64"),
}


def write_keras(path, tensors=TENSORS, method=zipfile.ZIP_STORED, **extra_dataset):
    weights = io.BytesIO()
    hdf5_files.write(weights, tensors)
    with h5py.File(weights, "a") as file:
        file.create_group("vars").attrs["name"] = "sequential"
        if extra_dataset:
            file.create_dataset("extra", **extra_dataset)
    with zipfile.ZipFile(path, "w", method) as file:
        for name, content in (SIDE_FILES | {WEIGHTS: weights.getvalue()}).items():
            file.writestr(name, content)


def describe(path):
    """Reading a member checks its CRC."""
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    return members | {WEIGHTS: hdf5_files.describe(io.BytesIO(members[WEIGHTS]))}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_weights_are_read(method):
    swapped = np.arange(6, dtype=">f4")
    write_keras("in", method=method, data=swapped)
    assert "config.json" in qdist.succeeds("convert", "in", "out.safetensors").stderr
    assert safetensors_files.read("out.safetensors") == TENSORS | {"extra": Tensor.of(swapped)}


def test_everything_comes_back_from_an_archive():
    write_keras("in.keras", TENSORS | {"large": random_bits("U8", 3, catalog.SLICE_ELEMENTS + 1)})
    qdist.convert("in.keras", "out.qd", ranks=3)
    assert "left out" not in qdist.succeeds("restore", "out.qd", "back", ranks=3).stderr
    assert describe("back") == describe("in.keras")
    planned = qdist.convert("in.keras", "direct.keras", "--dry-run")["output_bytes"]
    qdist.convert("in.keras", "direct.keras")
    assert Path("direct.keras").read_bytes() == Path("back").read_bytes()
    assert planned == Path("back").stat().st_size


def test_the_weights_file_can_be_taken_out():
    write_keras("in.keras")
    qdist.convert("in.keras", "out.weights.h5")
    assert hdf5_files.describe("out.weights.h5") == describe("in.keras")[WEIGHTS]


@pytest.mark.parametrize(
    ("original", "cause"),
    [(TENSORS["layers/dense/vars/0"].data[:16], "CRC"), (b"keras_version", "CRC"), (b"\x89HDF", "HDF5")],
    ids=["weights", "metadata", "signature"],
)
def test_damage_is_caught(original, cause):
    write_keras("in.keras")
    Path("in.keras").write_bytes(Path("in.keras").read_bytes().replace(original, original[::-1]))
    qdist.refuses("convert", "in.keras", "out.qd", saying=["in.keras", cause])


def test_a_truncated_file_is_refused():
    write_keras("in.keras")
    Path("in.keras").write_bytes(Path("in.keras").read_bytes()[:5000])
    qdist.refuses("inspect", "in.keras", saying=["in.keras", "truncated"])


def test_a_chunked_dataset_is_refused():
    write_keras("in.keras", data=np.arange(8), chunks=(2,))
    qdist.refuses("inspect", "in.keras", saying=["in.keras", "'extra'", "unzip"])


def test_weights_without_a_config_make_no_keras_file():
    safetensors_files.write("in.safetensors", TENSORS)
    qdist.refuses("convert", "in.safetensors", "out.keras", saying=".weights.h5")
