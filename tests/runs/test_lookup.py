"""`qdist lookup` and libqdist give what `qdist restore` does, and refuse what they must."""

import ctypes
import json
import os
import re
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import catalog, hf_folders, qdist, safetensors_files
from support.archive_reader import Archive
from support.released_archives import SHAPED
from support.tensors import NUMPY_TYPES, Tensor, gaussian, random_bits

SHARED, STATIC = (Path(qdist.BINARY).with_name(f"libqdist.{suffix}") for suffix in ("so", "a"))
SCHEMES = [*catalog.SCHEMES, "tt:rank=2", "tt:rank=2:cores=f16", "tt:rank=2:cores=int8"]
# A row of the first axis is one row of the view, several, or a piece of one that starts inside a byte.
SHAPES = {"BF16": (131, 259), "F16": (3, 5, 67), "F64": (6, 5, 3, 3), "F32": (333,)}
WHOLE_BLOCKS = {"BF16": (517, 256), "F32": (3, 5, 512), "F16": (4, 32, 4, 4)}


def make(tensors, *options):
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "model.qd", *options)


def restored(*options):
    qdist.restore("model.qd", "back.safetensors", "--force", *options)
    return safetensors_files.read("back.safetensors")


def lookup(name, *rows):
    return qdist.succeeds("lookup", "model.qd", name, *rows, "--json").json()


def flip_byte(offset):
    with Path("model.qd").open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def read_with_library(name, n_bytes, rows=None, flags=0):
    """The bytes of some rows or of all, or else the library's message."""
    if qdist.IS_SANITIZED:
        pytest.skip("Python cannot load a sanitized library")
    library = ctypes.CDLL(SHARED)
    library.qdist_message.restype = ctypes.c_char_p
    archive, reader, index, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t
    buffer, options = ctypes.create_string_buffer(n_bytes), (ctypes.c_uint64 * 3)(24, flags)
    assert library.qdist_open(b"model.qd", None, ctypes.byref(archive)) == 0
    assert library.qdist_find_tensor(archive, name.encode(), ctypes.byref(index)) == 0
    assert library.qdist_reader_open(archive, index, options, ctypes.byref(reader)) == 0
    if rows is None:
        status = library.qdist_read_all(reader, buffer, size(n_bytes))
    elif isinstance(rows, range):
        status = library.qdist_read_range(reader, size(rows.start), size(len(rows)), buffer, size(n_bytes))
    else:
        ids = (ctypes.c_int64 * len(rows))(*rows)
        status = library.qdist_read_rows(reader, ids, size(len(rows)), buffer, size(n_bytes))
    library.qdist_reader_close(reader)
    library.qdist_close(archive)
    return library.qdist_message().decode() if status else buffer.raw


def test_these_tests_have_every_scheme_of_the_program():
    assert set(qdist.listed("Schemes")) == {scheme.split(":")[0] for scheme in [*SCHEMES, *SHAPED]}


@pytest.mark.parametrize(
    ("schemes", "shapes"), [(SCHEMES, SHAPES), (list(SHAPED), WHOLE_BLOCKS)], ids=["any", "blocks"]
)
def test_every_scheme_gives_what_restore_does(schemes, shapes):
    tensors = {
        f"{i}.{dtype}": gaussian(*shape, dtype=dtype)
        for i in range(len(schemes))
        for dtype, shape in shapes.items()
    }
    make(tensors, *(f"--rule={i}.*={scheme}" for i, scheme in enumerate(schemes)))
    own, as_f32 = restored(), restored("--dtype", "f32")
    for name, tensor in own.items():
        rows = [tensor.shape[0] - 1, 0, 1, 1]
        printed = np.array(lookup(name, *rows)).astype(tensor.array.dtype)
        assert printed.tobytes() == tensor.array[rows].tobytes(), name
    for flags, expected in enumerate([as_f32, own]):
        for name, tensor in expected.items():
            assert read_with_library(name, len(tensor.data), flags=flags) == tensor.data, name
            for rows in [range(1, 3), np.random.default_rng(0).integers(tensor.shape[0], size=50)]:
                wanted = tensor.array[rows].tobytes()
                assert read_with_library(name, len(wanted), rows, flags) == wanted, name


