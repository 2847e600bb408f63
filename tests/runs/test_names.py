"""Awkward tensor names and paths work, and none escapes the output."""

import os
import re
from pathlib import Path

import pytest

from support import catalog, hf_folders, qdist, safetensors_files
from support.folders import file_names, snapshot
from support.tensors import gaussian, small_model

NAMES = [
    *(
        "",
        ".",
        "..",
        "/",
        "a",
        "a/b",
        "a/b/c",
        "a//b",
        "a/",
        "/a",
        "./a",
        "a/../b",
        "../../escaped",
        "a%2Fb",
        "%",
    ),
    *(
        "kernel:0",
        "it's",
        'say "hi"',
        "back\\slash",
        "%s%n",
        " ",
        "*",
        "Case",
        "case",
        "w",
        "w/scales",
        "w.scales",
    ),
    *("new\nline", "tab\t", "\r", "\x01\x7f", "\x1b[2J", "\u202eright to left", "é", "e\u0301", "权重", "😀"),
    *("manifest.jsonl", ".qdist", "n" * 4096, "/".join("deep" * 25)),
]
TENSORS = {name: gaussian(2, 8, seed=i) for i, name in enumerate(NAMES)}
PATHS = {
    "colon": "ufs:run:1",
    "quotes": 'it\'s "a" $model *',
    "control characters": "new\nline\x1b[0m",
    "non-ASCII": "modèle 权重 %s",
    "long": "/".join(["p" * 200] * 3),
}


@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_names_go_there_and_back(form):
    Path("a/b").mkdir(parents=True)
    safetensors_files.write("in.safetensors", TENSORS)
    options = ["--shard-size", "500"] if form is catalog.HF else []
    qdist.convert("in.safetensors", *form.output("a/b/there"), *options, ranks=2)
    assert all(name.startswith("a/b/there") for name in file_names(".") - {"in.safetensors"})
    report = qdist.convert(form.path("a/b/there"), "back.safetensors")
    assert safetensors_files.read("back.safetensors") == TENSORS
    assert qdist.column(report, "name").keys() == TENSORS.keys()


def test_the_parts_of_quantized_tensors_do_not_collide_with_other_names():
    safetensors_files.write("in.safetensors", TENSORS)
    qdist.convert("in.safetensors", "out.qd", "--rule", "*=int8")
    errors = qdist.column(qdist.verify("out.qd", "--against", "in.safetensors"), "rel_error")
    assert errors.keys() == TENSORS.keys()
    assert max(errors.values()) < 0.01


def test_control_characters_do_not_reach_the_terminal():
    safetensors_files.write("in.safetensors", TENSORS)
    listing = qdist.succeeds("inspect", "in.safetensors").stdout
    summary = qdist.succeeds("convert", "in.safetensors", "out.qd", "--rule", "*=int8", "-v").stdout
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f\u202e]|new\nline", listing + summary)
    assert "权重" in listing


def test_an_error_about_an_awkward_name_stays_on_one_line():
    safetensors_files.write("in.safetensors", {"a\n\x1b[2Jb": gaussian(64, 64).with_value(0, float("nan"))})
    result = qdist.refuses(
        "convert", "in.safetensors", "out.qd", "--scheme", "int8", saying=["NaN", "--rule"]
    )
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize("folder", PATHS.values(), ids=PATHS)
def test_awkward_paths_work_through_mpi_io(folder):
    Path(folder).mkdir(parents=True)
    stem = f"{folder}/{Path(folder).name}"
    catalog.H5.write(f"{stem}.h5", small_model())
    assert qdist.convert(f"{stem}.h5", f"{stem}.qd", ranks=2)["output"] == f"{stem}.qd"
    qdist.restore(f"{stem}.qd", stem, "--to", "hf")
    assert hf_folders.read(stem) == small_model()


def test_a_path_that_is_not_utf8_still_gives_valid_json():
    path = os.fsdecode(b"caf\xe9.safetensors")
    safetensors_files.write(path, small_model())
    assert qdist.convert(path, "out.qd")["input"].startswith("caf")


def test_awkward_side_file_names_come_back():
    files = {f"{name}/{name.split('/')[0]}.txt": name.encode() for name in PATHS.values()}
    files |= {"weights.txt": b"1", "manifest.jsonl": b"2", "files/checksums.txt": b"3", "..txt": b"4"}
    hf_folders.write("in", small_model(), side_files=files)
    qdist.convert("in", "out.qd")
    qdist.restore("out.qd", "back")
    assert file_names("back") == file_names("in")
    assert all(snapshot(Path("back", name)) == snapshot(Path("in", name)) for name in files)
