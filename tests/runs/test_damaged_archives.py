"""Damage anywhere in an archive is found, and damage to a tensor is put down to that tensor."""

import itertools
import os
import random
import shutil
from pathlib import Path

import h5py
import pytest

from support import hf_folders, qdist, released_archives, safetensors_files
from support.archive_reader import Archive
from support.folders import flip_bit, snapshot
from support.tensors import gaussian, small_model

RECIPE = ["--scheme", "int8", "--rule", "embed.*=int4:asym", "--rule", "lm_head.*=fp8:block=128"]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    hf_folders.write(folder / "in", small_model())
    qdist.convert(folder / "in", folder / "model.qd", *RECIPE)
    return Archive(folder / "model.qd")


def damage(archive, offset, bit=0):
    shutil.copy(archive.path, "bad.qd")
    flip_bit("bad.qd", offset, bit)


@pytest.mark.parametrize("name", ["embed.weight", "lm_head.weight", "layers.0.mlp.weight", "steps"])
def test_a_flipped_bit_in_any_part_names_its_tensor(sound, name):
    choose = random.Random(name).randrange
    for part in sound.tensors[name]["parts"]:
        damage(sound, part["offset"] + choose(part["bytes"]), choose(8))
        qdist.refuses("verify", "bad.qd", saying=[f"'{name}'", "checksum"])
        qdist.refuses("restore", "bad.qd", "out", saying=[f"'{name}'", "checksum"])


@pytest.mark.parametrize("scheme", ["none", "int4", "fp8:block=128"])
def test_converting_does_not_launder_a_flipped_bit(scheme):
    safetensors_files.write("in.safetensors", {"sound": gaussian(64, 64), "struck": gaussian(1500, 3001)})
    qdist.convert("in.safetensors", "bad.qd", "--scheme", "int8")
    codes = Archive("bad.qd").tensors["struck"]["parts"][0]
    flip_bit("bad.qd", codes["offset"] + codes["bytes"] - 1)
    qdist.refuses("convert", "bad.qd", "out.qd", "--scheme", scheme, saying=["'struck'", "checksum"], ranks=3)


def test_a_flipped_bit_anywhere_else_fails_verify(sound):
    """One seeded bit of every header, member and padding, and more of HDF5's metadata."""
    choose = random.Random(0).randrange
    size = sound.path.stat().st_size
    edges = {0, size}
    for member in sound.members.values():
        edges |= {member.offset, member.offset_data, member.offset_data + member.size}
    edges = sorted(edges)
    offsets = [choose(start, end) for start, end in itertools.pairwise(edges)]
    offsets += [0, 4096, size - 1, *(choose(4096, 8192) for _ in range(4)), *(choose(size) for _ in range(6))]
    for offset in offsets:
        damage(sound, offset, choose(8))
        result = qdist.run("verify", "bad.qd")
        assert result.status == qdist.FAILED, f"a flip at byte {offset} went unseen"
        qdist.assert_failed(result, "bad.qd")


@pytest.mark.parametrize("member", ["files/tokenizer.model", "manifest.jsonl", "checksums.bin"])
def test_a_flipped_bit_in_a_member_fails_restore(sound, member):
    damage(sound, sound.members[member].offset_data + sound.members[member].size // 2)
    qdist.refuses("restore", "bad.qd", "out", saying=[member.removeprefix("files/"), "checksum"], ranks=2)


def test_verify_reports_damage_as_json(sound):
    damage(sound, sound.tensors["steps"]["parts"][0]["offset"])
    report = qdist.refuses("verify", "bad.qd", "--json", saying="'steps'", ranks=2).json()
    assert report["ok"] is False
    assert "'steps'" in report["error"]


def test_sound_tensors_can_be_rescued_and_inspect_reads_no_data(sound):
    damage(sound, sound.tensors["steps"]["parts"][0]["offset"])
    assert qdist.inspect("bad.qd")["tensors"] == qdist.inspect(sound.path)["tensors"]
    qdist.restore("bad.qd", "out", "--exclude", "steps")
    assert hf_folders.read("out").keys() == small_model().keys() - {"steps"}


@pytest.mark.parametrize("member", ["weights.h5", "manifest.jsonl", "files/tokenizer.model"])
def test_a_truncated_archive_is_refused(sound, member):
    shutil.copy(sound.path, "bad.qd")
    os.truncate("bad.qd", sound.members[member].offset_data + sound.members[member].size // 2)
    qdist.refuses("restore", "bad.qd", "out", saying=["bad.qd", "truncated"])


def test_bytes_after_the_end_fail_verify(sound):
    Path("bad.qd").write_bytes(sound.path.read_bytes() + b"x")
    qdist.refuses("verify", "bad.qd", saying="bad.qd")


def test_h5py_may_open_an_archive_for_writing(sound):
    shutil.copy(sound.path, "opened.qd")
    h5py.File("opened.qd", "r+").close()
    assert Path("opened.qd").read_bytes() == sound.content


def test_an_archive_that_h5py_added_to_still_restores_but_fails_verify(sound):
    shutil.copy(sound.path, "edited.qd")
    with h5py.File("edited.qd", "r+") as file:
        file["added"] = gaussian(500, dtype="F32").array
        file.attrs["note"] = "mine"
    qdist.refuses("verify", "edited.qd", saying=["edited", "convert"])
    qdist.restore("edited.qd", "from-edited")
    qdist.restore(sound.path, "from-sound")
    assert snapshot("from-edited") == snapshot("from-sound")


def test_a_version_1_archive_that_h5py_cut_short_names_that_cause():
    shutil.copy(released_archives.FOLDER / "int8.qd", "bad.qd")
    h5py.File("bad.qd", "r+").close()
    qdist.refuses("restore", "bad.qd", "out", saying=["manifest", "r+", "version 1"])
