"""HDF5 files as a source and as a sink."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import catalog, hdf5_files, qdist, safetensors_files
from support.folders import flip_bit, snapshot
from support.tensors import NUMPY_TYPES, Tensor, gaussian, random_bits, small_model

H5PY_DTYPES = [dtype for dtype in NUMPY_TYPES if dtype != "BF16" and not dtype.startswith("F8")]
WEIGHTS = gaussian(64, 128, dtype="F32")


def write_file_with_everything(path):
    with h5py.File(path, "w") as file:
        file["model/dense/kernel:0"] = WEIGHTS.array
        file["model/head/kernel:0"] = file["model/dense/kernel:0"]
        file["model/dense/kernel:0"].attrs["axes"] = np.int16([[1, 2], [3, 4]])
        file["model"].attrs["layer_names"] = np.array([b"dense", b"head"])
        file["model"].attrs["weight_names"] = ["kernel:0", "ü"]
        file["model"].attrs["no_names"] = np.float64([])
        file.attrs["config"] = '{"name": "modèle"}'
        file.attrs["rate"] = 0.5
        file.attrs["trained"] = True
        file.attrs["nothing"] = h5py.Empty("f4")
        file.create_group("optimizer/empty").attrs["step"] = 3
        file["latest"] = h5py.SoftLink("/model/dense")
        file["dangling"] = h5py.SoftLink("/gone")
        file["vocabulary"] = ["a", "bc", "déf"]
        file["model/label"] = np.bytes_("fixed")
        file["history"] = np.array([(1, 0.5), (2, 0.25)], [("step", "i4"), ("loss", "f8")])
    with h5py.File(path, "r+") as file:
        file["half"] = gaussian(5, 7).array.view("V2")
        file["half"].attrs["dtype"] = "bfloat16"


@pytest.mark.parametrize("order", "<>")
def test_every_numeric_type_is_read_in_either_byte_order(order):
    tensors = {dtype: gaussian(9, 7, dtype="F32").with_value(0, 3).cast(dtype) for dtype in H5PY_DTYPES}
    with h5py.File("in.h5", "w") as file:
        for name, tensor in tensors.items():
            file[name] = tensor.array.astype(tensor.array.dtype.newbyteorder(order))
    qdist.convert("in.h5", "out.safetensors")
    assert safetensors_files.read("out.safetensors") == tensors


def test_h5py_reads_every_type_that_it_has():
    tensors = {
        f"{dtype}/{len(shape)}": random_bits(dtype, *shape)
        for dtype in H5PY_DTYPES
        for shape in [(), (0,), (5, 3)]
    }
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "out.h5", ranks=2)
    assert hdf5_files.read("out.h5") == tensors


def test_chunked_and_compressed_datasets_convert_like_plain_ones():
    large, cube = gaussian(1500, 3001, dtype="F16"), gaussian(5, 40, 130, dtype="F32")
    sparse = Tensor.of(np.full((100, 100), 1.5, np.float32)).with_value(slice(0, 10), 2)
    with h5py.File("in.h5", "w", userblock_size=1024) as file:
        file.create_dataset(
            "large", data=large.array, chunks=(333, 700), compression="gzip", compression_opts=1
        )
        file.create_dataset(
            "cube", data=cube.array.astype(">f4"), chunks=(2, 7, 50), shuffle=True, fletcher32=True
        )
        file.create_dataset("sparse", (100, 100), "f4", chunks=(10, 30), fillvalue=1.5, maxshape=(None, 100))[
            :10
        ] = 2
        file.create_dataset("unwritten", (64, 64), "f4")
    unwritten = Tensor.of(np.zeros((64, 64), np.float32))
    safetensors_files.write(
        "in.safetensors", {"large": large, "cube": cube, "sparse": sparse, "unwritten": unwritten}
    )
    qdist.convert("in.h5", "chunked.qd", "--scheme", "int8", ranks=3)
    qdist.convert("in.safetensors", "plain.qd", "--scheme", "int8")
    assert catalog.QD.read("chunked.qd") == catalog.QD.read("plain.qd")


def test_keras_bfloat16_is_a_float():
    hdf5_files.write("in.h5", small_model())
    report = qdist.convert("in.h5", "out.qd", "--scheme", "int8")
    assert qdist.column(report, "dtype")["embed.weight"] == "BF16"
    assert 0 < qdist.column(report, "rel_error")["embed.weight"] < catalog.QUANTIZERS["int8"]


@pytest.mark.parametrize(
    "steps", [["out.h5"], ["model.qd", "out.h5"]], ids=["directly", "through an archive"]
)
def test_attributes_links_groups_and_other_datasets_come_back(steps):
    write_file_with_everything("in.h5")
    for source, output in zip(["in.h5", *steps], steps, strict=False):
        qdist.convert(source, output, ranks=2)
    assert hdf5_files.describe("out.h5") == hdf5_files.describe("in.h5")
    with h5py.File("out.h5", "r") as file:
        assert file["model/head/kernel:0"] == file["model/dense/kernel:0"]


def test_scalars_of_variable_length_come_back():
    record = np.array(("adam", 3), [("name", h5py.string_dtype()), ("step", "i4")])
    with h5py.File("in.h5", "w") as file:
        file["config"], file["empty"], file["record"], file["w"] = "modèle" * 999, "", record, WEIGHTS.array
        file.create_dataset("ragged", (), h5py.vlen_dtype("i4"))[()] = np.int32([1, 2, 3])
    qdist.convert("in.h5", "out.h5")
    with h5py.File("out.h5") as file:
        assert (file["config"].asstr()[()], file["empty"][()]) == ("modèle" * 999, b"")
        assert (file["record"][()].tolist(), file["ragged"][()].tolist()) == ((b"adam", 3), [1, 2, 3])


def test_attributes_and_links_give_the_same_bytes_on_any_number_of_ranks():
    write_file_with_everything("in.h5")
    for ranks in (1, 3):
        qdist.convert("in.h5", f"{ranks}.qd", ranks=ranks)
        qdist.restore(f"{ranks}.qd", f"{ranks}.h5", ranks=ranks)
    assert (snapshot("1.qd"), snapshot("1.h5")) == (snapshot("3.qd"), snapshot("3.h5"))


def test_hard_links_are_tied_names_and_are_stored_once():
    write_file_with_everything("in.h5")
    qdist.convert("in.h5", "out.qd", "--rule", "model/head/*=int8")
    report = qdist.inspect("out.qd")
    assert qdist.column(report, "tied_to") == {"model/head/kernel:0": "model/dense/kernel:0"}
    assert qdist.column(report, "bytes")["model/head/kernel:0"] == 0
    assert qdist.column(report, "scheme")["model/dense/kernel:0"] == "int8"
    assert qdist.verify("out.qd", "--against", "in.h5")["ok"]


def test_a_tied_name_outlives_its_excluded_owner():
    write_file_with_everything("in.h5")
    qdist.convert("in.h5", "out.h5", "--exclude", "model/dense/*")
    assert hdf5_files.read("out.h5") == {"model/head/kernel:0": WEIGHTS, "half": gaussian(5, 7)}


def test_a_format_without_attributes_says_that_it_left_them_out():
    write_file_with_everything("in.h5")
    assert "attributes" in " ".join(qdist.convert("in.h5", "out.safetensors")["notes"])
    assert safetensors_files.read("out.safetensors") == hdf5_files.read("in.h5")


def test_a_group_that_contains_itself_is_walked_once():
    with h5py.File("in.h5", "w") as file:
        file["group/w"] = WEIGHTS.array
        file["group/again"] = file["group"]
    assert qdist.column(qdist.convert("in.h5", "out.qd"), "shape") == {"group/w": WEIGHTS.shape}


def test_data_in_another_file_is_not_followed():
    Path("other.bin").write_bytes(b"private!")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("outside", (8,), "u1", external=[("other.bin", 0, 8)])
    qdist.refuses("convert", "in.h5", "out.qd", saying=["outside", "file"])


def test_a_missing_filter_is_refused():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("packed", data=np.zeros((64, 64), "f4"), compression="lzf")
    qdist.refuses("convert", "in.h5", "out.qd", "--dry-run", saying=["packed", "lzf|filter"])


def test_a_damaged_chunk_names_its_tensor():
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset("fragile", data=WEIGHTS.array, chunks=(16, 128), fletcher32=True)
        offset = dataset.id.get_chunk_info(2).byte_offset
    flip_bit("in.h5", offset + 100)
    qdist.refuses("convert", "in.h5", "out.qd", saying=["in.h5", "fragile"], ranks=2)


def test_a_truncated_file_is_refused():
    hdf5_files.write("in.h5", small_model())
    os.truncate("in.h5", Path("in.h5").stat().st_size - 1000)
    qdist.refuses("convert", "in.h5", "out.qd", saying=["in.h5", "truncated"], ranks=2)


def test_groups_past_the_depth_limit_are_refused():
    hdf5_files.write("in.h5", {"g/" * 70 + "w": WEIGHTS})
    qdist.refuses("convert", "in.h5", "out.qd", saying="64")


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("chunks", [(3000, 16), (7, 900), (64, 1500)])
def test_chunks_of_any_shape_are_read_across_slices(chunks, compression):
    weights = random_bits("U8", 3000, 1500)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=weights.array, chunks=chunks, compression=compression)
    qdist.convert("in.h5", "out.safetensors", "--memory", "5M", ranks=2)
    assert safetensors_files.read("out.safetensors") == {"w": weights}


def test_a_compressed_chunk_must_fit_in_memory():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=np.ones((1024, 1024), "f4"), chunks=(1024, 1024), compression="gzip")
    qdist.refuses("convert", "in.h5", "out.qd", "--memory", "4M", saying=["'w'", "--memory 8MiB"])
    qdist.convert("in.h5", "out.qd", "--memory", "8MiB")


def test_odd_links_and_layouts_come_back_or_are_named():
    with h5py.File("in.h5", "w", libver=("v110", "v110")) as file:
        file["%g/w"] = WEIGHTS.array
        file["%g/w"].attrs["unit"] = 3
        file["tied"] = file["%g/w"]
        file["twin_group"] = file["%g"]
        file.create_dataset("labels", data=np.array([b"a", b"b"]), chunks=(1,))
        file.create_dataset("pointers", data=[file["%g"].ref], dtype=h5py.ref_dtype)
    notes = " ".join(qdist.convert("in.h5", "out.h5")["notes"])
    assert "twin_group" in notes
    assert "references" in notes
    qdist.convert("in.h5", "one.h5", "--include", "tied")
    with h5py.File("out.h5") as whole, h5py.File("one.h5") as one:
        assert list(whole) == ["%g", "labels", "tied", "twin_group"]
        assert one["tied"].attrs["unit"] == 3
