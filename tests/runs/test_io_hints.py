"""--io-hint, and the stripes that striping_unit names."""

import errno
import itertools
import os
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import faults, hf_folders, qdist, safetensors_files, storage
from support.folders import snapshot
from support.tensors import gaussian

STRIPE_BYTES = 1 << 16
STRIPES = ("--io-hint", "striping_unit=64K")
TENSORS = {
    "a.norm": gaussian(100),
    "a.weight": gaussian(600, 1000, seed=1),
    "b.weight": gaussian(100, 700, seed=2),
    "c/weight": gaussian(70000, 16, seed=3),
}


@pytest.fixture(autouse=True)
def source(in_an_empty_folder):
    safetensors_files.write("in.safetensors", TENSORS)


def test_hints_reach_the_creation_and_every_ranks_open():
    hints = [
        "striping_factor=2",
        "striping_unit=1MiB",
        "romio_ds_write=disable",
        "own=a=b",
        "striping_factor=8",
    ]
    options = [f"--io-hint={hint}" for hint in hints]
    expected = {"striping_unit": "1048576", "striping_factor": "8", "romio_ds_write": "disable", "own": "a=b"}
    first, second = storage.probe("convert", "in.safetensors", "out.h5", *options, ranks=2)
    assert first["file_opens"] == [
        {"creates": True, "hints": expected},
        {"creates": False, "hints": expected},
    ]
    assert second["file_opens"] == first["file_opens"][1:]


def test_every_file_of_a_folder_is_created_with_them_and_has_the_same_bytes():
    hf_folders.write("in", TENSORS, side_files={"config.json": b"{}", "nfs:notes": b"1", "a:b/c": b"2"})
    qdist.convert("in", "plain", "--to", "hf")
    (seen,) = storage.probe("convert", "in", "ufs:out", "--to", "hf", *STRIPES, ranks=1)
    files = sorted(path.relative_to("plain") for path in Path("plain").rglob("*") if path.is_file())
    assert seen["file_opens"] == [{"creates": True, "hints": {"striping_unit": "65536"}}] * len(files)
    assert {path.name for path in Path("ufs:out").iterdir()} == {
        path.name for path in Path("plain").iterdir()
    }
    for file in files:
        hinted, plain = "ufs:out" / file, "plain" / file
        assert (hinted.read_bytes(), hinted.stat().st_mode) == (plain.read_bytes(), plain.stat().st_mode)


def test_other_hints_leave_an_archives_bytes_alone():
    qdist.convert("in.safetensors", "plain.qd")
    qdist.convert(
        "in.safetensors", "out.qd", "--io-hint=striping_factor=-1", "--io-hint=cb_nodes=many", ranks=2
    )
    assert Path("out.qd").read_bytes() == Path("plain.qd").read_bytes()


def placements(path):
    names = []
    with h5py.File(path) as file:
        file.visit(names.append)
        datasets = [file[name].id for name in names if isinstance(file[name], h5py.Dataset)]
        return [(dataset.get_offset(), dataset.get_storage_size()) for dataset in datasets]


@pytest.mark.parametrize(("output", "scheme"), [("out.qd", "int8"), ("out.qd", "none"), ("out.h5", "none")])
def test_large_datasets_start_on_stripes(output, scheme):
    command = ["in.safetensors", output, "--scheme", scheme, "--force"]
    qdist.convert(*command)
    qdist.convert(output, "plain.safetensors")
    predicted = qdist.convert(*command, *STRIPES, "--dry-run")["output_bytes"]
    qdist.convert(*command, *STRIPES)
    alone = Path(output).read_bytes()
    qdist.convert(*command, *STRIPES, ranks=3)
    assert Path(output).read_bytes() == alone
    assert len(alone) == predicted

    datasets = placements(output)
    large = [offset for offset, n_bytes in datasets if n_bytes >= 4 * STRIPE_BYTES]
    assert len(large) >= 2
    assert all(offset % STRIPE_BYTES == 0 for offset in large)
    assert all(offset % 4096 == 0 for offset, n_bytes in datasets if n_bytes >= 1 << 16)
    qdist.convert(output, "striped.safetensors")
    assert safetensors_files.read("striped.safetensors") == safetensors_files.read("plain.safetensors")
    if output == "out.qd":
        qdist.verify(output, "--against", "in.safetensors")


