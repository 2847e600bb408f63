"""FBTT-Embedding's state dicts as dictionaries of numpy arrays."""

import json
import math
from pathlib import Path

import numpy as np

from support import torch_files, trains
from support.tensors import Tensor


def random_module(p, q, ranks, n_tables=1, seed=0):
    """Multiples of 1/8, whose products are exact in any order."""
    generator, r = np.random.default_rng(seed), [1, *ranks, 1]
    keys = {
        "L": np.array([math.prod(p[k + 1 :]) for k in range(len(p))], np.int64),
        "hashtbl": np.zeros(0, np.int64),
        "cache_state": np.zeros(0, np.int32),
    }
    for k in range(len(p)):
        eighths = generator.integers(-8, 9, (n_tables, p[k], r[k] * q[k] * r[k + 1]))
        keys[f"tt_cores.{k}"] = (eighths / 8).astype(np.float32)
    return keys | {f"optimizer_state.optimizer_state{k}": np.zeros(0, np.float32) for k in range(len(p))}


def with_cache(module, n_columns):
    """Row 4 is line 0 and row 0 is line 2. Row 3 was counted but not cached, and line 1 is stale."""
    return module | {
        "hashtbl": np.array([-1, 4, 3, -1, 0], np.int64),
        "cache_freq": np.zeros(5, np.int64),
        "cache_state": np.array([-1, 0, -1, 1, 2], np.int32),
        "cache_weight": 100 + np.arange(3 * n_columns, dtype=np.float32).reshape(3, n_columns),
    }


def table_of(module, q, table=0):
    """With its padding, and with the cached rows in place."""
    cores, rank = [], 1
    for k, factor in enumerate(q):
        core = module[f"tt_cores.{k}"][table].astype(np.float64)
        cores.append(core.reshape(len(core), rank, factor, -1))
        rank = cores[-1].shape[3]
    rows = trains.contract(cores).astype(np.float32)
    for row, line in zip(module.get("hashtbl", []), module.get("cache_state", []), strict=True):
        if row >= 0 and line >= 0:
            rows[row] = module["cache_weight"][line]
    return rows


def under(name, module):
    return {f"{name}.{key}": array for key, array in module.items()}


def within(name, arrays):
    return {
        key.removeprefix(f"{name}."): array for key, array in arrays.items() if key.startswith(f"{name}.")
    }


def tensors_of(arrays):
    return {name: Tensor.of(array) for name, array in arrays.items()}


def write_folder(folder, arrays, arguments):
    Path(folder).mkdir()
    torch_files.write(Path(folder, "state_dict.pt"), tensors_of(arrays))
    modules = {name: {"arguments": given} for name, given in arguments.items()}
    Path(folder, "fbtt.json").write_text(json.dumps({"modules": modules}))


def read_folder(folder):
    """The arrays, and each module's arguments."""
    arrays = {name: tensor.array for name, tensor in torch_files.read(Path(folder, "state_dict.pt")).items()}
    modules = json.loads(Path(folder, "fbtt.json").read_text())["modules"]
    return arrays, {name: module["arguments"] for name, module in modules.items()}
