"""`qdist diff`, against NumPy."""

from pathlib import Path

import numpy as np
import pytest

from support import llama_folders, qdist, torch_files
from support import safetensors_files as files
from support.folders import flip_bit
from support.tensors import BITS, Tensor, gaussian, random_bits, relative_error

CONFIG = llama_folders.config(n_layers=1)
MODEL = llama_folders.tensors(CONFIG)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def diff(*arguments, **options):
    """The tensors that are not equal, by name."""
    result = qdist.run("diff", *arguments, "--json", **options)
    report = result.json()
    assert report["ok"] and qdist.ERROR_PREFIX not in result.stderr, result.transcript
    unequal = {tensor["name"]: tensor for tensor in report["tensors"] if tensor["result"] != "equal"}
    assert (result.status, report["equal"]) == ((1, False) if unequal else (0, True))
    assert report["counts"]["equal"] == len(report["tensors"]) - len(unequal)
    return unequal


def write(**checkpoints):
    for path, arrays in checkpoints.items():
        files.write(path, {name: Tensor.of(np.asarray(array)) for name, array in arrays.items()})


def test_every_kind_of_difference():
    w, other = (gaussian(2100, 1100, dtype="F32", seed=seed).array for seed in range(2))
    common = {"same": w[0], "empty": np.zeros((0, 3), "f4")}
    write(
        a=common | {"w": w, "shape": w[:2], "kind": w[0], "left\x1b": w[0]},
        b=common | {"w": other, "shape": w[:3], "kind": w[0].astype("c8"), "right": w[0]},
    )
    found = diff("a", "b")
    assert found == diff("a", "b", "--memory", "1MiB", ranks=3, env={"QDIST_ISA": "scalar"})
    assert {name: tensor["result"] for name, tensor in found.items()} == {
        "w": "values_differ",
        "shape": "shapes_differ",
        "kind": "types_differ",
        "left\x1b": "only_in_a",
        "right": "only_in_b",
    }
    assert found["w"]["rel_error"] == pytest.approx(relative_error(other, w), rel=1e-5)
    assert found["w"]["max_difference"] == pytest.approx(np.abs(other - w).max())
    assert found["w"]["differing"] == np.count_nonzero(other != w)
    text = qdist.run("diff", "a", "b").stdout
    assert "F32 [2,1100] against F32 [3,1100]" in text and "only in b" in text and "a and b differ" in text
    assert "\x1b" not in text and "same" not in text
    assert not qdist.run("diff", "a", "b", "-q").stdout
    assert not diff("a", "b", "--include", "same", "--include", "right", "--exclude", "r*")
    assert not diff("a", "b", "--rename", "left.=right", "--include", "right")


def test_values_count_and_types_do_not():
    values = np.array([0, 1, -2, np.nan, np.inf, -np.inf])
    write(
        a={"f": values.astype("f2"), "i": np.array([-3, 7], "i1"), "n": np.array([1, 0], "?"), "z": [0.0]},
        b={"f": values, "i": np.array([-3, 7], "i8"), "n": np.array([1, 0], "f4"), "z": [-0.0]},
    )
    assert not diff("a", "b")


def test_the_least_difference_shows():
    pairs = {
        "subnormal": (np.float32(0), np.float32(1e-45)),
        "tiny": (np.float32(1e-30), np.float32(2e-30)),
        "double": (1e-300, 2e-300),
        "last bit": (1.0, 1 + 2.0**-52),
        "huge": (np.float32(3e38), np.float32(-3e38)),
        "nan": (np.float32(1), np.float32("nan")),
        "integer": (2**62, 2**62 + 1),
        "sign": (np.int64(-1), np.uint64(2**64 - 1)),
    }
    arrays = [{name: np.ones(5000, np.asarray(p[i]).dtype) for name, p in pairs.items()} for i in range(2)]
    for name, pair in pairs.items():
        arrays[0][name][4321], arrays[1][name][4321] = pair
    write(a=arrays[0], b=arrays[1])
    found = diff("a", "b")
    assert {name: tensor["differing"] for name, tensor in found.items()} == dict.fromkeys(pairs, 1)
    assert found.pop("nan")["rel_error"] is None
    assert all(tensor["rel_error"] > 0 and tensor["max_difference"] > 0 for tensor in found.values())
    assert found["integer"]["max_difference"] == 1


