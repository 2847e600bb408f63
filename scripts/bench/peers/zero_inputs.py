"""zero_inputs.py INPUT OUTPUT: saves a safetensors file's weights as the F32 masters of a ZeRO-3 checkpoint.

Adam's moments get one element each. Neither qdist nor zero_to_fp32.py, which maps the files, reads them."""

import math
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

WRITER_RANKS = 8


def flat_share(weights: list[torch.Tensor], rank: int) -> torch.Tensor:
    lengths = [math.ceil(weight.numel() / WRITER_RANKS) for weight in weights]
    vector = torch.zeros(sum(lengths))
    for weight, place in zip(weights, vector.split_with_sizes(lengths), strict=True):
        share = weight.view(-1)[rank * len(place) : (rank + 1) * len(place)]
        place[: len(share)] = share
    return vector


def main() -> None:
    source, output = map(Path, sys.argv[1:])
    weights = load_file(source)
    groups = [{name: t for name, t in weights.items() if (t.ndim > 1) == decays} for decays in (True, False)]
    state = {
        "module": {name: torch.empty(0, dtype=t.dtype) for name, t in weights.items()},
        "param_shapes": [{name: t.shape for name, t in group.items()} for group in groups],
        "buffer_names": [],
        "frozen_param_shapes": {},
        "frozen_param_fragments": {},
        "shared_params": {},
        "global_steps": 1,
        "dp_world_size": WRITER_RANKS,
    }
    adam = {"step": 1, "exp_avg": torch.zeros(1), "exp_avg_sq": torch.zeros(1)}
    step = output / "global_step1"
    step.mkdir(parents=True)
    (output / "latest").write_text(step.name)
    for rank in range(WRITER_RANKS):
        optimizer = {
            "zero_stage": 3,
            "partition_count": WRITER_RANKS,
            "optimizer_state_dict": {"state": dict.fromkeys(range(len(groups)), adam)},
            "fp32_flat_groups": [flat_share(list(group.values()), rank) for group in groups],
        }
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(state, step / f"{stem}_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, step / f"bf16_{stem}_optim_states.pt")


if __name__ == "__main__":
    main()