def test_every_dtype_is_printed_exactly_and_what_json_lacks_is_null():
    tensors = {dtype: random_bits(dtype, 3, 200) for dtype in NUMPY_TYPES}
    make(tensors)
    for dtype, tensor in tensors.items():
        expected, printed = tensor.array[[2, 0]], lookup(dtype, 2, 0)
        if expected.dtype.kind in "biu":
            assert printed == expected.tolist(), dtype
            continue
        expected = expected.view(np.float32).reshape(2, 200, 2) if dtype == "C64" else expected
        wide = np.float64 if dtype == "F64" else np.float32
        with np.errstate(invalid="ignore"):
            expected = expected.astype(wide)
        expected[~np.isfinite(expected)] = np.nan
        np.testing.assert_array_equal(np.array(printed, wide), expected, dtype)


def test_text_has_a_line_for_each_row():
    make({"w": Tensor.of(np.array([[1.5, -np.inf], [np.nan, 0.1]], np.float32))})
    assert qdist.succeeds("lookup", "model.qd", "w", 1, 0).stdout == "nan 0.100000001\n1.5 -inf\n"


def test_scalars_empty_tensors_and_tied_names():
    with h5py.File("in.h5", "w") as file:
        file["a"] = np.arange(6).reshape(3, 2)
        file["b"], file["scalar"] = file["a"], 7
        file["no_columns"], file["no_rows"] = np.zeros((2, 0)), np.zeros((0, 2))
    qdist.convert("in.h5", "model.qd")
    assert lookup("a", 2) == lookup("b", 2) == [[4, 5]]
    assert lookup("scalar", 0) == [[7]]
    assert lookup("no_columns", 1, 0) == [[], []]
    qdist.refuses("lookup", "model.qd", "no_rows", 0, saying=["no_rows", "out of range"])


def test_packed_values_stay_packed():
    even, odd = random_bits("F6_E2M3", 5, 4), random_bits("F4", 2, 3)
    make({"even": even, "odd": odd})
    qdist.refuses("lookup", "model.qd", "even", 0, saying=["F6_E2M3", "restore"])
    assert read_with_library("even", 6, [4, 1]) == even.data[12:] + even.data[3:6]
    assert read_with_library("odd", 3) == odd.data
    assert "whole bytes" in read_with_library("odd", 3, [1])


def test_wrong_requests_are_refused():
    make({"w": gaussian(4, 4)})
    qdist.refuses("lookup", "model.qd", "w", 0, 4, saying=["model.qd", "'w'", "row 4", "4 rows"])
    qdist.refuses("lookup", "model.qd", "v", 0, saying=["model.qd", "'v'", "inspect"])
    qdist.refuses("lookup", "in.safetensors", "w", 0, saying=["in.safetensors", "not a .qd", "convert"])
    qdist.refuses("lookup", "absent.qd", "w", 0, saying=["absent.qd", "no such file"])
    qdist.refuses("lookup", ".", "w", 0, saying="not a regular file")
    qdist.refuses("lookup", "model.qd", "w", saying="ROW is missing", status=qdist.WRONG_USAGE)
    for word in ["-1", "1,2", "1.0", "", "9" * 20]:
        qdist.refuses("lookup", "model.qd", "w", "--", word, saying="row's number", status=qdist.WRONG_USAGE)


def test_a_truncated_archive_is_refused():
    make({"w": gaussian(64, 64)})
    for n_bytes in [Archive("model.qd").members["checksums.bin"].offset_data + 9, 9000, 2000, 0]:
        os.truncate("model.qd", n_bytes)
        qdist.refuses("lookup", "model.qd", "w", 0, saying=["model.qd", "truncated|damaged|empty|not a .qd"])


