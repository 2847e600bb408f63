"""Usage: gptq.py MODEL OUTPUT IDS WINDOW GROUP_SIZE THREADS PRECISION PIPELINE"""

import sys

import numpy as np
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier

# Each batch rescales every Hessian, so batches of one window are slower.
BATCH_WINDOWS = 4

if __name__ == "__main__":
    model, output, ids, window, group_size, threads, precision, pipeline = sys.argv[1:]
    torch.set_num_threads(int(threads))
    windows = torch.from_numpy(np.load(ids)).long().reshape(-1, int(window))
    samples = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in windows]
    # The preset W4A16, but for the size of a group.
    weights = {
        "num_bits": 4,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": int(group_size),
    }
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    oneshot(
        model=model,
        precision=precision,
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        dataset=torch.utils.data.DataLoader(samples, batch_size=BATCH_WINDOWS),
        pipeline=pipeline,
        output_dir=output,
    )