def test_every_type_equals_itself_but_for_a_bit():
    tensors = {dtype: random_bits(dtype, 24, 8) for dtype in BITS}
    files.write("a", tensors)
    qdist.convert("a", "a.qd")
    assert not diff("a.qd", "a") and not diff("a", "a.qd")
    zeros = {dtype: bytes(len(tensor.data)) for dtype, tensor in tensors.items()}
    files.write("a", {dtype: Tensor(dtype, [24, 8], data) for dtype, data in zeros.items()})
    files.write("b", {dtype: Tensor(dtype, [24, 8], data[:-1] + b"\1") for dtype, data in zeros.items()})
    assert diff("a", "b").keys() == tensors.keys()


@pytest.mark.parametrize("settings", [{}, {"model_type": "gemma", "head_dim": 64}], ids=str)
def test_a_gguf_against_its_folder(settings):
    config = CONFIG | {"tie_word_embeddings": True} | settings
    model = llama_folders.tensors(config)
    model["model.norm.weight"] = Tensor.of(model["model.norm.weight"].array / 4096)
    llama_folders.write("a", config, model)
    qdist.convert("a", "a.gguf")
    assert not diff("a", "a.gguf") and not diff("a.gguf", "a")
    name = "model.layers.0.self_attn.q_proj.weight"
    llama_folders.write("b", config, model | {name: gaussian(256, 256, seed=1)})
    assert list(diff("b", "a.gguf")) == [name]


@pytest.mark.parametrize("output", ["q.gguf --scheme q8_0", "q.qd --scheme int4", "q --to hf --scheme fp8"])
def test_quantized_against_floats(output):
    path, *options = output.split()
    llama_folders.write("a", CONFIG, MODEL)
    errors = qdist.column(qdist.convert("a", path, *options), "rel_error")
    found = diff("a", path)
    assert sorted(tensor["rel_error"] for tensor in found.values()) == pytest.approx(
        sorted(error for error in errors.values() if error), rel=1e-3
    )
    assert diff(path, "a").keys() == found.keys()
    assert not diff(path, path)


def test_an_archive_equals_what_it_restores_to():
    llama_folders.write("a", CONFIG, MODEL)
    qdist.convert("a", "a.qd", "--scheme", "int8")
    qdist.restore("a.qd", "rounded.safetensors")
    qdist.restore("a.qd", "exact.safetensors", "--dtype", "f32")
    assert not diff("a.qd", "rounded.safetensors") and not diff("exact.safetensors", "a.qd")


def test_fused_against_separate_experts():
    config = CONFIG | {"model_type": "qwen3_moe", "num_local_experts": 3}
    model = llama_folders.write("separate", config)
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    llama_folders.write("fused", config, llama_folders.fuse_experts(model | {name: gaussian(512, 256)}))
    assert list(diff("separate", "fused")) == list(diff("fused", "separate")) == [name]


def test_a_head_that_only_one_stores():
    tied = CONFIG | {"tie_word_embeddings": True}
    without = {name: tensor for name, tensor in MODEL.items() if name != HEAD}
    llama_folders.write("once", tied, without)
    llama_folders.write("twice", tied, MODEL | {HEAD: MODEL[EMBEDDING]})
    llama_folders.write("untied", CONFIG, MODEL)
    llama_folders.write("headless", CONFIG, without)
    assert not diff("once", "twice") and not diff("twice", "once")
    assert diff("once", "untied")[HEAD]["result"] == "values_differ"
    assert diff("headless", "untied")[HEAD]["result"] == "only_in_b"


def test_a_trainers_checkpoint_with_like():
    llama_folders.write("a", CONFIG, MODEL)
    state = {f"state_dict.{name}": tensor for name, tensor in MODEL.items()}
    torch_files.write("last.ckpt", state | {"optimizer.state.0.exp_avg": gaussian(4)})
    assert not diff("last.ckpt", "a", "--like", "a")
    assert not diff("last.ckpt", "last.ckpt")


@pytest.mark.parametrize("suffix", ["pt", "qd"])
def test_trouble_is_no_difference(suffix):
    tensor = gaussian(64, 64)
    files.write("good", {"w": tensor})
    qdist.convert("good", "bad", "--to", suffix)
    flip_bit("bad", Path("bad").read_bytes().index(tensor.data) + 100)
    for paths in (["good", "bad"], ["bad", "good"], ["good", "absent"]):
        result = qdist.run("diff", *paths, "--json")
        qdist.assert_failed(result, "CRC|checksum|absent")
        report = result.json()
        assert (report["ok"], report["equal"]) == (False, None)
        assert report["error"] in result.error
    qdist.refuses("diff", "good", "good", "--include", "x", saying="matches no tensor", status=2)
