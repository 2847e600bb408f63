"""Hugging Face folders as a source and as a sink."""

import os
from pathlib import Path

import pytest

from support import hf_folders, qdist, safetensors_files
from support.folders import file_names, snapshot, write_files
from support.hf_folders import INDEX, SIDE_FILES, SINGLE_SHARD, shard_name
from support.tensors import gaussian, random_bits, small_model


def through_an_archive(source):
    report = qdist.convert(source, "model.qd")
    qdist.restore("model.qd", "back")
    return report


def side_files(folder):
    return {name: Path(folder, name).read_bytes() for name in file_names(folder) if "safetensors" not in name}


@pytest.mark.parametrize("n_shards", [1, 3])
def test_a_folder_comes_back_with_its_shards_and_side_files(n_shards):
    hf_folders.write("in", small_model(), n_shards)
    through_an_archive("in")
    assert file_names("back") == file_names("in")
    assert hf_folders.read_shards("back") == hf_folders.read_shards("in")
    assert side_files("back") == SIDE_FILES


def test_the_index_is_followed_and_a_new_folder_leaves_out_other_weights():
    hf_folders.write("in", small_model())
    write_files("in", dict.fromkeys(["pytorch_model.bin", "tf_model.h5", "onnx/model.onnx"], b"other"))
    safetensors_files.write("in/consolidated.safetensors", {"embed.weight": gaussian(3)})
    notes = " ".join(qdist.convert("in", "out", "--to", "hf")["notes"])
    assert hf_folders.read("out") == small_model()
    assert file_names("out") == {*SIDE_FILES, INDEX, shard_name(1, 2), shard_name(2, 2)}
    assert "consolidated.safetensors" in notes


def test_a_tensor_that_the_index_puts_elsewhere_is_named_and_left_out():
    hf_folders.write("in", small_model())
    last = Path("in", shard_name(2, 2))
    safetensors_files.write(last, safetensors_files.read(last) | {"embed.weight": gaussian(3)})
    assert "embed.weight" in " ".join(through_an_archive("in")["notes"])
    assert hf_folders.read("back") == small_model()


def test_a_side_file_larger_than_the_memory_limit_is_kept():
    files = {"tokenizer.json": random_bits("U8", 5_000_001).data}
    hf_folders.write("in", small_model(), side_files=files)
    qdist.convert("in", "model.qd", "--memory", "1M")
    qdist.restore("model.qd", "back", "--memory", "1M")
    assert snapshot("back/tokenizer.json") == snapshot("in/tokenizer.json")


def test_the_hubs_cache_of_symbolic_links_is_read():
    hf_folders.write("cache/snapshots/main", small_model())
    Path("cache/blobs").mkdir()
    for number, name in enumerate(file_names("cache/snapshots/main")):
        link, blob = Path("cache/snapshots/main", name), Path(f"cache/blobs/{number}")
        link.rename(blob)
        link.symlink_to(os.path.relpath(blob, link.parent))
    through_an_archive("cache/snapshots/main/")
    assert hf_folders.read("back") == small_model()
    assert side_files("back") == SIDE_FILES
    assert not any(path.is_symlink() for path in Path("back").rglob("*"))


def test_a_pipe_or_a_loop_of_links_in_the_folder_does_no_harm():
    hf_folders.write("in", small_model())
    os.mkfifo("in/pipe")
    Path("in/loop").symlink_to(".")
    through_an_archive("in")
    assert side_files("back") == SIDE_FILES


def test_an_index_saved_on_windows_is_read():
    hf_folders.write("in", small_model())
    index = Path("in", INDEX)
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    qdist.convert("in", "out.safetensors")
    assert safetensors_files.read("out.safetensors") == small_model()


@pytest.mark.parametrize(("size", "limit"), [("64KB", 64_000), ("64K", 65_536), ("1", 1)])
def test_shard_size_cuts_anew_and_never_splits_a_tensor(size, limit):
    tensors = {f"t{i}": random_bits("U8", 16_384, seed=i) for i in range(12)}
    hf_folders.write("in", tensors)
    qdist.convert("in", "out", "--to", "hf", "--shard-size", size, ranks=2)
    shards = hf_folders.read_shards("out")
    n_shards = 12 // max(1, limit // 16_384)
    assert set(shards) == {shard_name(i + 1, n_shards) for i in range(n_shards)}
    assert {len(shard) for shard in shards.values()} == {12 // n_shards}
    assert hf_folders.read("out") == tensors


def test_a_single_shard_has_no_index():
    hf_folders.write("in", small_model(), 3)
    qdist.convert("in", "out", "--to", "hf", "--shard-size", "1GB")
    assert file_names("out") == {*SIDE_FILES, SINGLE_SHARD}


def test_shards_that_a_filter_empties_are_not_written():
    hf_folders.write("in", small_model(), 3)
    qdist.convert("in", "out", "--to", "hf", "--include", "embed.*", "--include", "steps")
    shards = {shard: list(tensors) for shard, tensors in hf_folders.read_shards("out").items()}
    assert shards == {shard_name(1, 3): ["embed.weight"], shard_name(3, 3): ["steps"]}


def test_shards_say_that_they_hold_torch_tensors():
    safetensors_files.write("in.safetensors", small_model())
    qdist.convert("in.safetensors", "out", "--to", "hf")
    assert safetensors_files.read_metadata(Path("out", SINGLE_SHARD)) == {"format": "pt"}


@pytest.mark.parametrize("output", ["out.safetensors", "out.h5"])
def test_a_format_without_side_files_says_what_it_left_out(output):
    hf_folders.write("in", small_model(), side_files={"config.json": b"{}"})
    result = qdist.succeeds("convert", "in", output)
    assert "config.json" in result.stderr
