"""Delta nets and state spaces: Qwen3-Next, Qwen3.5, Kimi Linear, the Mambas and Nemotron-H."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import families, llama_cpp

pytestmark = llama_cpp.needed

LINEAR, FULL = "linear_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1000.0}
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
RELEASED_NEXT = {"layer_types": ..., "full_attention_interval": 4, "rope_parameters": ..., "rope_theta": 1e3}
RELEASED_NEMOTRON = OWN_CODE | {"layers_block_type": ..., "time_step_limit": [0.0, float("inf")]}
RELEASED_KIMI = OWN_CODE | dict.fromkeys(
    ["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads"], ...
)
RELEASED_KIMI |= {"first_k_dense_replace": 1, "head_dim": 72, "mla_use_nope": True}
RELEASED_KIMI["linear_attn_config"] = {
    "full_attn_layers": [4],
    "kda_layers": [1, 2, 3, 5],
    "head_dim": 64,
    "num_heads": 4,
}


def add_prediction_layer():
    path = "model/model.safetensors"
    extra = {"mtp.fc.weight": torch.ones(128, 256), "mtp.layers.0.input_layernorm.weight": torch.ones(128)}
    save_file(load_file(path) | extra, path, {"format": "pt"})


def case(label, name, changes=None, **settings):
    return pytest.param(name, changes, settings, id=f"{name}-{label}")


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        case("released", "qwen3_next", RELEASED_NEXT | {"partial_rotary_factor": ...}),
        case(
            "yarn", "qwen3_next", fused=True, rope_parameters=YARN, layer_types=[LINEAR, FULL] * 2 + [LINEAR]
        ),
        case("tied", "qwen3_5", tie_word_embeddings=True),
        case("equal-heads", "qwen3_5_text", linear_num_value_heads=2),
        case("released", "qwen3_5_moe", {"text_config": {"intermediate_size": ...}}, fused=True),
        case("yarn", "qwen3_5_moe_text", rope_parameters=YARN | {"mrope_section": [4, 2, 2]}),
        case("released", "kimi_linear", RELEASED_KIMI),
        case("groups", "kimi_linear", fused=True, n_group=2, tie_word_embeddings=True, linear_head_dim=32),
        case("tied", "mamba", {"intermediate_size": ..., "time_step_rank": ..., "tie_word_embeddings": ...}),
        case("released", "falcon_mamba", {"expand": 16}, tie_word_embeddings=False),
        case("epsilon", "falcon_mamba", mixer_rms_eps=0.1),
        case("groups", "mamba2"),
        case(
            "tied", "mamba2", {"time_step_limit": [0.0, float("inf")]}, n_groups=1, tie_word_embeddings=True
        ),
        case(
            "biases",
            "nemotron_h_dense",
            RELEASED_NEMOTRON | {"hybrid_override_pattern": "M-M*-"},
            mlp_bias=True,
        ),
        case("released", "nemotron_h", RELEASED_NEMOTRON | {"hybrid_override_pattern": "MEM*E"}),
        case("latent", "nemotron_h", fused=True, moe_latent_size=64, n_group=2, norm_topk_prob=False),
    ],
)
def test_llama_cpp_computes_the_same(name, changes, settings):
    families.save(name, changes, **settings)
    families.check(name)


@pytest.mark.parametrize(
    "name", ["qwen3_next", "qwen3_5_moe_text", "kimi_linear", "mamba", "mamba2", "nemotron_h"]
)
def test_quantizing_leaves_the_recurrence_in_floats(name):
    """Every expert is used, since a rounding that changes the choice would swamp the other errors."""
    families.save(name, dtype=torch.bfloat16, num_experts_per_tok=8)
    if not name.startswith("mamba"):
        add_prediction_layer()
    # In transformers too, rounding a random delta net's weights to 8 bits moves its logits by 8%.
    families.check(name, "--scheme", "q8_0", tolerance=0.1 if "mamba" in name or "nemotron" in name else 0.25)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("out.gguf").tensors}
    assert types["blk.0.attn_output.weight" if name == "kimi_linear" else "blk.0.ssm_out.weight"] == "Q8_0"
    floats = ("blk.0.ssm_a", "blk.0.ssm_dt.bias")
    assert {kind for key, kind in types.items() if key in floats or "conv1d" in key} == {"F32"}


def test_norms_and_decay_rates_are_not_rounded_to_bf16_again():
    families.save("qwen3_5_text", dtype=torch.bfloat16)
    families.check("qwen3_5_text", "--rule", "*proj*=f32", "--rule", "*embed*=f32", "--rule", "lm_head*=f32")


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3_next", {"linear_num_value_heads": 5}, "linear_num_key_heads"),
        ("qwen3_5_text", {"layer_types": [LINEAR, FULL, FULL, LINEAR, LINEAR]}, "layer_types"),
        ("qwen3_5_text", {"layer_types": [LINEAR] * 5}, "without full_attention"),
        ("nemotron_h_dense", {"layers_block_type": ["attention", "mlp"]}, "without linear_attention"),
        ("qwen3_5_text", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("qwen3_5_text", {"attention_bias": True}, "attention_bias"),
        ("qwen3_5_text", {"rms_norm_eps": 1e-3}, "rms_norm_eps"),
        ("kimi_linear", {"linear_num_heads": 2}, "linear_num_heads"),
        ("kimi_linear", {"q_lora_rank": 96}, "q_lora_rank"),
        ("kimi_linear", {"moe_renormalize": False}, "moe_renormalize"),
        ("mamba", {"intermediate_size": 384}, "expand"),
        ("mamba", {"use_conv_bias": False}, "use_conv_bias"),
        ("mamba", {"hidden_act": "gelu"}, "hidden_act"),
        ("falcon_mamba", {"mixer_rms_eps": 1e-20}, "mixer_rms_eps"),
        ("mamba2", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("mamba2", {"time_step_limit": [0.01, {"__float__": "Infinity"}]}, "time_step_limit"),
        ("mamba2", {"use_bias": True}, "use_bias"),
        ("nemotron_h", {"layers_block_type": ["mamba", "moe", "mamba", "attention", "mlp"]}, "mlp and moe"),
        ("nemotron_h", {"layers_block_type": ..., "hybrid_override_pattern": "MEM?E"}, "layer 3"),
        ("nemotron_h", {"mlp_bias": True}, "mlp_bias"),
        ("nemotron_h", {"n_group": 3}, "n_group"),
        ("nemotron_h_dense", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h_dense", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
    ],
)
def test_what_llama_cpp_cannot_follow_is_refused(name, changes, word):
    families.save(name, changes)
    families.refuses(word)
