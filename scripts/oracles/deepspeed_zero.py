"""Trains a tiny Llama with DeepSpeed on 3 CPU ranks, and compares qdist with zero_to_fp32.py.

    python scripts/oracles/deepspeed_zero.py FOLDER [--qdist PATH] [--fixture FILE.tar.xz]

The Python needs torch, transformers and deepspeed. A FOLDER that has the checkpoints is only compared.
The model has two parameter groups, frozen weights, buffers, a tied head and sizes that 3 does not divide.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

N_RANKS = 3
RUNS: dict[str, dict[str, Any]] = {
    "stage1": {"zero_optimization": {"stage": 1}},
    "stage2": {"zero_optimization": {"stage": 2}},
    "robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "stage3": {"zero_optimization": {"stage": 3, "sub_group_size": 100, "param_persistence_threshold": 0}},
    "bf16": {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}},
}
# Under round_robin_gradients, the engine's own map of the masters is wrong, and so is ds_to_universal.py.
SCRAMBLED = "robin"
UNIVERSAL = ("stage2", "stage3")
FROZEN = ("k_proj.weight", "post_attention_layernorm.weight")


def deepspeed(module: str = "") -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    return importlib.import_module(f"deepspeed{module}")


def make_model() -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 13, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    library: Any = transformers
    model = library.LlamaForCausalLM(library.LlamaConfig(**sizes, **heads, tie_word_embeddings=True))
    model.register_buffer("last_step", torch.tensor([2**40 + 1]))
    model.register_buffer("mean_loss", torch.rand(2))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not name.endswith(FROZEN)
    return model


def live_weights(model: Any) -> dict[str, torch.Tensor]:
    """What the engine itself holds, with no checkpoint in between."""
    weights = {name: getattr(model, name).clone() for name in ("last_step", "mean_loss")}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            weights[name] = deepspeed(".utils").safe_get_full_fp32_param(parameter).clone()
        else:
            with deepspeed().zero.GatheredParameters(parameter):
                weights[name] = parameter.detach().clone()
    return weights


def train(rank: int, folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(N_RANKS), GLOO_SOCKET_IFNAME="lo")
    deepspeed(".comm.torch").build_shm_op = lambda: None
    meeting = {"init_method": f"file://{folder}/meeting", "rank": rank, "world_size": N_RANKS}
    deepspeed().init_distributed("gloo", auto_mpi_discovery=False, **meeting)
    for run, settings in RUNS.items():
        model = make_model()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [{"params": [p for p in trained if p.ndim == n_dims]} for n_dims in (2, 1)]
        config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}, **settings}
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        engine = deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
        torch.manual_seed(rank)
        for _ in range(2):
            tokens = torch.randint(0, 11, (2, 6))
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
            engine.save_checkpoint(folder / run)
        if run in UNIVERSAL:
            engine.save_checkpoint(
                folder / run, "unfrozen", save_latest=False, exclude_frozen_parameters=True
            )
        weights = live_weights(model)
        if rank == 0:
            model.config.save_pretrained(folder / run)
        if rank == 0 and run != SCRAMBLED:
            save_file(weights, folder / f"{run}.safetensors")


def make_checkpoints(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    deepspeed()
    spawner: Any = torch.multiprocessing
    spawner.start_processes(train, (folder,), N_RANKS, start_method="fork")


def make_references(folder: Path) -> None:
    for run in (*UNIVERSAL, SCRAMBLED):
        converter = deepspeed(".checkpoint.ds_to_universal")
        sys.argv[1:] = ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        sys.argv += [f"--input_folder={folder / run}/global_step2"]
        sys.argv += [f"--output_folder={folder}/universal-{run}/step2"]
        converter.main(converter.parse_arguments())
    for run in RUNS:
        try:
            merged = deepspeed(".utils.zero_to_fp32").get_fp32_state_dict_from_zero_checkpoint(folder / run)
        except ValueError as error:
            print(f"{run}: zero_to_fp32.py fails: {error}")
            continue
        save_file({name: t.clone() for name, t in merged.items()}, folder / f"{run}-merged.safetensors")


def compare(folder: Path, qdist: str) -> bool:
    is_right = True
    for source in [*RUNS, *(f"universal-{run}" for run in UNIVERSAL)]:
        output = folder / "ours.safetensors"
        subprocess.run([qdist, "convert", "-q", folder / source, output, "--force"], check=True)
        ours = load_file(output)
        for ending, oracle in (("", "the engine"), ("-merged", "zero_to_fp32.py")):
            path = folder / f"{source.removeprefix('universal-')}{ending}.safetensors"
            if not path.exists():
                continue
            theirs = load_file(path)
            n_equal = sum(torch.equal(ours[name].to(t.dtype), t) for name, t in theirs.items())
            print(f"{source}: {len(ours)} tensors; {n_equal} of the {len(theirs)} of {oracle} are equal")
            is_right &= n_equal == len(theirs)
        output.unlink()
    return is_right


def for_fixture(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if member.name.endswith((".py", "meeting")):
        return None
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--qdist", default="qdist")
    parser.add_argument("--fixture", type=Path)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if not (folder / "bf16.safetensors").exists():
        make_checkpoints(folder)
    if not (folder / "stage3-merged.safetensors").exists():
        make_references(folder)
    if arguments.fixture:
        with tarfile.open(arguments.fixture, "w:xz") as archive:
            archive.add(folder, ".", filter=for_fixture)
    return 0 if compare(folder, arguments.qdist) else 1


if __name__ == "__main__":
    sys.exit(main())
