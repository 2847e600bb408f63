"""npy and npz files, written and read by NumPy itself."""

import io
import shlex
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from support import catalog, qdist, safetensors_files
from support.tensors import NUMPY_TYPES, Tensor, gaussian, random_bits, relative_error

OPAQUE = [dtype for dtype in NUMPY_TYPES if dtype == "BF16" or dtype.startswith("F8")]
NATIVE = [dtype for dtype in NUMPY_TYPES if dtype not in OPAQUE]


def converted(path, *arguments, **options):
    qdist.convert(path, "out.safetensors", "--force", *arguments, **options)
    return safetensors_files.read("out.safetensors")


def tensors_of(arrays):
    return {name: Tensor.of(array) for name, array in arrays.items()}


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode() + data


def big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_dtype_order_and_shape_is_read(save):
    arrays = {"scalar": np.float32(3), "empty": np.zeros((0, 4)), "a/b.npy": np.arange(3), "é": np.ones(1)}
    for dtype in NATIVE:
        array = random_bits(dtype, 3, 4, 5).array
        arrays |= {dtype: array, f"{dtype}.swapped": array.byteswap().view(array.dtype.newbyteorder())}
        arrays[f"{dtype}.fortran"] = np.asfortranarray(array)
    save("in.npz", **arrays)
    assert converted("in.npz") == tensors_of(arrays)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_of_several_slices_are_read_by_three_ranks(save):
    array = (np.arange(2500 * 2601, dtype=np.uint32) % 65521).astype(np.uint16).reshape(2500, 2601)
    assert array.size > 3 * catalog.SLICE_ELEMENTS
    arrays = {"swapped": big_endian(array), "both": big_endian(array).T}
    save("in.npz", **arrays)
    qdist.convert("in.npz", "out.npz", ranks=3)
    assert tensors_of(np.load("out.npz")) == tensors_of(arrays)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_file_comes_back_from_an_archive(version):
    array = big_endian(gaussian(7, 9, dtype="F32").array).T
    Path("in").write_bytes(npy_bytes(array, version))
    qdist.convert("in", "out.qd")
    qdist.restore("out.qd", "back")
    assert Tensor.of(np.load("back", mmap_mode="r")) == Tensor.of(array)


def test_headers_from_other_writers_are_read():
    Path("in.npy").write_bytes(with_header('{"shape":(2L,1L),u"fortran_order":False,"descr":"u1"}', b"ab"))
    assert converted("in.npy") == {"": Tensor("U8", [2, 1], b"ab")}


def test_dtypes_that_numpy_lacks_open_as_bytes_and_keep_their_name():
    tensors = {dtype: random_bits(dtype, 2, 3) for dtype in NUMPY_TYPES}
    safetensors_files.write("in.safetensors", tensors)
    assert "view(ml_dtypes.bfloat16)" in qdist.succeeds("convert", "in.safetensors", "out.npz").stderr
    loaded = np.load("out.npz")
    assert [name for name in loaded if loaded[name].dtype.kind == "V"] == OPAQUE
    assert tensors_of({name: loaded[name].view(NUMPY_TYPES[name]) for name in loaded}) == tensors
    assert converted("out.npz") == tensors


def test_opaque_bytes_without_a_name_are_read_with_a_note():
    weights = gaussian(4, 4)
    np.savez("in.npz", wide=weights.array, narrow=np.ones(2, ml_dtypes.float8_e4m3fn))
    notes = qdist.succeeds("convert", "in.npz", "out.safetensors").stderr
    assert "read as BF16" in notes
    assert "read as U8" in notes
    assert safetensors_files.read("out.safetensors") == {"wide": weights, "narrow": Tensor("U8", [2], b"88")}


def test_arrays_that_are_no_tensors_come_back_in_their_places():
    weights = gaussian(64, 128, dtype="F32").array
    others = {
        "a/text%s": np.array(["a", "bc"]),
        "objects": np.array([{"a": 1}]),
        "records": np.ones(2, [("x", "f4"), ("y", "i2")]),
        "complex": np.ones(2, np.complex128),
    }
    np.savez_compressed("in.npz", first=np.arange(3), **others, weight=weights, last=np.array("end"))
    assert "not tensors" in qdist.succeeds("convert", "in.npz", "out.qd", "--scheme", "int8").stderr
    qdist.restore("out.qd", "back", ranks=2)
    back = np.load("back", allow_pickle=True)
    assert list(back) == ["first", *others, "weight", "last"]
    assert all(npy_bytes(back[name]) == npy_bytes(array) for name, array in others.items())
    assert 0 < relative_error(back["weight"], weights) < catalog.QUANTIZERS["int8"]
    assert "left out" in qdist.succeeds("convert", "in.npz", "out.safetensors").stderr
    qdist.refuses("convert", "in.npz", "x.npz", "--rename", "first=last", saying=["'last'", "--rename"])


