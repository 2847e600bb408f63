"""PEFT's LoRA adapters made without peft, and what merging one gives in F64."""

import json

import numpy as np

from support import safetensors_files
from support.folders import write_files
from support.tensors import Tensor, gaussian

PREFIX = "base_model.model."


def factors(weights, rank=4, seed=0, dtype="F32", dora=False, ending="_proj.weight"):
    """For each weight whose name has that ending."""
    tensors = {}
    for name, weight in weights.items():
        if name.endswith(ending):
            module, (n_rows, n_cols) = PREFIX + name.removesuffix(".weight"), weight.shape
            tensors[f"{module}.lora_A.weight"] = gaussian(rank, n_cols, dtype=dtype, seed=(seed, name, "A"))
            tensors[f"{module}.lora_B.weight"] = gaussian(n_rows, rank, dtype=dtype, seed=(seed, name, "B"))
            if dora:
                lengths = 0.5 + gaussian(n_rows, dtype="F32", seed=(seed, name)).array
                tensors[f"{module}.lora_magnitude_vector"] = Tensor.of(lengths)
    return tensors


def write_config(folder, **config):
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 32} | config
    write_files(folder, {"adapter_config.json": json.dumps(config).encode()})


def write(folder, tensors, **config):
    write_config(folder, **config)
    safetensors_files.write(f"{folder}/adapter_model.safetensors", tensors)
    return tensors


def merged(weights, adapter, scale=8):
    values = {
        name: np.array(getattr(tensor, "array", tensor), np.float64) for name, tensor in weights.items()
    }
    for name in values:
        module = PREFIX + name.removesuffix(".weight")
        if a := adapter.get(f"{module}.lora_A.weight"):
            values[name] += scale * np.float64(adapter[f"{module}.lora_B.weight"].array) @ np.float64(a.array)
        if lengths := adapter.get(f"{module}.lora_magnitude_vector"):
            values[name] *= (lengths.array / np.linalg.norm(values[name], axis=1))[:, None]
    return values
