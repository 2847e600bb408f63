"""BF16 safetensors files that `qdist synth` cannot make: sparse, or of chosen values and shapes."""

import json
import math
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Shapes = Mapping[str, Sequence[int]]
BF16_BYTES = 2


def to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Rounds finite values to the nearest, ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def from_bf16(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def gaussian_bf16(shape: Sequence[int]) -> NDArray[np.uint16]:
    """Seeded weights of a trained model's usual magnitude."""
    return to_bf16(np.random.default_rng(0).normal(0, 0.02, shape).astype(np.float32))


def expert_names(n_tensors: int) -> list[str]:
    return [f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.up_proj.weight" for i in range(n_tensors)]


def data_bytes(shapes: Shapes) -> int:
    return BF16_BYTES * sum(math.prod(shape) for shape in shapes.values())


def header(shapes: Shapes) -> bytes:
    entries = {}
    offset = 0
    for name, shape in shapes.items():
        end = offset + BF16_BYTES * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_sparse(path: Path, shapes: Shapes) -> None:
    """All zeros, taking no space."""
    os.truncate(path, path.write_bytes(header(shapes)) + data_bytes(shapes))


def write_copies(path: Path, names: Sequence[str], tensor: NDArray[np.uint16]) -> None:
    """The same tensor under each name."""
    with path.open("wb") as file:
        file.write(header(dict.fromkeys(names, tensor.shape)))
        for _ in names:
            file.write(tensor.data)


def map_tensors(path: Path) -> dict[str, NDArray[np.uint16]]:
    """The tensors of a BF16 file, as views of one memory map."""
    with path.open("rb") as file:
        (header_bytes,) = struct.unpack("<Q", file.read(8))
        entries = json.loads(file.read(header_bytes))
    entries.pop("__metadata__", None)
    data = np.memmap(path, dtype=np.uint8, mode="r", offset=8 + header_bytes)
    return {
        name: data[slice(*entry["data_offsets"])].view(np.uint16).reshape(entry["shape"])
        for name, entry in entries.items()
    }
