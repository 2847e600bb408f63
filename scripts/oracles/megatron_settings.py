"""Runs megatron-core with the settings that change its mathematics, and keeps its logits as a fixture.

Usage: python scripts/oracles/megatron_settings.py QDIST tests/data/training/megatron_settings.npz

It needs megatron-core 0.16.1 and no GPU. For each model it prints how far from megatron-core's logits are
transformers', with the config that qdist makes, and megatron-core's, with the run_config.yaml that qdist
makes of that config. The fixture has each model's `settings` as JSON, its `logits`, and its weights in 32nds.
"""

import dataclasses
import functools
import importlib
import json
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from megatron_cpu import core, launch

TOKENS = [(7 * position * position + 3) % 20 for position in range(16)]
STEP = 1 / 32

Settings = dict[str, Any]


def function(name: str) -> Settings:
    return {"_target_": name, "_call_": False}


DENSE: Settings = {
    "num_layers": 2,
    "hidden_size": 12,
    "ffn_hidden_size": 10,
    "num_attention_heads": 2,
    "num_query_groups": 1,
    "kv_channels": 8,
    "seq_length": 64,
    "vocab_size": 20,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-3,
    "gated_linear_unit": True,
    "activation_func": function("torch.nn.functional.silu"),
    "add_bias_linear": False,
    "share_embeddings_and_output_weights": False,
    "position_embedding_type": "rope",
    "rotary_base": 100,
}
YARN: Settings = {
    "position_embedding_type": "yarn",
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 16,
    "yarn_beta_fast": 2.0,
    "yarn_beta_slow": 0.25,
    "yarn_mscale": None,
    "yarn_mscale_all_dim": None,
    "yarn_correction_range_round_to_int": True,
}
EXPERTS: Settings = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 4}
SIGMOID: Settings = EXPERTS | {
    "num_moe_experts": 8,
    "moe_layer_freq": [0, 1],
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_topk_scaling_factor": 2.5,
    "moe_shared_expert_intermediate_size": 8,
}
LATENT: Settings = {
    "multi_latent_attention": True,
    "num_query_groups": 2,
    "qk_layernorm": True,
    "layernorm_epsilon": 1e-6,
    "q_lora_rank": 6,
    "kv_lora_rank": 6,
    "qk_head_dim": 4,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 8,
    "rope_type": "yarn",
    "rotary_scaling_factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
}
MODELS: dict[str, Settings] = {
    "llama3": {
        "rope_scaling": True,
        "rope_scaling_factor": 32.0,
        "rotary_base": 500000,
        "seq_length": 131072,
    },
    "linear": {"seq_len_interpolation_factor": 2.0, "add_bias_linear": True},
    "gelu": {"activation_func": function("torch.nn.functional.gelu")},
    "window": {"window_size": [3, 0]},
    "some-windows": {"add_qkv_bias": True, "window_size": [3, 0], "window_attn_skip_freq": [0, 1]},
    "yarn": YARN | {"qk_layernorm": True},
    "yarn-mscale": YARN | {"yarn_mscale": 2.0, "yarn_mscale_all_dim": 0.5},
    "sparse-step": EXPERTS | {"qk_layernorm": True, "moe_layer_freq": 2, "moe_router_pre_softmax": True},
    "glm": SIGMOID | {"rotary_percent": 0.5, "add_qkv_bias": True, "moe_router_topk": 1},
    "deepseek-v3": LATENT
    | SIGMOID
    | {"mscale": 1.0, "mscale_all_dim": 0.7, "moe_router_num_groups": 2, "moe_router_group_topk": 1},
    "deepseek-v2": LATENT
    | EXPERTS
    | {"q_lora_rank": None, "mscale": 0.7, "mscale_all_dim": 0.0, "moe_router_pre_softmax": True}
    | {"moe_shared_expert_intermediate_size": 4, "moe_router_topk_scaling_factor": 4.0},
    "gpt-oss": EXPERTS
    | YARN
    | {"yarn_correction_range_round_to_int": False, "add_bias_linear": True, "softmax_type": "learnable"}
    | {"activation_func": function("megatron.core.fusions.fused_bias_geglu.quick_gelu")}
    | {"activation_func_clamp_value": 1.0, "glu_linear_offset": 1.0}
    | {"window_size": [3, 0], "window_attn_skip_freq": 2},
}


