"""Torch files that torch itself would not write: foreign, old, damaged, or past a limit."""

import resource
import struct
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import qdist, safetensors_files, torch_files
from support.tensors import Tensor
from support.torch_files import Code, call, code, storage, view

VALUES = np.arange(1, 13, dtype=np.float32)
DATA = {"0": VALUES.tobytes()}
SOURCE = storage("0", 12)
MATRIX = view(SOURCE, (3, 4))


def converted(path, *options, ranks=None):
    qdist.convert(path, "out.safetensors", "--force", *options, ranks=ranks)
    return {name: tensor.array.tolist() for name, tensor in safetensors_files.read("out.safetensors").items()}


def flip_bit_in(path, content):
    data = bytearray(Path(path).read_bytes())
    data[data.index(content) + len(content) - 1] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_big_endian_views_are_swapped(compression):
    complex_values = (VALUES + 1j * VALUES[::-1]).astype(np.complex64)
    root = {
        "t": view(SOURCE, (3, 2), (1, 4), offset=1),
        "c": view(storage("1", 12, "C64"), (12,), dtype="C64"),
    }
    storages = {"0": VALUES.astype(">f4").tobytes(), "1": complex_values.astype(">c8").tobytes()}
    torch_files.write_zip("in.pt", root, storages, compression, byteorder="big")
    assert converted("in.pt") == {"t": [[2, 6], [3, 7], [4, 8]], "c": complex_values.tolist()}


def test_a_big_endian_storage_without_a_name_is_swapped_too():
    torch_files.write_zip("in.pt", {"bare": SOURCE}, {"0": VALUES.astype(">f4").tobytes()}, byteorder="big")
    qdist.convert("in.pt", "out.pt")
    assert torch_files.read("out.pt") == {"bare": ("F32", VALUES.tobytes())}


def test_a_file_of_python_2_with_a_view_of_a_storage():
    tensor = call("torch._utils", "_rebuild_tensor", storage("0", 12, "F32", ("1", 4, 8)), 2, (3,), (1,))
    root = call("collections", "OrderedDict", [[Code(b"U\x01w"), tensor]])
    Path("in.pt").write_bytes(torch_files.legacy_head(root, ["0"]) + struct.pack("<q", 12) + DATA["0"])
    qdist.convert("in.pt", "out.pt")
    assert torch_files.read("out.pt") == {"w": Tensor.of(VALUES[6:9])}


def test_torchscript_gives_its_tensors_and_says_what_it_lost():
    module = Code(torch_files.name("__torch__", "Net") + b")\x81" + code({"weight": MATRIX}) + b"b")
    torch_files.write_zip("in.pt", module, DATA)
    with zipfile.ZipFile("in.pt", "a") as file:
        file.writestr("archive/constants.pkl", b").")
    assert "TorchScript" in " ".join(qdist.convert("in.pt", "out.pt")["notes"])
    assert torch_files.read("out.pt") == {"weight": Tensor.of(VALUES.reshape(3, 4))}


