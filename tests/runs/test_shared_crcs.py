"""A storage that several of the output's tensors share is read once, and all of it is checked."""

import json
import re
from pathlib import Path

import pytest

from support import llama_folders, megatron_files, qdist, torch_files
from support.tensors import Tensor

QKV = "decoder.layers.self_attention.linear_qkv.weight"
TO_ARCHIVE = ["--to", "qd", "--like", "like"]


def write(**sizes):
    config = llama_folders.config(**sizes)
    weights = {name: tensor.array for name, tensor in llama_folders.tensors(config).items()}
    model = megatron_files.saved(megatron_files.whole_model(weights, config, padding=32))
    Path("like").mkdir()
    Path("like/config.json").write_text(json.dumps(config))
    torch_files.write("in.pt", {name: Tensor.of(array) for name, array in model.items()})
    return model


def count_read_bytes(*arguments):
    """Linux adds a child's counts to those of the process that waited for it."""

    def so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = so_far()
    qdist.convert(*arguments)
    return so_far() - before


def test_each_byte_is_read_once():
    write(width=512, ffn=2048, vocabulary=2000)
    copied = count_read_bytes("in.pt", "out.safetensors")
    assert (
        count_read_bytes("in.pt", "out", "--to", "hf", "--like", "like")
        < copied + Path("in.pt").stat().st_size / 20
    )


@pytest.mark.parametrize(
    ("name", "share", "options", "ranks"),
    [
        (QKV, 0, [], None),
        (QKV, 0.2, ["--exclude", "*.k_proj.*", "--exclude", "*.v_proj.*"], None),
        (QKV, 0.999, ["--scheme", "nvfp4"], 2),
        (QKV, 0.999, ["--exclude", "*.v_proj.*"], None),
        ("decoder.layers.mlp.linear_fc1.weight", 0.6, ["--scheme", "int8"], None),
        (megatron_files.EMBEDDING, 0.999, [], None),
    ],
)
def test_damage_is_found_wherever_it_lies(name, share, options, ranks):
    storage = write()[name].tobytes()
    qdist.convert("in.pt", "sound", *TO_ARCHIVE, *options, ranks=ranks)
    data = bytearray(Path("in.pt").read_bytes())
    data[data.index(storage) + 2 * int(share * len(storage) / 2)] ^= 1
    Path("in.pt").write_bytes(data)
    qdist.refuses(
        "convert", "in.pt", "out", *TO_ARCHIVE, *options, saying=["in.pt", "wrong CRC"], ranks=ranks
    )
