"""Checks --parallel and --merge-ranks against megatron-core, on 4 gloo ranks without a GPU.

Usage: python scripts/oracles/megatron_ranks.py build/qdist tests/data/training/megatron.tar.xz

For each case, qdist writes rank folders from the torch_dist checkpoint and from the Hugging Face folder.
Every rank builds its model from the `args` in its file, and loads that strictly. The first must hold exactly
what megatron-core takes from torch_dist, and the second must give transformers' logits. Then megatron-core's
own state is saved as Megatron-LM would, and qdist must merge it into the same Hugging Face weights.
"""

import importlib
import subprocess
import sys
import tarfile
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from megatron_cpu import build_model, compute_logits, core, launch
from megatron_save import TOKENS

N_RANKS = 4
FILE = "model_optim_rng.pt"
CASES = [
    ("llama", "tp=2,pp=2"),
    ("llama", "tp=4"),
    ("llama-tied", "tp=2,pp=2"),
    ("qwen2", "tp=4"),
    ("qwen3", "tp=2"),
    ("mixtral", "pp=2,ep=2"),
    ("mixtral", "tp=4,ep=2,etp=2"),
    ("qwen2-moe", "tp=2,ep=2"),
    ("qwen3-moe", "tp=2,ep=4,etp=1"),
    ("deepseek-v3", "tp=2,ep=2"),
    ("deepseek-v3", "tp=2,pp=2,ep=2,etp=1"),
]


def regroup(sizes: str) -> str:
    """Collective. Returns the name of this rank's folder, by Megatron-LM's rule."""
    given = {key: int(value) for key, value in (pair.split("=") for pair in sizes.split(","))}
    tp, pp, ep = (given.get(key, 1) for key in ("tp", "pp", "ep"))
    state = core("parallel_state")
    state.destroy_model_parallel()
    state.initialize_model_parallel(
        tp, pp, expert_model_parallel_size=ep, expert_tensor_parallel_size=given.get("etp")
    )
    return (
        f"mp_rank_{state.get_tensor_model_parallel_rank():02}"
        + f"_{state.get_pipeline_model_parallel_rank():03}" * (pp > 1)
        + f"_{state.get_expert_model_parallel_rank():03}" * (ep > 1)
    )


def load_rank(folder: Path, name: str) -> tuple[Any, Namespace]:
    (path,) = folder.glob(f"*/{name}/{FILE}")
    saved = torch.load(path, weights_only=False)
    model = build_model(saved["args"])
    model.load_state_dict(saved["model"], strict=True)
    return model, saved["args"]


def check_case(folder: Path, sizes: str) -> None:
    name = regroup(sizes)
    ours, args = load_rank(folder / sizes / "resharded", name)
    theirs = build_model(args)
    loaded = core("dist_checkpointing").load(theirs.sharded_state_dict(), f"{folder}/torch_dist")
    theirs.load_state_dict(loaded, strict=False)
    for key, tensor in theirs.state_dict().items():
        assert tensor is None or torch.equal(tensor, ours.state_dict()[key]), key
    if core("parallel_state").get_expert_data_parallel_rank() == 0:
        path = folder / sizes / "saved" / name / FILE
        path.parent.mkdir(parents=True)
        model = theirs.state_dict_for_save_checkpoint()
        torch.save({"args": args, "checkpoint_version": 3.0, "model": model}, path)
    logits = compute_logits(*load_rank(folder / sizes / "lowered", name), TOKENS)
    if logits is not None:
        error = float((logits - torch.load(folder / "logits.pt")).abs().max())
        assert error < 1e-4, error
        if torch.distributed.get_rank() == N_RANKS - 1:
            print(f"{folder.name} {sizes}: equal to torch_dist; logits within {error:.1e}", flush=True)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)

    def qdist(*arguments: str | Path) -> None:
        subprocess.run([sys.argv[1], *arguments, "--quiet"], check=True)

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[2]) as archive:
        root = Path(scratch)
        archive.extractall(root, filter="data")
        for folder in {root / model for model, _ in CASES}:
            qdist("convert", folder / "torch_dist", folder / "hf", "--to", "hf", "--like", folder / "like")
            served = importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(
                folder / "hf", experts_implementation="eager"
            )
            with torch.no_grad():
                torch.save(served(torch.tensor([TOKENS])).logits[0], folder / "logits.pt")
        for model, sizes in CASES:
            (root / model / sizes).mkdir()
            options = ("--to", "megatron", "--parallel", f"{sizes},impl=local")
            for source, output in [("torch_dist", "resharded"), ("hf", "lowered")]:
                qdist("convert", root / model / source, root / model / sizes / output, *options)
            launch(N_RANKS, check_case, root / model, sizes)
        for model, sizes in CASES:
            folder, merged = root / model, root / model / sizes / "merged"
            qdist("convert", folder / sizes / "saved", merged, "--to", "hf", "--like", folder / "like")
            load_file = importlib.import_module("safetensors.torch").load_file
            found, expected = (load_file(path / "model.safetensors") for path in (merged, folder / "hf"))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
        print(f"megatron-core's rank files merge exactly in all {len(CASES)} cases")


if __name__ == "__main__":
    main()
