"""Writes and reads Hugging Face folders."""

import json
from pathlib import Path

from support import safetensors_files
from support.folders import write_files

INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"

# A config that was parsed and printed again would lose its spacing, its Infinity or its long integer.
SIDE_FILES = {
    "config.json": b'{ "model_type":"llama",\n\t"limit": Infinity, "max": 1000000000000000019884624838656 }',
    "tokenizer.model": bytes(range(256)) * 5,
    "README.md": "# Modèle\r\n".encode(),
    "empty.txt": b"",
    "1_Pooling/config.json": b"{}\n",
}


def shard_name(number, n_shards):
    return f"model-{number:05}-of-{n_shards:05}.safetensors"


def write(folder, tensors, n_shards=2, side_files=SIDE_FILES):
    folder = Path(folder)
    folder.mkdir(parents=True)
    write_files(folder, side_files)
    if n_shards == 1:
        safetensors_files.write(folder / SINGLE_SHARD, tensors, {"format": "pt"})
        return
    weight_map = {
        name: shard_name(1 + i * n_shards // len(tensors), n_shards) for i, name in enumerate(tensors)
    }
    for shard in set(weight_map.values()):
        held = {name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}
        safetensors_files.write(folder / shard, held, {"format": "pt"})
    write_index(folder, weight_map, sum(len(tensor.data) for tensor in tensors.values()))


def write_index(folder, weight_map, total_size=0):
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    Path(folder, INDEX).write_text(json.dumps(index, indent=2))


def read_index(folder):
    return json.loads(Path(folder, INDEX).read_bytes())


def read_shards(folder):
    """The tensors of each shard, once the index is seen to agree with them."""
    folder = Path(folder)
    if not (folder / INDEX).exists():
        return {SINGLE_SHARD: safetensors_files.read(folder / SINGLE_SHARD)}
    index = read_index(folder)
    shards = {shard: safetensors_files.read(folder / shard) for shard in set(index["weight_map"].values())}
    held = [(name, shard) for shard, tensors in shards.items() for name in tensors]
    assert sorted(held) == sorted(index["weight_map"].items())
    assert index["metadata"]["total_size"] == sum(len(shards[shard][name].data) for name, shard in held)
    return shards


def read(folder):
    return {name: tensor for shard in read_shards(folder).values() for name, tensor in shard.items()}
