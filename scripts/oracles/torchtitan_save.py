"""Saves torchtitan 0.4's debug models, and compares qdist's folders with what its own adapters make of them.

    python scripts/oracles/torchtitan_save.py [QDIST]

The Python needs torchtitan. The weights are random, and the configs give only their shapes.
"""

import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

MODELS = [
    ("llama3", "debugmodel", "llama"),
    ("qwen3", "debugmodel", "qwen3"),
    ("qwen3", "debugmodel_moe", "qwen3_moe"),
    ("deepseek_v3", "debugmodel", "deepseek_v3"),
    ("gpt_oss", "debugmodel", "gpt_oss"),
]


def describe(model_type: str, titan: Any, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    def rows(ending: str) -> int | None:
        return next((t.shape[0] for name, t in weights.items() if name.endswith(ending)), None)

    attention = titan.layers[0].attention
    latent = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    config = {key: getattr(attention, key) or None for key in latent if hasattr(attention, key)}
    n_experts, width = rows("gate.weight") or rows("router.weight"), rows("experts.0.up_proj.weight")
    sizes = {
        "vocab_size": titan.vocab_size,
        "hidden_size": titan.dim,
        "num_hidden_layers": len(titan.layers),
        "num_attention_heads": attention.n_heads,
        "num_key_value_heads": getattr(attention, "n_kv_heads", None) or attention.n_heads,
        "head_dim": getattr(attention, "head_dim", None),
        "intermediate_size": rows("mlp.up_proj.weight") or width,
        "moe_intermediate_size": width,
        "n_routed_experts" if config else "num_local_experts": n_experts,
    }
    if model_type == "deepseek_v3":
        sizes["n_shared_experts"] = (rows("shared_experts.up_proj.weight") or 0) // (width or 1)
        sizes["first_k_dense_replace"] = sum(name.endswith("mlp.up_proj.weight") for name in weights)
        sizes |= {"n_group": 1, "topk_group": 1}
    if model_type == "gpt_oss":
        sizes["intermediate_size"] = weights["model.layers.0.mlp.experts.down_proj"].shape[1]
    config |= {key: value for key, value in sizes.items() if value}
    return config | {"model_type": model_type, "tie_word_embeddings": "lm_head.weight" not in weights}


def compare(qdist: str, package: str, flavor: str, model_type: str, folder: Path) -> bool:
    flavors = importlib.import_module(f"torchtitan.models.{package}.flavors")
    adapters = importlib.import_module(f"torchtitan.models.{package}.state_dict_adapter")
    (adapter,) = (
        value
        for name, value in vars(adapters).items()
        if name.endswith("StateDictAdapter") and value.__module__ == adapters.__name__
    )
    titan = flavors.build_model_config(flavor, parallelism=flavors.ParallelismConfig())
    state = titan.build().state_dict()
    for tensor in state.values():
        tensor.normal_()
    save: Any = dcp.save
    save(state, checkpoint_id=folder / "step")
    theirs = adapter(titan, None).to_hf(state)
    (folder / "like").mkdir()
    (folder / "like/config.json").write_text(json.dumps(describe(model_type, titan, theirs)))
    if subprocess.run(
        [qdist, "convert", "-q", "step", "out", "--to", "hf", "--like", "like"], cwd=folder
    ).returncode:
        return False
    ours = load_file(folder / "out/model.safetensors")
    n_equal = sum(name in ours and torch.equal(ours[name], tensor) for name, tensor in theirs.items())
    print(f"{model_type}: {len(ours)} tensors; {n_equal} of torchtitan's {len(theirs)} are equal")
    return n_equal == len(theirs)


def main(qdist: str = "qdist") -> int:
    is_right = True
    for model in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            is_right &= compare(qdist, *model, Path(folder))
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
