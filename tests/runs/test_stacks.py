"""An archive of very many tensors stacks them, and h5py finds each through the index."""

import json
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import faults, hdf5_files, qdist, safetensors_files
from support.archive_reader import Archive
from support.faults import Fault
from support.folders import snapshot
from support.tensors import gaussian, random_bits

MOST_UNSTACKED = 4096
RECIPE = ["--rule", "*.up=int8", "--rule", "*.down=int4:asym:group=32"]

ODD_ONES = {
    "index": gaussian(3, dtype="F32"),
    "stacks/0": gaussian(3, dtype="F32", seed=1),
    'a "naïve"\n\\name': gaussian(2, 5, dtype="F16"),
    "scalar": random_bits("I32"),
    "other scalar": random_bits("I32", seed=1),
    "empty": random_bits("F32", 0, 3),
    "packed": random_bits("F4", 3, 4),
    "other packed": random_bits("F4", 3, 4, seed=1),
    "many axes": random_bits("I16", 2, 3, *[1] * 30),
    "large.up": gaussian(2100, 1024),
    "other large.up": gaussian(2100, 1024, seed=1),
}


def experts(n_tensors):
    kinds = [("up", (3, 64)), ("down", (2, 64)), ("bias", (3,))]
    return {
        f"experts.{i // 3}.{kinds[i % 3][0]}": gaussian(*kinds[i % 3][1], dtype="F32", seed=i)
        for i in range(n_tensors)
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("stacks") / "in.safetensors"
    tensors = experts(MOST_UNSTACKED) | ODD_ONES
    safetensors_files.write(path, tensors)
    qdist.convert(path, path.with_suffix(".qd"), *RECIPE, ranks=3)
    return path, tensors


def test_h5py_finds_every_tensor(source):
    path, tensors = source
    archive = Archive(path.with_suffix(".qd"))
    assert archive.stored_checksums() == archive.computed_checksums(tensors)
    with h5py.File(archive.path) as file:
        index = json.loads(file["index"][:].tobytes())
        stacks = {f"stacks/{number}": stack for number, stack in file["stacks"].items()}
        assert len(stacks) == 9
        rows = {
            path: {part: data[:] for part, data in stack.items()}
            if isinstance(stack, h5py.Group)
            else {"values": stack[:]}
            for path, stack in stacks.items()
        }
        attributes = {path: dict(stack.attrs) for path, stack in stacks.items()}
    assert list(index) == list(archive.tensors)
    for name, (path, row) in index.items():
        line, said = archive.tensors[name], attributes[path]
        assert [said["scheme"], said["dtype"], list(said["shape"])] == [
            line["scheme"],
            line["dtype"],
            line["shape"],
        ]
        for part in line["parts"]:
            found, stored = rows[path][part["name"]][row], archive.stored(part)
            assert found.tobytes() == (
                stored.array.astype("f4").tobytes() if stored.dtype == "BF16" else stored.data
            )
    path, row = index["experts.7.up"]
    assert np.array_equal(
        rows[path]["codes"][row] * rows[path]["scales"][row], archive.values("experts.7.up")
    )


def test_it_has_the_same_bytes_after_a_stop_and_on_one_rank(source):
    path, _ = source
    command = ["convert", path, "out.qd", *RECIPE]
    stop = Fault("pread", "in.safetensors", first=2000, signal=signal.SIGUSR1)
    assert faults.run(stop, *command).result.status == qdist.STOPPED
    assert qdist.convert(*command[1:], "--resume")["resumed_slices"] > 1000
    assert Path("out.qd").read_bytes() == path.with_suffix(".qd").read_bytes()
    assert qdist.convert(*command[1:], "--resume")["was_complete"]


def test_small_tensors_are_written_together(source):
    calls = faults.count_calls("partial/new", "convert", source[0], "out.qd", *RECIPE)
    assert calls["pwrite", 0] < MOST_UNSTACKED / 10


def test_h5py_may_open_it_for_writing(source):
    shutil.copy(source[0].with_suffix(".qd"), "opened.qd")
    before = snapshot("opened.qd")
    h5py.File("opened.qd", "r+").close()
    assert snapshot("opened.qd") == before


def test_tied_names_share_a_row_and_one_tensor_fewer_is_not_stacked():
    tensors = {f"w{i}": gaussian(2, dtype="F32", seed=i) for i in range(2)}
    hdf5_files.write("in.h5", tensors, tied={f"t{i}": f"w{i % 2}" for i in range(MOST_UNSTACKED - 1)})
    qdist.convert("in.h5", "stacked.qd")
    qdist.convert("in.h5", "plain.qd", "--exclude", "t0")
    with h5py.File("stacked.qd") as stacked, h5py.File("plain.qd") as plain:
        path, row = json.loads(stacked["index"][:].tobytes())["t7"]
        assert stacked[path][row].tobytes() == plain["t7"][:].tobytes() == tensors["w1"].data