@pytest.mark.parametrize(
    ("scheme", "shape", "last_is_spared"),
    [
        ("int4:asym", (2200, 1001), True),
        ("int8:group=32:axis=0", (33, 70001), True),
        ("none", (catalog.SLICE_ELEMENTS + 9,), True),
        ("tt:rank=2", (33000, 64), False),
    ],
)
def test_damage_to_any_part_is_found_in_the_slices_that_are_read(scheme, shape, last_is_spared):
    make({"w": gaussian(*shape)}, f"--rule=w={scheme}")
    first, last = lookup("w", 0, shape[0] - 1)
    for part in Archive("model.qd").tensors["w"]["parts"]:
        flip_byte(part["offset"])
        qdist.refuses("lookup", "model.qd", "w", 0, saying=["model.qd", "'w'", "wrong checksum"])
        result = qdist.run("lookup", "model.qd", "w", shape[0] - 1, "--json")
        assert result.json() == [last] if last_is_spared else result.status == qdist.FAILED
        flip_byte(part["offset"])
    assert lookup("w", 0) == [first]


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    ("stored", "asked", "config", "is_tied"),
    [
        (EMBEDDING, HEAD, {"model_type": "llama", "tie_word_embeddings": True}, True),
        (HEAD, EMBEDDING, {"model_type": "llama", "tie_word_embeddings": True}, True),
        (EMBEDDING, HEAD, {"text_config": {"tie_word_embeddings": True}}, True),
        ("wte.weight", HEAD, {"model_type": "gpt2"}, True),
        ("wte.weight", HEAD, {"model_type": "gpt2", "tie_word_embeddings": False}, False),
        (EMBEDDING, HEAD, {"model_type": "llama"}, False),
    ],
)
def test_a_name_that_only_the_config_ties(
    stored: str, asked: str, config: dict[str, object], is_tied: bool
) -> None:
    tensor = gaussian(5, 4, dtype="F32")
    hf_folders.write("in", {stored: tensor}, side_files={"config.json": json.dumps(config).encode()})
    qdist.convert("in", "model.qd")
    if is_tied:
        assert lookup(asked, 3) == lookup(stored, 3)
        assert read_with_library(asked, len(tensor.data)) == tensor.data
    else:
        qdist.refuses("lookup", "model.qd", asked, 3, saying=f"no tensor '{asked}'")


def test_lookup_never_starts_mpi():
    make({"w": Tensor.of(np.array([5]))})
    broken = {"OMPI_MCA_pml": "absent"}
    assert qdist.succeeds("lookup", "model.qd", "w", 0, env=broken).stdout == "5\n"


def symbols(*arguments):
    return set(subprocess.check_output(["nm", "--just-symbols", *arguments], text=True).split())


def test_the_library_exports_its_header_and_nothing_else():
    header = (qdist.REPOSITORY / "src/include/qdist.h").read_text()
    assert symbols("--dynamic", "--defined-only", SHARED) == set(re.findall(r"\b(qdist_\w+)\(", header))


def test_the_libraries_need_no_mpi_hdf5_or_blas_and_cannot_print_or_exit():
    needed = subprocess.check_output(["ldd", SHARED], text=True)
    assert "libc.so" in needed
    assert not re.search(r"lib\w*(mpi|hdf5|blas|lapack|yaml|isal)", needed)
    undefined = symbols("--undefined-only", STATIC) - symbols("--defined-only", STATIC)
    weak = re.findall(r" w (\w+)", subprocess.check_output(["nm", STATIC], text=True))
    undefined -= set(weak)
    assert "mmap64" in undefined or "mmap" in undefined
    foreign = r"qd_|P?MPI_|ompi_|H5|cblas_|LAPACK|yaml_|(_?exit|abort|printf|puts|perror|stdout|stderr)$"
    assert not [name for name in undefined if re.match(foreign, name)]