def test_stripes_keep_an_hdf5_files_links_and_attributes():
    values = np.arange(100_000, dtype=np.float32)
    with h5py.File("in.h5", "w") as file:
        file["g/large"], file["g/small"] = values, values[:5]
        file["tied_large"], file["tied_small"] = file["g/large"], file["g/small"]
        file["g"].attrs["a"], file["g/large"].attrs["b"] = 1, 2
    qdist.convert("in.h5", "out.h5", *STRIPES, ranks=2)
    with h5py.File("out.h5") as file:
        assert (file["tied_large"], file["tied_small"]) == (file["g/large"], file["g/small"])
        assert (file["g"].attrs["a"], file["g/large"].attrs["b"]) == (1, 2)
        assert np.array_equal(file["g/large"], values)
        assert file["g/large"].id.get_offset() % STRIPE_BYTES == 0


def test_ranks_take_over_from_each_other_on_stripe_boundaries():
    """A slice is 1.75 MiB here, so every fourth ends on a stripe. The last runs are shared evenly."""
    n_rows, n_columns = 128 * 48, 14336
    entry = {"dtype": "U8", "shape": [n_rows, n_columns], "data_offsets": [0, n_rows * n_columns]}
    os.truncate(
        "in.safetensors", safetensors_files.write_raw("in.safetensors", {"w": entry}) + n_rows * n_columns
    )
    with storage.mocked() as (env, events):
        qdist.convert("in.safetensors", "out.h5", "--io-hint", "striping_unit=1M", ranks=3, env=env)
    writes = sorted((e.offset, e.rank) for e in storage.writes(events) if 1 << 20 <= e.offset < 40 << 20)
    takeovers = [offset for (_, before), (offset, rank) in itertools.pairwise(writes) if rank != before]
    assert len(takeovers) >= 3
    assert all(offset % (1 << 20) == 0 for offset in takeovers)


def test_resuming_takes_the_same_stripe():
    safetensors_files.write("in.safetensors", {f"w{i}": gaussian(1024, 2048) for i in range(3)})
    qdist.convert("in.safetensors", "whole.qd", *STRIPES)
    command = ["convert", "in.safetensors", "out.qd", "--resume"]
    stop = faults.Fault("pwrite", "qdist-partial/new", first=3, signal=signal.SIGUSR1)
    assert faults.run(stop, *command, *STRIPES).result.status == qdist.STOPPED
    qdist.refuses(*command, saying="striping_unit")
    assert qdist.convert(*command[1:], *STRIPES, ranks=2)["resumed_slices"] > 0
    assert qdist.convert(*command[1:], *STRIPES)["was_complete"]
    assert Path("out.qd").read_bytes() == Path("whole.qd").read_bytes()


def test_a_failure_to_create_names_its_cause():
    before = snapshot(".")
    fault = faults.Fault("open", "/new", persists=True, errno=errno.EDQUOT)
    outcome = faults.run(fault, "convert", "in.safetensors", "out.qd", *STRIPES, ranks=2)
    qdist.assert_failed(outcome.result, ["out.qd", "quota"])
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("hint", "saying"),
    [
        *((hint, "KEY=VALUE") for hint in ["", "cb_nodes", "=1", "cb_nodes=", "striping_unit = 4M"]),
        ("k" * 300 + "=1", "keys of up to"),
        ("k=" + "1" * 2000, "values of up to"),
        ("striping_unit=wide", "not a size"),
        ("striping_unit=4MB", "4MiB"),
        ("striping_unit=2G", "1GiB"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_hints(hint, saying):
    qdist.refuses(
        "convert", "in.safetensors", "out.qd", "--io-hint", hint, saying=saying, status=qdist.WRONG_USAGE
    )