def test_nothing_is_executed():
    torch_files.write_zip("in.pt", {"w": MATRIX, "x": call("os", "mkdir", "executed")}, DATA)
    report = qdist.convert("in.pt", "out.safetensors")
    assert "objects that are not tensors" in " ".join(report["notes"])
    qdist.convert("in.pt", "out.pt")
    assert b"cos\nmkdir\n" in zipfile.ZipFile("out.pt").read("archive/data.pkl")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (view(SOURCE, (13,)), "outside its storage"),
        (view(SOURCE, (12,), offset=1), "outside its storage"),
        (view(SOURCE, (1,), offset=2**62), "outside its storage"),
        (view(SOURCE, (2, 2), (2**62, 2**62)), "outside its storage"),
        (view(storage("0", 6), (12,)), "outside its storage"),
        (view(SOURCE, (3,), (-1,), offset=5), "negative"),
        (view(SOURCE, (3, 4), (1,)), "malformed"),
        (view(SOURCE, (2**40, 2**40), (0, 0)), "limit"),
        (view(SOURCE, (1,) * 33), "axes"),
        (view(storage("0", 13), (12,)), "truncated"),
        (view(storage("7", 12), (12,)), "missing"),
        (view(None, (12,)), "storage"),
        (call("torch._utils", "_rebuild_tensor_v2", SOURCE), "malformed"),
        (call("torch._utils", "_rebuild_parameter", 1), "malformed"),
        (call("torch._utils", "_rebuild_hologram", SOURCE), "_rebuild_hologram"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named(tensor, cause):
    torch_files.write_zip("in.pt", {"good": MATRIX, "layer": {"bad": tensor}}, DATA)
    qdist.refuses("inspect", "in.pt", saying=["in.pt", "'layer.bad'", cause])


@pytest.mark.parametrize(
    ("root", "cause"),
    [
        ({"a.b": MATRIX, "a": {"b": MATRIX}}, "'a.b' appears twice"),
        ({"a": MATRIX, "b": view(storage("0", 12, "I32"), (12,), dtype="I32")}, "two types"),
        ({"a": SOURCE, "b": storage("0", 12, "F16")}, "two types"),
        ({"a\0b": MATRIX}, "NUL"),
        ({"a" * 5000: MATRIX}, "limit"),
        ({"a": Code(code(("file", "/etc/passwd")) + b"Q")}, "other than a storage"),
        (Code(b"\xff"), "unknown opcode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tree_is_refused(root, cause):
    torch_files.write_zip("in.pt", root, DATA)
    qdist.refuses("inspect", "in.pt", saying=["in.pt", cause])


def test_tensors_that_share_an_empty_storage_keep_their_types():
    root = {dtype: view(storage("0", 0, dtype), (0,), dtype=dtype) for dtype in ("F32", "I16")}
    torch_files.write_zip("in.pt", root, {"0": b""})
    assert [tensor["dtype"] for tensor in qdist.inspect("in.pt")["tensors"]] == ["F32", "I16"]


@pytest.mark.parametrize(
    ("root", "ranks", "words"),
    [
        ({"w": MATRIX}, 2, "'w'"),
        ({"w": view(SOURCE, (4, 3), (1, 4))}, None, "'w'"),
        ({"w": view(SOURCE, (2,))}, None, "'w'"),
        ({"bare": SOURCE}, None, "without a name"),
    ],
    ids=["whole", "transposed", "part", "unnamed"],
)
def test_a_flipped_bit_in_a_storage_is_found(root, ranks, words):
    torch_files.write_zip("in.pt", root, DATA)
    flip_bit_in("in.pt", DATA["0"])
    qdist.refuses("convert", "in.pt", "out.qd", saying=["in.pt", words, "CRC"], ranks=ranks)


def test_a_flipped_bit_in_the_pickle_is_found():
    torch_files.write_zip("in.pt", {"weight": MATRIX}, DATA)
    flip_bit_in("in.pt", b"weight")
    qdist.refuses("inspect", "in.pt", saying=["data.pkl", "CRC"])


@pytest.mark.parametrize("is_legacy", [False, True])
def test_truncation_is_named_wherever_it_falls(is_legacy):
    torch_files.write_zip("in.pt", {"w": MATRIX}, DATA)
    legacy = torch_files.legacy_head({"w": MATRIX}, ["0"]) + struct.pack("<q", 12) + DATA["0"]
    whole = legacy if is_legacy else Path("in.pt").read_bytes()
    for length in range(len(whole) - 1, 0, -25):
        Path("in.pt").write_bytes(whole[:length])
        qdist.refuses("inspect", "in.pt", saying=["in.pt", "truncated"])


def test_a_zip_of_something_else_is_told_apart():
    with zipfile.ZipFile("in.pt", "w") as file:
        file.writestr("notes.txt", "")
    qdist.refuses("inspect", "in.pt", saying=["not a checkpoint", "unzip"])


def doubled(leaf, times):
    """A list that holds a list twice, that holds a list twice..."""
    return Code(b"](" * times + code(leaf) + b"q\0h\0e" * times)


def inspect_in_little_memory(root):
    def cap():
        if not qdist.IS_SANITIZED:
            resource.setrlimit(resource.RLIMIT_AS, (768 << 20, 768 << 20))

    torch_files.write_zip("in.pt", root, DATA, zipfile.ZIP_DEFLATED)
    command = [qdist.BINARY, "inspect", "in.pt", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, timeout=120, check=False)
    return qdist.Result(" ".join(command), done.returncode, done.stdout, done.stderr)


@pytest.mark.parametrize(
    ("make_root", "cause"),
    [
        (lambda: doubled(MATRIX, 60), "shared references"),
        (lambda: doubled([MATRIX, *[None] * 10000], 60), "shared references"),
        (lambda: {"n" * 3900: doubled(MATRIX, 18)}, "names together"),
        (lambda: Code(b"]" * 10**6 + b"a" * (10**6 - 1)), "nesting"),
        (lambda: Code(b"N" + b"\x85" * 10**6), "nesting"),
        (lambda: Code(b"(" * 10**6), "nesting"),
        (lambda: Code(b"N" * 10**7), "values"),
        (lambda: Code(b"N0" * (5 * 10**7 + 1)), "operations"),
    ],
    ids=["paths", "wide paths", "names", "lists", "tuples", "marks", "stack", "operations"],
)
def test_a_limit_is_met_in_little_memory(make_root, cause):
    qdist.assert_failed(inspect_in_little_memory(make_root()), ["in.pt", "limit", cause])


@pytest.mark.parametrize("opcodes", [b"\x8d" + struct.pack("<Q", 2**40), b"Nr\xff\xff\xff\xff"])
def test_a_count_in_the_pickle_allocates_nothing(opcodes):
    qdist.assert_failed(inspect_in_little_memory(Code(opcodes)), "truncated|memo index")


def test_shared_values_without_tensors_are_not_expanded():
    result = inspect_in_little_memory({"junk": doubled(None, 200), "w": MATRIX})
    assert list(qdist.column(result.json(), "shape")) == ["w"]


def test_a_dtype_that_torch_lacks_is_refused():
    safetensors_files.write("in.safetensors", {"w": Tensor("F6_E2M3", [4], b"abc")})
    qdist.refuses("convert", "in.safetensors", "out.pt", saying=["'w'", "F6_E2M3", "--exclude"])
