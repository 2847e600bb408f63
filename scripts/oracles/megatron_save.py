"""Has megatron-core save tiny models on 2 ranks, and packs them with its logits as the tests' fixture.

Usage: python scripts/oracles/megatron_save.py tests/data/training/megatron.tar.xz

It needs megatron-core 0.16.1 and no GPU. Each model's folder in the archive has:
  torch_dist/       the checkpoint at tensor-parallel size 2, with `args` in its common state
  tp2/, pp2/, ep2/  for some models, the same weights as Megatron-LM's rank folders
  like/config.json  the same model in transformers' terms
  logits.npy        megatron-core's logits for TOKENS
"""

import json
import sys
import tarfile
import tempfile
import zlib
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron_cpu import at_sizes, build_model, compute_logits, core, launch

TOKENS = [1, 7, 29, 3, 18, 0, 11, 25]
ITERATION = 10

ARGS: dict[str, Any] = {
    "num_layers": 2,
    "hidden_size": 16,
    "ffn_hidden_size": 24,
    "num_attention_heads": 4,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 4,
    "max_position_embeddings": 64,
    "seq_length": 64,
    "position_embedding_type": "rope",
    "rotary_base": 500,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "use_rope_scaling": False,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-5,
    "apply_layernorm_1p": False,
    "swiglu": True,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "untie_embeddings_and_output_weights": True,
    "vocab_size": 30,
    "make_vocab_size_divisible_by": 4,
    "num_experts": None,
    "multi_latent_attention": False,
    "params_dtype": torch.float32,
    "transformer_impl": "local",
}
CONFIG: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "vocab_size": 30,
}
EXPERTS = {"num_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 6, "moe_layer_freq": 1}
EXPERTS_CONFIG = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "v_head_dim": 6}

# Name: model_type, class, changes to ARGS, changes to CONFIG.
MODELS: dict[str, tuple[str, str, dict[str, Any], dict[str, Any]]] = {
    "llama": ("llama", "Llama", {}, {}),
    "llama-tied": (
        "llama",
        "Llama",
        {"untie_embeddings_and_output_weights": False},
        {"tie_word_embeddings": True},
    ),
    "llama-zero-centred": ("llama", "Llama", {"apply_layernorm_1p": True}, {}),
    "llama-interleaved": ("llama", "Llama", {"rotary_interleaved": True}, {}),
    "qwen2": ("qwen2", "Qwen2", {"add_qkv_bias": True}, {}),
    "qwen3": ("qwen3", "Qwen3", {"qk_layernorm": True, "kv_channels": 6}, {"head_dim": 6}),
    "mixtral": (
        "mixtral",
        "Mixtral",
        EXPERTS | {"ffn_hidden_size": 6},
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 6},
    ),
    "qwen2-moe": (
        "qwen2_moe",
        "Qwen2Moe",
        EXPERTS
        | {
            "add_qkv_bias": True,
            "moe_router_pre_softmax": True,
            "moe_shared_expert_intermediate_size": 10,
            "moe_shared_expert_gate": True,
        },
        EXPERTS_CONFIG | {"shared_expert_intermediate_size": 10, "norm_topk_prob": False},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        "Qwen3Moe",
        EXPERTS | {"qk_layernorm": True},
        EXPERTS_CONFIG | {"head_dim": 4, "norm_topk_prob": True},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        "DeepseekV3",
        EXPERTS
        | LATENT
        | {
            "multi_latent_attention": True,
            "group_query_attention": False,
            "num_query_groups": 1,
            "qk_layernorm": True,
            "norm_epsilon": 1e-6,
            "qk_head_dim": 6,
            "qk_pos_emb_head_dim": 4,
            "rope_type": "rope",
            "rotary_scaling_factor": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.0,
            "moe_layer_freq": [0, 1],
            "moe_shared_expert_intermediate_size": 6,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": 2.5,
            "moe_router_num_groups": 1,
            "moe_router_group_topk": 1,
        },
        LATENT
        | {
            "num_key_value_heads": 4,
            "rms_norm_eps": 1e-6,
            "qk_nope_head_dim": 6,
            "qk_rope_head_dim": 4,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "n_shared_experts": 1,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 6,
            "routed_scaling_factor": 2.5,
            "norm_topk_prob": True,
            "n_group": 1,
            "topk_group": 1,
            "num_nextn_predict_layers": 0,
        },
    ),
}
RANK_FOLDERS = {
    "llama": ["tp", "pp"],
    "qwen2": ["tp"],
    "qwen2-moe": ["tp", "ep"],
    "deepseek-v3": ["tp", "ep"],
}


def randomize(model: Any, args: Namespace) -> None:
    """Ranks that hold the same part of a tensor draw the same values. Few bits keep the archive small."""
    rank = torch.distributed.get_rank()
    sharded = model.sharded_state_dict()
    for name, tensor in model.state_dict().items():
        if tensor is None or name not in sharded:
            continue
        is_cut = max(getattr(sharded[name], "axis_fragmentations", [2])[-tensor.dim() :]) > 1
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {rank * is_cut}".encode()))
        values = torch.randint(-31, 32, tensor.shape, generator=generator) / 64
        tensor.copy_(values + ("norm" in name and not args.apply_layernorm_1p))


def common_state(args: Namespace) -> dict[str, Any]:
    return {"args": args, "checkpoint_version": 3.0, "iteration": ITERATION}


def save_rank_folders(folder: Path, args: Namespace, kind: str, expected: torch.Tensor) -> None:
    args = at_sizes(args, **{kind: 2})
    model = build_model(args)
    model.load_state_dict(
        core("dist_checkpointing").load(model.sharded_state_dict(), f"{folder}/torch_dist"), False
    )
    logits = compute_logits(model, args, TOKENS)
    if logits is not None:
        torch.testing.assert_close(logits, expected)
    rank = torch.distributed.get_rank()
    name = f"mp_rank_{rank:02}" if kind == "tp" else f"mp_rank_00_{rank:03}"
    path = folder / f"{kind}2/iter_{ITERATION:07}/{name}/model_optim_rng.pt"
    path.parent.mkdir(parents=True)
    torch.save(common_state(args) | {"model": model.state_dict_for_save_checkpoint()}, path)
    (folder / f"{kind}2/latest_checkpointed_iteration.txt").write_text(str(ITERATION))


def save_all(root: Path) -> None:
    for name, (model_type, architecture, changes, config) in MODELS.items():
        folder = root / name
        (folder / "torch_dist").mkdir(parents=True, exist_ok=True)
        args = at_sizes(Namespace(**ARGS | changes), tp=2)
        model = build_model(args)
        randomize(model, args)
        state = common_state(args) | {"model": model.sharded_state_dict()}
        core("dist_checkpointing").save(state, f"{folder}/torch_dist")
        logits = compute_logits(model, args, TOKENS)
        assert logits is not None
        for kind in RANK_FOLDERS.get(name, []):
            save_rank_folders(folder, args, kind, logits)
        if torch.distributed.get_rank() == 0:
            np.save(folder / "logits.npy", logits.numpy())
            (folder / "like").mkdir()
            names = {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"]}
            (folder / "like/config.json").write_text(json.dumps(names | CONFIG | config, indent=2))
            print(f"{name}: saved; the largest logit is {logits.abs().max():.2f}", flush=True)


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as root:
        launch(2, save_all, Path(root))
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            for name in MODELS:
                archive.add(Path(root, name), name, filter=without_owner)


if __name__ == "__main__":
    main()
