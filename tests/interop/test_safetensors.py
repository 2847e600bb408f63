"""The real safetensors library reads what qdist writes, and the other way round."""

from pathlib import Path

import safetensors
import torch
from safetensors.torch import load_file, save_file

from support import hf_folders, qdist, safetensors_files
from support.tensors import BITS, Tensor, random_bits, small_model

TORCH_TYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
]


def seeded_normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def contents(tensors):
    return {name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist()) for name, t in tensors.items()}


def test_torch_tensors_and_metadata_go_through_an_archive():
    shapes = [(), (0, 3), (7, 33)]
    tensors = {
        f"{kind}/é{shape}": (9 * seeded_normal(*shape).abs()).to(kind)
        for kind in TORCH_TYPES
        for shape in shapes
    }
    metadata = {"format": "pt", "note": "ü\n"}
    save_file(tensors, "in.safetensors", metadata)
    qdist.convert("in.safetensors", "out.qd", ranks=2)
    qdist.restore("out.qd", "back.safetensors", ranks=3)
    assert contents(load_file("back.safetensors")) == contents(tensors)
    with safetensors.safe_open("back.safetensors", "pt") as file:
        assert file.metadata() == metadata


def test_the_loader_accepts_every_dtype():
    tensors = {dtype: random_bits(dtype, 3, 4) for dtype in BITS}
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "out.safetensors")
    loaded = safetensors.deserialize(Path("out.safetensors").read_bytes())
    assert {name: Tensor(entry["dtype"], entry["shape"], entry["data"]) for name, entry in loaded} == tensors


def test_the_loader_finds_each_tensor_where_the_index_says():
    safetensors_files.write("in.safetensors", small_model())
    qdist.convert("in.safetensors", "out", "--to", "hf", "--shard-size", "70KB")
    found = {name: shard.name for shard in Path("out").glob("*.safetensors") for name in load_file(shard)}
    assert found == hf_folders.read_index("out")["weight_map"]
    assert found.keys() == small_model().keys()


def test_casts_round_as_torch_does():
    magnitudes = torch.logspace(-44, 3, 64)[:, None]
    weights = seeded_normal(64, 999) * magnitudes
    save_file({"f16": weights, "bf16": weights.clone()}, "in.safetensors")
    qdist.convert("in.safetensors", "out.safetensors", "--rule", "f16=f16", "--rule", "bf16=bf16")
    assert contents(load_file("out.safetensors")) == contents(
        {"f16": weights.half(), "bf16": weights.bfloat16()}
    )