def test_a_second_array_in_an_npy_file_is_mentioned():
    Path("in.npy").write_bytes(2 * npy_bytes(np.arange(3)))
    assert "further arrays" in qdist.succeeds("convert", "in.npy", "out.npz").stderr


def test_an_empty_npz_is_read_and_written():
    np.savez("in.npz")
    qdist.convert("in.npz", "out.npz")
    assert list(np.load("out.npz")) == []


@pytest.mark.parametrize("order", "CF")
def test_a_flipped_bit_is_caught(order):
    np.savez("in.npz", good=np.arange(9), bad=np.full((40, 40), 0x55, np.uint8, order))
    Path("in.npz").write_bytes(Path("in.npz").read_bytes().replace(b"U" * 1600, b"U" * 1599 + b"T"))
    qdist.refuses("convert", "in.npz", "out.qd", saying=["in.npz", "'bad'", "CRC"])


BAD_ARRAYS = {
    "truncated": npy_bytes(np.arange(100))[:-1],
    "truncated in its npy header": npy_bytes(np.arange(100))[:40],
    "malformed": with_header("{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}"),
    "2^48": with_header(f"{{'descr': '<f4', 'fortran_order': True, 'shape': ({2**40}, {2**40})}}"),
    "33 axes": with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {(1,) * 33}}}", bytes(4)),
    "version is 9": b"\x93NUMPY\x09" + bytes(99),
    "not a tensor": npy_bytes(np.array([print])),
}


@pytest.mark.parametrize("cause", BAD_ARRAYS)
def test_a_bad_array_is_refused(cause):
    Path("in.npy").write_bytes(BAD_ARRAYS[cause])
    qdist.refuses("inspect", "in.npy", saying=["in.npy", cause])


def test_what_numpy_cannot_hold_is_refused():
    safetensors_files.write("in.safetensors", {"a": gaussian(2), "packed": random_bits("F4", 4)})
    qdist.refuses("convert", "in.safetensors", "out.npz", saying=["'packed'", "F4", "--exclude"])
    qdist.refuses("convert", "in.safetensors", "out.npy", saying="--include", status=qdist.WRONG_USAGE)
    qdist.convert("in.safetensors", "out.npz", "--exclude", "packed")
    assert zipfile.ZipFile("out.npz").namelist() == ["a.npy"]


def test_the_advice_on_opaque_dtypes_works():
    safetensors_files.write("in.safetensors", {"w": gaussian(64, 64), "norm": gaussian(64)})
    advice = qdist.convert("in.safetensors", "opaque.npz")["notes"][0].split("convert with ")[1]
    qdist.convert("in.safetensors", "out.npz", *shlex.split(advice.split(":")[0]))
    assert [array.dtype for array in np.load("out.npz").values()] == [np.float32] * 2


@pytest.mark.parametrize("form", ["npz", "zarr"])
@pytest.mark.parametrize(
    "name", ["../w", "a/../../w", "/tmp/w", "..\\w", "a\\..\\..\\w", "\\w", "C:\\w", "C:/w"]
)
def test_no_member_is_named_so_that_it_could_leave_the_folder(form, name):
    safetensors_files.write("in.safetensors", {name: gaussian(3, dtype="F32"), "b": gaussian(3, dtype="F32")})
    qdist.refuses("convert", "in.safetensors", "out", "--to", form, saying=["tensor '", "--rename"])


@pytest.mark.parametrize(("name", "flat"), [("../x", "1-.._x"), ("/x", "1-_x"), ("..\\x", "1-.._x")])
def test_a_member_that_is_no_tensor_is_renamed_to_stay_in_the_folder(name, flat):
    np.savez("in.npz", weight=np.arange(3), **{name: np.array("text")})
    qdist.convert("in.npz", "model.qd")
    assert flat in " ".join(qdist.restore("model.qd", "out.npz")["notes"])
    assert list(np.load("out.npz")) == ["weight", flat]
    assert np.load("out.npz")[flat] == "text"


def test_names_that_only_look_like_such_paths_are_kept():
    names = ["layers/dense/vars/0", "w:0", "a..b", "back\\slash", ".."]
    safetensors_files.write("in.safetensors", dict.fromkeys(names, gaussian(3, dtype="F32")))
    qdist.convert("in.safetensors", "out.npz")
    assert list(np.load("out.npz")) == names