def build_model(settings: Settings) -> Any:
    """As Megatron-Bridge's providers do."""
    configs = core("transformer.transformer_config")
    kind = (
        configs.MLATransformerConfig if settings.get("multi_latent_attention") else configs.TransformerConfig
    )
    fields = {
        field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings
    }
    module, _, name = settings["activation_func"]["_target_"].rpartition(".")
    fields["activation_func"] = getattr(importlib.import_module(module), name)
    fields |= {"params_dtype": torch.float32, "autocast_dtype": None, "use_cpu_initialization": True}
    if kind is configs.MLATransformerConfig:
        fields["kv_channels"] = settings["v_head_dim"]
    config = kind(**fields)
    vars(config).update({key: value for key, value in settings.items() if key.startswith("yarn_")})
    layers = core("models.gpt.gpt_layer_specs").get_gpt_decoder_block_spec(config, False, "RMSNorm")
    passed = [
        "share_embeddings_and_output_weights",
        "position_embedding_type",
        "rotary_base",
        "rotary_percent",
    ]
    passed += ["rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor"]
    arguments = {key: settings[key] for key in passed if key in settings}
    model = core("models.gpt").GPTModel(
        config, layers, settings["vocab_size"], settings["seq_length"], **arguments
    )
    return model.eval()


def run_model(settings: Settings) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    model = build_model(settings)
    weights = {
        name: t for name, t in model.state_dict().items() if t is not None and "_extra_state" not in name
    }
    for name, weight in weights.items():
        steps = np.random.default_rng(zlib.crc32(name.encode())).integers(-16, 17, weight.shape)
        weight.copy_(torch.from_numpy(steps * STEP + ("norm" in name)))
    n = len(TOKENS)
    is_hidden = torch.ones(1, 1, n, n, dtype=torch.bool).triu(1)
    with torch.no_grad():
        return weights, model(torch.tensor([TOKENS]), torch.arange(n)[None], is_hidden)[0]


def compare(qdist: str, settings: Settings, weights: dict[str, torch.Tensor], logits: torch.Tensor) -> str:
    with tempfile.TemporaryDirectory() as folder:
        convert = functools.partial(subprocess.run, cwd=folder, check=True)
        torch.save(weights, f"{folder}/in.pt")
        convert([qdist, "convert", "-q", "in.pt", "in", "--to", "dcp"])
        Path(folder, "in/run_config.yaml").write_text(json.dumps({"model": settings}))
        convert([qdist, "convert", "-q", "in", "served", "--to", "hf"])
        served = importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(
            f"{folder}/served"
        )
        forth = (served(torch.tensor([TOKENS])).logits[0] - logits).abs().max()
        convert([qdist, "convert", "-q", "served", "back", "--to", "megatron"])
        written = importlib.import_module("yaml").safe_load(
            next(Path(folder).glob("back/**/run_config.yaml")).read_text()
        )
        back = (run_model(written["model"] | {"should_pad_vocab": False})[1] - logits).abs().max()
    return f"{served.config.model_type}: transformers is off by {forth:.1e}, and the way back by {back:.1e}"


def run_all(qdist: str, path: str) -> None:
    core("parallel_state").initialize_model_parallel()
    # The window's mask is made on "cuda".
    ones = torch.ones
    mock.patch("torch.ones", lambda *shape, device=None, **rest: ones(*shape, **rest)).start()
    arrays: dict[str, Any] = {}
    for name, changes in MODELS.items():
        settings = DENSE | changes
        weights, logits = run_model(settings)
        arrays[f"{name}/settings"] = np.frombuffer(json.dumps(settings).encode(), np.uint8)
        arrays[f"{name}/logits"] = logits.numpy()
        arrays |= {
            f"{name}/{key}": (weight / STEP).numpy().astype(np.int8) for key, weight in weights.items()
        }
        print(f"{name} as {compare(qdist, settings, weights, logits)}", flush=True)
    np.savez_compressed(path, **arrays)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    launch(1, run_all, str(Path(sys.argv[1]).resolve()), sys.argv[2])


if __name__ == "__main__":
    main()
