"""zarr reads what qdist writes, and the other way round, in the layout of Megatron's checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr

from support import qdist, safetensors_files
from support.folders import write_files
from support.tensors import Tensor, gaussian, random_bits, relative_error

FC1 = "model.decoder.layers.mlp.linear_fc1.weight"
MEGATRON_FILES = {
    "metadata.json": b'{"sharded_backend": "zarr"}',
    "common.pt": b"common",
    "model.decoder.layers.mlp.linear_fc1._extra_state/shard_0_2.pt": b"first",
    "model.decoder.layers.mlp.linear_fc1._extra_state/shard_1_2.pt": b"second",
}


def save(name, array, chunks, **options):
    options = {"compressor": None, "fill_value": None} | options
    zarr.create(array.shape, chunks, array.dtype, store=f"in/{name}", **options)
    # zarr spells this type as two opaque bytes, which Megatron corrects in the same way.
    if array.dtype.name == "bfloat16":
        description = Path("in", name, ".zarray")
        description.write_text(json.dumps(json.loads(description.read_text()) | {"dtype": "bfloat16"}))
    zarr.open(f"in/{name}", "r+")[...] = array


def load(folder):
    names = [path.parent.name for path in Path(folder).glob("*/.zarray")]
    return {name: Tensor.of(zarr.open(f"{folder}/{name}", "r")[...]) for name in names}


def refuses(*words):
    qdist.refuses("convert", "in", "out.safetensors", saying=words)


@pytest.mark.parametrize("ranks", [None, 3])
def test_any_grid_of_chunks_is_joined(ranks):
    cube = gaussian(5, 33, 70, dtype="F32")
    save("layers", cube.array, (1, 33, 70))
    save("ragged", cube.array, (2, 10, 32))
    save("fortran", cube.array, (2, 10, 32), order="F")
    save("nested", cube.array, (2, 10, 32), dimension_separator="/")
    save("big_endian", cube.array.astype(">f4"), (5, 33, 35))
    expected = dict.fromkeys(["layers", "ragged", "fortran", "nested", "big_endian"], cube)
    others = {"bf16": gaussian(9, 8), "scalar": random_bits("I64"), "empty": random_bits("U8", 0, 3)}
    for name, tensor in others.items():
        save(name, tensor.array, (4,) * len(tensor.shape))
    qdist.convert("in", "out.safetensors", ranks=ranks)
    assert safetensors_files.read("out.safetensors") == expected | others


def test_zarr_reads_the_output():
    tensors = {
        dtype: random_bits(dtype, 3, 5) for dtype in ("BOOL", "U8", "I32", "F16", "BF16", "F64", "C64")
    }
    tensors |= {"scalar": random_bits("I64"), "empty": random_bits("U8", 0, 3)}
    tensors["large"] = random_bits("U16", 7, 6_000_001)
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "out", "--to", "zarr", ranks=2)
    assert zarr.open("out/large", "r").chunks == (4, 6_000_001)
    assert load("out") == tensors


def test_stacked_layers_count_as_separate_tensors():
    stacked = {
        FC1: (gaussian(2, 96, 64), None),
        "model.decoder.layers.mlp.linear_fc1.layer_norm_weight": (gaussian(64, 128), "norm"),
        "model.decoder.layers.self_attention.gamma": (gaussian(64, 128), "not a matrix"),
        "model.decoder.layers.self_attention.adapter.weight": (gaussian(64, 8, 64), "small"),
    }
    for name, (tensor, _) in stacked.items():
        save(name, tensor.array, (1, *tensor.shape[1:]))
    report = qdist.convert("in", "out.qd", "--scheme", "int8")
    assert qdist.column(report, "reason") == {name: why for name, (_, why) in stacked.items() if why}
    assert qdist.column(report, "scheme")[FC1] == "int8"


def test_only_precision_is_lost_through_an_archive():
    weight = gaussian(2, 96, 64)
    save(FC1, weight.array, (1, 48, 64))
    files = MEGATRON_FILES | {f"{FC1}/.zattrs": b'{"note": 1}'}
    write_files("in", files)
    assert qdist.convert("in", "out.qd", "--scheme", "int8")["notes"] == []
    report = qdist.restore("out.qd", "back")
    assert (report["format"], report["notes"]) == ("zarr", [])
    assert {name: Path("back", name).read_bytes() for name in files} == files
    assert 0 < relative_error(load("back")[FC1].array, weight.array) < 0.01
    assert "common.pt" in " ".join(qdist.restore("out.qd", "back.safetensors")["notes"])


def test_an_older_checkpoint_is_not_mixed_with_the_output():
    save("older", np.ones(3), (3,))
    safetensors_files.write("new.safetensors", {"newer": gaussian(3)})
    for name in ("zarr", "dcp"):
        qdist.refuses("convert", "new.safetensors", "in", "--to", name, "--force", saying="would mix")


@pytest.mark.parametrize("names", [["ok", "../up"], ["ok", ".hidden"], ["ok", "ok/inner"], ["only/nested"]])
def test_names_that_cannot_be_folders(names):
    safetensors_files.write("in.safetensors", dict.fromkeys(names, gaussian(3)))
    qdist.refuses("convert", "in.safetensors", "out", "--to", "zarr", saying="--rename")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("1.0", None, ["'weight'", "1.0", "missing"]),
        ("1.0", b"short", ["'weight'", "1.0", "truncated"]),
        ("2.0", b"extra", ["weight/2.0", "mixed"]),
        (".zarray", None, ["weight/0.0", ".zarray", "incomplete"]),
        (".zarray", b'{"shape": [', ["weight/.zarray", "damaged"]),
    ],
)
def test_a_missing_or_damaged_file(name, content, words):
    save("bias", np.ones(3), (3,))
    save("weight", np.ones((4, 3)), (2, 3))
    path = Path("in/weight", name)
    path.write_bytes(content) if content else path.unlink()
    refuses(*words)


def test_compressed_chunks():
    save("weight", np.ones(3), (3,), compressor=zarr.Zlib())
    refuses("'weight'", "zlib", "compressor=None")


def test_an_array_of_text():
    save("weight", np.array(["ab"]), (1,))
    refuses("'weight'", "<U2")


def test_consolidated_metadata_does_not_outlive_its_chunks():
    weights = np.arange(12, dtype="f4").reshape(3, 4)
    zarr.open_group("in", "w").array("w", weights, order="F", compressor=None)
    zarr.consolidate_metadata("in")
    assert ".zmetadata" in " ".join(qdist.convert("in", "out", "--to", "zarr")["notes"])
    assert not Path("out/.zmetadata").exists()
    assert zarr.consolidate_metadata("out")["w"][...].tolist() == weights.tolist()
