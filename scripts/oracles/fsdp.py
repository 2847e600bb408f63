"""Saves a tiny Llama from real FSDP ranks into tests/data/training/fsdp, and compares qdist's folders.

    python scripts/oracles/fsdp.py [QDIST]

The ranks are gloo processes on the loopback device. They take one step of Adam and then save as verl does,
with torch.save of each rank's sharded state dict, and as torch's own recipe for distributed checkpoints does.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.multiprocessing.spawn import start_processes

REPOSITORY = Path(__file__).resolve().parents[2]
FOLDER = REPOSITORY / "tests/data/training/fsdp"
N_RANKS = 4
IDS = torch.tensor([[1, 4, 2, 8, 5, 7]])
# On 4 ranks, 9 and 6 rows leave the last shard empty, and 10 leave it short.
CONFIG: Any = transformers.AutoConfig.for_model(
    "llama",
    vocab_size=9,
    hidden_size=8,
    intermediate_size=10,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=6,
    initializer_range=0.5,
)
MODELS: Any = transformers.AutoModelForCausalLM


def train(shape: tuple[int, ...], names: tuple[str, ...]) -> tuple[Any, Any]:
    torch.manual_seed(0)
    model = MODELS.from_config(CONFIG)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    fully_shard(model.model.layers[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer: Any = torch.optim.Adam(model.parameters(), lr=0.1)
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    optimizer.step()
    return model, optimizer


def save_rank(name: str, state: dict[str, Any], rank: int) -> None:
    (FOLDER / name).mkdir(exist_ok=True)
    torch.save(state, FOLDER / name / f"model_world_size_{N_RANKS}_rank_{rank}.pt")


def run_rank(rank: int, meeting: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=N_RANKS)
    hybrid, _ = train((2, 2), ("ddp", "fsdp"))
    save_rank("hybrid", hybrid.state_dict(), rank)
    model, optimizer = train((N_RANKS,), ("fsdp",))
    save_rank("dtensor", model.state_dict(), rank)
    whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    # FSDP1 needs an accelerator, but this function of its own makes its sharded state dict.
    group: Any = dist.group.WORLD
    sharded = {
        name: _create_chunk_sharded_tensor(tensor, rank, N_RANKS, N_RANKS, group, torch.device("cpu"))
        for name, tensor in whole.items()
    }
    save_rank("sharded_tensor", sharded, rank)
    weights, moments = get_state_dict(model, optimizer)
    save: Any = dcp.save
    save({"app": {"model": weights, "optim": moments}}, checkpoint_id=meeting + ".dcp")
    with torch.no_grad():
        logits = model(IDS, use_cache=False).logits
    if rank == 0:
        CONFIG.save_pretrained(FOLDER / "huggingface")
        save_file(whole | {"logits": logits}, FOLDER / "expected.safetensors")
    dist.destroy_process_group()


def main(qdist: str = str(REPOSITORY / "build/qdist")) -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        spawn: Any = start_processes
        spawn(run_rank, args=(f"{scratch}/meeting",), nprocs=N_RANKS, start_method="fork")
        expected = load_file(FOLDER / "expected.safetensors")["logits"]
        sources = [FOLDER / name for name in ("dtensor", "hybrid", "sharded_tensor")]
        for source in [*sources, Path(scratch, "meeting.dcp")]:
            output = f"{scratch}/{source.name}.served"
            options = ["--to", "hf", "--like", str(FOLDER / "huggingface")]
            subprocess.run([qdist, "convert", str(source), output, *options], check=True)
            error = (MODELS.from_pretrained(output)(IDS).logits - expected).abs().max().item()
            print(f"{source.name}: the logits differ from FSDP's own by at most {error:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
