"""Usage: model_free_ptq.py MODEL OUTPUT PRESET WORKERS"""

import sys

from llmcompressor import model_free_ptq

if __name__ == "__main__":
    model, output, preset, workers = sys.argv[1:]
    ignored = ["lm_head", "model.embed_tokens"]
    model_free_ptq(model, output, preset, ignore=ignored, max_workers=int(workers), device="cpu")
