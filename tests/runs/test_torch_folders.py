"""Hugging Face folders whose weights are torch files."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import hf_folders, qdist, safetensors_files, torch_files
from support.folders import file_names, write_files
from support.tensors import Tensor
from support.torch_files import storage, view

INDEX = "pytorch_model.bin.index.json"
FIRST, SECOND = (f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2))
EMBEDDING, NORM = Tensor.of(np.arange(8, dtype=np.float32)), Tensor.of(np.ones(8, np.float32))
TENSORS = {"embed": EMBEDDING, "head": EMBEDDING, "norm": NORM}
WEIGHT_MAP = {"embed": FIRST, "head": FIRST, "norm": SECOND, "norm._extra_state": SECOND}


def write_index(weight_map):
    Path("in", INDEX).write_text(json.dumps({"metadata": {"total_size": 64}, "weight_map": weight_map}))


@pytest.fixture(autouse=True)
def folder(in_an_empty_folder):
    Path("in").mkdir()
    write_files(Path("in"), {"config.json": b"{}"})
    whole = view(storage("0", 8), (8,))
    torch_files.write_zip(f"in/{FIRST}", {"embed": whole, "head": whole}, {"0": EMBEDDING.data})
    torch_files.write_zip(f"in/{SECOND}", {"norm": whole, "norm._extra_state": None}, {"0": NORM.data})
    write_index(WEIGHT_MAP)


def test_restore_gives_the_same_form():
    assert qdist.convert("in", "out.qd")["source_format"] == "hf-bin"
    qdist.restore("out.qd", "back", ranks=2)
    assert file_names("back") == file_names("in")
    assert Path("back", INDEX).read_bytes() == Path("in", INDEX).read_bytes()
    assert torch_files.read(f"back/{FIRST}") == {"embed": EMBEDDING, "head": EMBEDDING}
    assert Path("back", FIRST).read_bytes().count(EMBEDDING.data) == 1
    assert torch_files.read(f"back/{SECOND}") == {"norm": NORM, "norm._extra_state": None}


def test_safetensors_shards_get_each_tied_name_and_the_usual_file_name():
    report = qdist.convert("in", "out", "--to", "hf")
    assert sorted(file_names("out")) == ["config.json", "model.safetensors"]
    assert hf_folders.read("out") == TENSORS
    assert "objects that are not tensors" in " ".join(report["notes"])


def test_new_shards_keep_a_tied_name_with_its_owner():
    whole, other = view(storage("0", 8), (8,)), view(storage("1", 8), (8,))
    root = {"embed": whole, "norm": other, "head": whole}
    torch_files.write_zip("in.pt", root, {"0": EMBEDDING.data, "1": NORM.data})
    qdist.convert("in.pt", "out", "--to", "hf-bin", "--shard-size", "32")
    weight_map = json.loads(Path("out", INDEX).read_bytes())["weight_map"]
    assert weight_map == {"embed": FIRST, "head": FIRST, "norm": SECOND}
    assert torch_files.read(f"out/{FIRST}") | torch_files.read(f"out/{SECOND}") == TENSORS


def test_new_shards_say_what_they_leave_out():
    report = qdist.convert("in", "out", "--to", "hf-bin", "--shard-size", "1GB")
    assert torch_files.read("out/pytorch_model.bin") == TENSORS
    assert "objects that are not tensors" in " ".join(report["notes"])


def test_the_index_decides_between_shards_even_against_an_owner():
    torch_files.write(f"in/{SECOND}", {"embed": NORM, "norm": NORM})
    write_index({"embed": SECOND, "head": FIRST, "norm": SECOND})
    qdist.convert("in", "out.pt")
    assert torch_files.read("out.pt") == {"head": EMBEDDING, "embed": NORM, "norm": NORM}


@pytest.mark.parametrize(("name", "chosen"), [("model", "hf"), ("adapter_model", "hf-bin")])
def test_safetensors_win_only_under_the_usual_name(name, chosen):
    safetensors_files.write(f"in/{name}.safetensors", TENSORS)
    assert qdist.inspect("in")["format"] == chosen


def test_replacing_a_folder_leaves_no_weights_that_a_loader_would_prefer():
    qdist.convert("in", "out", "--to", "hf")
    qdist.convert("in", "out", "--to", "hf-bin", "--force")
    assert file_names("out") == file_names("in")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: write_index(WEIGHT_MAP | {"gone": FIRST}), ["'gone'", "stale"]),
        (lambda: write_index(WEIGHT_MAP | {"head": SECOND}), ["'head'", "stale"]),
        (lambda: write_index({"embed": "../other.bin"}), "inside the folder"),
        (lambda: Path("in", SECOND).unlink(), [SECOND, "missing"]),
        (lambda: Path("in", INDEX).unlink(), [INDEX, "missing"]),
        (lambda: Path("in", SECOND).write_bytes(Path("in", FIRST).read_bytes()[:200]), [SECOND, "truncated"]),
        (lambda: Path("in", SECOND).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs"),
    ],
)
def test_a_damaged_folder_is_refused(damage, words):
    damage()
    qdist.refuses("inspect", "in", saying=words)
