"""Tensors past 2^31 elements or bytes, and thousands of tensors."""

import json
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

from support import catalog, qdist, safetensors_files, storage
from support.tensors import BITS, NUMPY_TYPES, gaussian, random_bits, relative_error

PEAK_MEMORY_BYTES = 96 << 20
N_COLUMNS = 4096


def write_sparse(path, n_rows, last_row):
    """One tensor, all holes but for its last row."""
    n_bytes = n_rows * len(last_row.data)
    entry = {"dtype": last_row.dtype, "shape": [n_rows, N_COLUMNS], "data_offsets": [0, n_bytes]}
    start = safetensors_files.write_raw(path, {"huge": entry})
    with Path(path).open("r+b") as file:
        file.seek(start + n_bytes - len(last_row.data))
        file.write(last_row.data)


def read_last_two_rows(path, n_rows, dtype):
    header, start = safetensors_files.read_header(path)
    assert (header["huge"]["dtype"], header["huge"]["shape"]) == (dtype, [n_rows, N_COLUMNS])
    offset = start + (n_rows - 2) * N_COLUMNS * BITS[dtype] // 8
    return np.fromfile(path, NUMPY_TYPES[dtype], offset=offset).reshape(2, N_COLUMNS)


def assert_little_memory(*reports):
    if not qdist.IS_SANITIZED:
        assert max(report["peak_memory_bytes"] for report in reports) <= PEAK_MEMORY_BYTES


def test_quantizing_past_2_to_the_31_elements_and_2_to_the_32_bytes():
    n_rows, last_row = 2**31 // N_COLUMNS + 3, gaussian(N_COLUMNS)
    write_sparse("in.safetensors", n_rows, last_row)
    converted = qdist.convert("in.safetensors", "out.qd", "--scheme", "int8", ranks=2)
    assert converted["parameters"] == n_rows * N_COLUMNS
    assert converted["output_bytes"] == Path("out.qd").stat().st_size > 2**31
    assert 0 < converted["tensors"][0]["rel_error"] < 0.011
    restored = qdist.restore("out.qd", "back.safetensors", ranks=2)
    zeros, last = read_last_two_rows("back.safetensors", n_rows, "BF16")
    assert not zeros.any()
    assert relative_error(last, last_row.array) < 0.011
    assert_little_memory(converted, restored)


def test_an_archive_past_8_gib_is_a_tar_to_every_reader():
    write_sparse("in.safetensors", 2**33 // N_COLUMNS + 3, random_bits("U8", N_COLUMNS))
    storage.probe("convert", "in.safetensors", "out.qd", ranks=1, env={"PROBE_HOLLOW": 1})
    with tarfile.open("out.qd", "r:") as tar:
        sizes = {member.name: member.size for member in tar}
        assert json.loads(tar.extractfile("manifest.jsonl").readline())["tensors"] == 1
    assert sizes["weights.h5"] == Path("out.qd").stat().st_size - 4096 > 2**33
    assert subprocess.check_output(["tar", "tf", "out.qd"], text=True).split() == list(sizes)
    assert qdist.inspect("out.qd")["bytes"] > 2**33


def test_hdf5_hyperslabs_past_2_to_the_31_elements():
    n_rows, last_row = 2**31 // N_COLUMNS + 3, random_bits("U8", N_COLUMNS)
    write_sparse("in.safetensors", n_rows, last_row)
    there = qdist.convert("in.safetensors", "out.h5", ranks=2)
    back = qdist.convert("out.h5", "back.safetensors", ranks=2)
    zeros, last = read_last_two_rows("back.safetensors", n_rows, "U8")
    assert not zeros.any()
    assert last.tobytes() == last_row.data
    assert_little_memory(there, back)


@pytest.mark.parametrize("form", [catalog.QD, catalog.H5, catalog.HF], ids=str)
def test_thousands_of_tensors(form):
    tensors = {f"layers.{i // 50}.experts.{i % 50}.w": gaussian(2, 1 + i % 7, seed=i) for i in range(5000)}
    catalog.HF.write("in", tensors, 40)
    qdist.convert("in", *form.output("there"), ranks=3)
    qdist.convert(form.path("there"), "back.safetensors", ranks=2)
    assert safetensors_files.read("back.safetensors") == tensors
