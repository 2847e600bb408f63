"""An Open MPI without ROMIO, imitated by a folder that links every other component."""

import errno
import os
import re
import shutil
import subprocess
from pathlib import Path

import h5py
import pytest

from support import faults, hdf5_files, qdist, safetensors_files, storage
from support.faults import Fault
from support.tensors import random_bits

TENSORS = {f"w{i}": random_bits("U8", 1025, 2047, seed=i) for i in range(4)}


@pytest.fixture(scope="module")
def components(tmp_path_factory):
    has_open_mpi = shutil.which("ompi_info") and not qdist.IS_HYDRA
    said = subprocess.check_output(["ompi_info", "--path", "pkglibdir"], text=True) if has_open_mpi else ""
    libraries = [path for folder in re.findall(r": (/.*)", said) for path in Path(folder).glob("mca_*.so")]
    if not any("romio" in path.name for path in libraries):
        pytest.skip("this MPI has no ROMIO component to leave out")
    folder = tmp_path_factory.mktemp("components")
    for path in libraries:
        if "romio" not in path.name:
            (folder / path.name).symlink_to(path)
    return folder


@pytest.fixture(autouse=True)
def expected(components, in_an_empty_folder, monkeypatch):
    """The archive that ROMIO writes."""
    safetensors_files.write("in.safetensors", TENSORS)
    qdist.convert("in.safetensors", "romio.qd")
    monkeypatch.setenv("OMPI_MCA_mca_base_component_path", str(components))
    return Path("romio.qd").read_bytes()


@pytest.mark.parametrize(("layer", "ranks"), [(None, None), ("^ompio", 2), ("romio321", None), ("ompio", 3)])
def test_archives_are_written_whichever_layer_was_asked_for(expected, layer, ranks):
    qdist.convert("in.safetensors", "out.qd", ranks=ranks, env={"OMPI_MCA_io": layer} if layer else None)
    assert Path("out.qd").read_bytes() == expected


def test_hdf5_files_are_written_with_hints_and_read():
    name = "o" * 230 + ".h5"
    qdist.convert("in.safetensors", name, "--io-hint", "striping_unit=64KiB", ranks=2)
    assert hdf5_files.read(name) == TENSORS
    qdist.convert(name, "back", "--to", "hf", "--io-hint", "striping_unit=64KiB", ranks=2)
    assert safetensors_files.read("back/model.safetensors") == TENSORS
    assert [path.name for path in Path("back").iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("chunks", [None, (256, 2047)], ids=["contiguous", "chunked"])
def test_a_failed_read_is_not_taken_for_zeros(chunks):
    with h5py.File("in.h5", "w") as file:
        for name, tensor in TENSORS.items():
            file.create_dataset(name, data=tensor.array, chunks=chunks)
    # A worker's first reads of a chunked file are of its metadata.
    first = faults.count_calls("in.h5", "convert", "in.h5", "counted.qd", ranks=2)["pread", 1] // 2 + 1
    fault = Fault("pread", "in.h5", rank=1, first=min(first, 14), errno=errno.EIO)
    outcome = faults.run(fault, "convert", "in.h5", "out.qd", ranks=2)
    qdist.assert_failed(outcome.result, ["in.h5", os.strerror(errno.EIO)])
    assert not Path("out.qd").exists()


def test_a_failed_read_does_not_confirm_an_output_of_zeros():
    with h5py.File("zeros.h5", "w") as file:
        for name in TENSORS:
            file.create_dataset(name, (1024, 2048), "u1")
    qdist.convert("zeros.h5", "out.h5")
    fault = Fault("pread", "out.h5", rank=1, first=5, errno=errno.EIO)
    outcome = faults.run(fault, "convert", "zeros.h5", "out.h5", "--resume", ranks=2)
    qdist.assert_failed(outcome.result, ["out.h5", os.strerror(errno.EIO)])


@pytest.mark.parametrize(
    ("call", "rank", "first", "error"),
    [("pwrite", 1, 1, errno.ENOSPC), ("pwrite", 1, 2, errno.EIO), ("pread", 1, 1, errno.EIO)],
)
def test_a_failed_call_on_the_output_is_reported(call, rank, first, error):
    fault = Fault(call, "qdist-partial/new", rank, first, errno=error)
    outcome = faults.run(fault, "convert", "in.safetensors", "out.qd", ranks=2)
    qdist.assert_failed(outcome.result, ["out.qd", os.strerror(error)])
    assert not Path("out.qd").exists()


def test_a_rank_that_fails_inside_the_collective_open_ends_the_job():
    """OMPIO then hangs, so this is the watchdog's work. A rank's first open is qdist's own."""
    fault = Fault("open", "qdist-partial/new", rank=1, first=2, errno=errno.ESTALE)
    outcome = faults.run(fault, "convert", "in.safetensors", "out.qd", ranks=2)
    qdist.assert_failed(outcome.result, ["out.qd", "the ranks cannot open", os.strerror(errno.ESTALE)])
    assert "MPI_ABORT" not in outcome.result.stderr
    assert not Path("out.qd").exists()


def test_ranges_are_locked_on_nfs(expected):
    with storage.mocked("nfs") as (env, events):
        qdist.convert("in.safetensors", "out.qd", ranks=3, env=env)
    assert Path("out.qd").read_bytes() == expected
    assert {write.kind for write in storage.writes(events) if write.rank != 0} == {"locked-write"}
