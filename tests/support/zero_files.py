"""DeepSpeed's checkpoints: real ones from a fixture, and ones of any size that are written without torch."""

import math
import tarfile
from pathlib import Path

import numpy as np

from support import qdist, torch_files
from support.tensors import Tensor

FIXTURE = qdist.REPOSITORY / "tests/data/training/deepspeed.tar.xz"


def unpack(folder):
    """What scripts/oracles/deepspeed_zero.py made."""
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(folder, filter="data")


def state_name(rank, stage=3):
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" if stage == 3 else "mp_rank_00_model_states.pt"


def optimizer_name(rank):
    return f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def save(path, root, **options):
    """Each array in the tree gets a storage of its own."""
    storages = {}

    def pickled(value):
        if isinstance(value, np.ndarray):
            key, tensor = str(len(storages)), Tensor.of(value)
            storages[key] = tensor.data
            storage = torch_files.storage(key, value.size, tensor.dtype)
            return torch_files.view(storage, value.shape, dtype=tensor.dtype)
        if isinstance(value, dict):
            return {key: pickled(item) for key, item in value.items()}
        return [pickled(item) for item in value] if isinstance(value, list) else value

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tree = pickled(root)
    torch_files.write_zip(path, tree, storages, **options)


def _rows(flat, n_ranks, multiple=1):
    length = multiple * math.ceil(flat.size / n_ranks / multiple)
    return np.pad(flat.ravel(), (0, length * n_ranks - flat.size)).reshape(n_ranks, length)


def _vectors(group, n_ranks, stage, gap):
    arrays = [tensor.array for tensor in group.values()]
    if stage == 3:
        return np.concatenate([_rows(array, n_ranks) for array in arrays], axis=1)
    joined = np.concatenate([np.pad(array.ravel(), (0, gap)) for array in arrays])
    rows = _rows(joined, n_ranks, 2)
    return [row[: max(0, joined.size - rank * len(row))] for rank, row in enumerate(rows)]


def state_of(groups, n_ranks, stage):
    weights = {name: tensor for group in groups for name, tensor in group.items()}
    return {
        "module": {
            name: np.zeros(0, np.float16) if stage == 3 else tensor.array.astype(np.float16)
            for name, tensor in weights.items()
        },
        "buffer_names": [],
        "param_shapes": [{name: tuple(tensor.shape) for name, tensor in group.items()} for group in groups],
        "frozen_param_shapes": {},
        "frozen_param_fragments": {},
        "shared_params": {},
        "global_steps": 1,
        "dp_world_size": n_ranks,
        "mp_world_size": 1,
    }


def write(folder, groups, n_ranks, stage=3, gap=0, frozen=None, **entries):
    """A step's folder. `gap` elements pad each parameter before stage 3; `entries` replace the state's."""
    vectors = [_vectors(group, n_ranks, stage, gap) for group in groups]
    state = state_of(groups, n_ranks, stage) | entries
    shares = {name: _rows(t.array, n_ranks) for name, t in (frozen or {}).items()}
    if frozen:
        state["frozen_param_shapes"] = {name: tuple(tensor.shape) for name, tensor in frozen.items()}
    for rank in range(n_ranks):
        masters = [group[rank] for group in vectors]
        moments = {key: np.ones_like(masters[0]) for key in ("exp_avg", "exp_avg_sq")}
        optimizer = {
            "zero_stage": stage,
            "partition_count": n_ranks if stage == 3 else [n_ranks] * len(groups),
            "optimizer_state_dict": {"state": {0: {"step": 1} | moments}},
            "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups": masters,
            "param_alignment_paddings": [[gap] * len(group) for group in groups],
        }
        save(Path(folder, optimizer_name(rank)), {"optimizer_state_dict": optimizer})
        if frozen:
            state["frozen_param_fragments"] = {name: rows[rank] for name, rows in shares.items()}
        if rank == 0 or (stage == 3 and frozen):
            save(Path(folder, state_name(rank, stage)), state)
        elif stage == 3:
            Path(folder, state_name(rank)).hardlink_to(Path(folder, state_name(0)))
