"""A tiny random model of each family, by `model_type`, for comparing a runtime's logits with transformers'.

A wrong conversion must change the logits. So no norm, bias or multiplier is neutral, few matrices are square,
the layers outnumber the period of their pattern, and IDS is longer than the attention window.
"""

import copy

import torch
import transformers

from support.small_models import VOCABULARY

WIDTH, WINDOW = 128, 12
IDS = [20 + (37 * position * position + 11 * position) % 600 for position in range(40)]
IMAGE_TOKEN, IMAGE_START, IMAGE_END, VIDEO_TOKEN = 10, 11, 12, 13


def _rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0} | settings}


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": [f"{kind}_attention" for kind in kinds]}


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_STACK = _TOKENS | {"hidden_size": WIDTH, "num_hidden_layers": 2}
_PLAIN = _STACK | {"intermediate_size": 320, "num_attention_heads": 4, "max_position_embeddings": 512}
_DENSE = _PLAIN | {"num_key_value_heads": 2}
_WIDE_HEADS = _DENSE | {"head_dim": 64}
_WINDOW = {"sliding_window": WINDOW}
_ONE_GLOBAL_IN_4 = _WINDOW | _layers("sliding", "sliding", "sliding", "full", "sliding")
_ONE_GLOBAL_IN_6 = _WINDOW | _layers(*["sliding"] * 5, "full", "sliding")
_ALTERNATING = _WINDOW | _layers("sliding", "full", "sliding")

_ROUTED = {"moe_intermediate_size": 96, "num_experts_per_tok": 2}
_LOCAL_EXPERTS = {"intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 2}
_SHARED = _ROUTED | {"n_routed_experts": 8, "n_shared_experts": 1, "routed_scaling_factor": 1.5}
_GROUPS = {"n_group": 2, "topk_group": 1}
_FIRST_DENSE = {"num_hidden_layers": 3, "first_k_dense_replace": 1}
_MLA = _PLAIN | {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64, "v_head_dim": 64}
_MLA |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
_DEEPSEEK = _MLA | _SHARED | _FIRST_DENSE
_INDEXER = {"index_n_heads": 4, "index_head_dim": 64, "index_topk": 64}

_QWEN_EXPERTS = _ROUTED | {"num_experts": 8}
_QWEN_SHARED = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 160}
_DELTA_NET = _WIDE_HEADS | _layers("linear", "linear", "linear", "full", "linear")
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN3_5 = _DELTA_NET | _rope(mrope_section=[3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.25)
_QWEN3_VL = _WIDE_HEADS | _rope(mrope_section=[12, 10, 10], mrope_interleaved=True)

_GEMMA4 = _DENSE | _WINDOW | {"head_dim": 32, "global_head_dim": 64, "final_logit_softcapping": 30.0}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY}

TEXT = {
    "deepseek_v2": _DEEPSEEK | _GROUPS | {"n_shared_experts": 2, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK | _GROUPS,
    "deepseek_v32": _DEEPSEEK | _GROUPS | _INDEXER,
    "deepseek_v4": _TOKENS
    | _SHARED
    | _INDEXER
    | _WINDOW
    | _layers("sliding", "compressed_sparse", "heavily_compressed", "compressed_sparse")
    | {"hidden_size": WIDTH, "num_attention_heads": 4, "max_position_embeddings": 512}
    | {"head_dim": 64, "partial_rotary_factor": 0.5, "q_lora_rank": 96, "o_groups": 2, "o_lora_rank": 96}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}}
    | {"mlp_layer_types": ["hash_moe", "moe", "moe", "moe"]},
    "glm4_moe": _WIDE_HEADS | _SHARED | _FIRST_DENSE | {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _MLA | _SHARED | {"num_hidden_layers": 3},
    "glm_moe_dsa": _DEEPSEEK | _INDEXER,
    "gpt_oss": _WIDE_HEADS | _LOCAL_EXPERTS | _ALTERNATING | {"max_position_embeddings": 131072},
    "kimi_linear": _MLA
    | _ROUTED
    | _layers("linear", "linear", "linear", "full", "linear")
    | {"num_experts": 8, "q_lora_rank": None, "linear_head_dim": 64, "linear_num_heads": 4},
    "llama4_text": _WIDE_HEADS
    | _LOCAL_EXPERTS
    | {"num_hidden_layers": 6, "intermediate_size_mlp": 320, "num_experts_per_tok": 1}
    | {"interleave_moe_layer_step": 2, "attention_chunk_size": WINDOW},
    "llama": _DENSE,
    "minimax_m2": _WIDE_HEADS | _LOCAL_EXPERTS | _rope(partial_rotary_factor=0.5),
    "mistral4": _DEEPSEEK | {"max_position_embeddings": 1048576},
    "nemotron_h": _TOKENS
    | _SHARED
    | {"hidden_size": WIDTH, "intermediate_size": 320, "max_position_embeddings": 512}
    | {"layers_block_type": ["mamba", "moe", "mamba", "attention", "moe"]}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    | {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "chunk_size": WINDOW}
    | {"moe_shared_expert_intermediate_size": 160},
    "mixtral": _DENSE | _LOCAL_EXPERTS,
    "qwen2": _DENSE,
    "qwen3": _WIDE_HEADS,
    "qwen3_moe": _WIDE_HEADS | _QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_next": _DELTA_NET | _QWEN_SHARED,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _QWEN_SHARED,
    "gemma": _WIDE_HEADS,
    "gemma2": _WIDE_HEADS | _ALTERNATING | {"query_pre_attn_scalar": 64},
    "gemma3_text": _WIDE_HEADS | _ONE_GLOBAL_IN_6 | {"query_pre_attn_scalar": 64},
    "gemma4_text": _GEMMA4
    | _layers("sliding", "sliding", "full", "sliding", "sliding", "full")
    | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 3, "use_double_wide_mlp": True},
    "phi3": _DENSE,
    "ministral3": _WIDE_HEADS | {"max_position_embeddings": 262144},
    "granite": _DENSE
    | {"embedding_multiplier": 6.0, "logits_scaling": 2.0}
    | {"residual_multiplier": 0.5, "attention_multiplier": 0.125},
    "olmo2": _DENSE,
    "olmo3": _DENSE | _ONE_GLOBAL_IN_4,
    "olmoe": _PLAIN | _LOCAL_EXPERTS,
    "cohere2": _DENSE | _ONE_GLOBAL_IN_4 | {"logit_scale": 0.5},
    "smollm3": _DENSE | {"num_hidden_layers": 5},
    "glm4": _WIDE_HEADS,
    "starcoder2": _DENSE | _WINDOW,
    "gpt2": _TOKENS | {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gpt_neox": _PLAIN,
    "falcon": _STACK | {"num_attention_heads": 4, "max_position_embeddings": 512},
    "mamba": _STACK,
    "falcon_mamba": _STACK,
    "mamba2": _STACK
    | {"num_heads": 8, "head_dim": 32, "n_groups": 2, "state_size": 16, "chunk_size": WINDOW},
    "bert": _PLAIN,
    "xlm-roberta": _PLAIN | {"bos_token_id": 0, "pad_token_id": 1, "type_vocab_size": 1},
    "t5": _TOKENS
    | {"d_model": WIDTH, "d_kv": 64, "d_ff": 320, "num_layers": 2, "num_heads": 4}
    | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
}
TEXT["granitemoe"] = TEXT["granite"] | _LOCAL_EXPERTS

# Other shapes of a type above: name -> (model_type, settings).
VARIANTS = {
    "kimi_k2": ("deepseek_v3", _DEEPSEEK | {"n_group": 1, "topk_group": 1}),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | _layers("sliding", "full", "sliding", "full")
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 96},
    ),
    "nemotron_h_dense": (
        "nemotron_h",
        TEXT["nemotron_h"] | {"layers_block_type": ["mamba", "mlp", "mamba", "attention", "mlp"]},
    ),
}

_TOWER = {"hidden_size": 96, "intermediate_size": 160, "patch_size": 8}
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 32}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 3, "out_hidden_size": WIDTH}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}
_IMAGE = {"image_token_id": IMAGE_TOKEN, "video_token_id": VIDEO_TOKEN}
_QWEN_IMAGE = _IMAGE | {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
_FRAMED = {"image_token_index": IMAGE_TOKEN, "boi_token_index": IMAGE_START, "eoi_token_index": IMAGE_END}


def _wrapper(text, tower, **settings):
    return {"text_config": text, "vision_config": tower} | settings


MULTIMODAL = {
    "llama4": _wrapper(
        TEXT["llama4_text"],
        _VIT
        | {"intermediate_size": 384, "vision_output_dim": 160}
        | {"projector_input_dim": 160, "projector_output_dim": 160},
        **_FRAMED,
    ),
    "qwen3_5": _wrapper(TEXT["qwen3_5_text"], _QWEN3_TOWER, **_QWEN_IMAGE),
    "qwen3_5_moe": _wrapper(TEXT["qwen3_5_moe_text"], _QWEN3_TOWER, **_QWEN_IMAGE),
    "gemma3": _wrapper(
        TEXT["gemma3_text"], _VIT | {"vision_use_head": False}, mm_tokens_per_image=4, **_FRAMED
    ),
    "gemma4": _wrapper(
        TEXT["gemma4_text"],
        _TOWER
        | {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 32}
        | {"pooling_kernel_size": 2, "position_embedding_size": 16},
        **_IMAGE,
    ),
    "mistral3": _wrapper(
        TEXT["ministral3"] | {"model_type": "ministral3"},
        _VIT | {"model_type": "pixtral"},
        image_token_index=IMAGE_TOKEN,
        tie_word_embeddings=False,
    ),
    "qwen2_vl": _wrapper(
        _DENSE | _rope(mrope_section=[4, 6, 6]),
        {"depth": 2, "embed_dim": 96, "num_heads": 3, "hidden_size": WIDTH, "patch_size": 8},
        **_QWEN_IMAGE,
    ),
    "qwen2_5_vl": _wrapper(
        _DENSE | _rope(mrope_section=[4, 6, 6]),
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        **_QWEN_IMAGE,
    ),
    "qwen3_vl": _wrapper(_QWEN3_VL, _DEEPSTACK, **_QWEN_IMAGE),
    "qwen3_vl_moe": _wrapper(
        _QWEN3_VL | _QWEN_EXPERTS | {"tie_word_embeddings": False}, _DEEPSTACK, **_QWEN_IMAGE
    ),
}

MODELS = {name: (name, settings) for name, settings in (TEXT | MULTIMODAL).items()} | VARIANTS

_AUTO_CLASSES = {
    "bert": "AutoModel",
    "xlm-roberta": "AutoModel",
    "t5": "AutoModelForSeq2SeqLM",
    "mistral4": "Mistral4ForCausalLM",
} | dict.fromkeys(MULTIMODAL, "AutoModelForImageTextToText")


def auto_class(name):
    """The class whose `from_pretrained` loads this model."""
    return getattr(transformers, _AUTO_CLASSES.get(MODELS[name][0], "AutoModelForCausalLM"))


def config(name, **overrides):
    """Overrides of `text_config` and `vision_config` are merged into those tables."""
    model_type, settings = copy.deepcopy(MODELS[name])
    for key, value in overrides.items():
        settings[key] = settings[key] | value if key in ("text_config", "vision_config") else value
    return transformers.AutoConfig.for_model(model_type, **settings)


def _perturb(name, tensor):
    if name.endswith("A_log"):
        tensor.uniform_(-1.5, 1)
    elif "conv1d.weight" in name:
        tensor.normal_(0, 0.4)
    elif tensor.ndim > 1:
        tensor.normal_(0, 0.05)
    elif name.endswith("sinks"):
        tensor.normal_(1, 1)
    elif name.endswith("correction_bias"):
        tensor.normal_(0, 0.05)
    else:
        # Around its initial value, which is the neutral one: Gemma's norms start at 0 and Llama's at 1.
        tensor.add_(torch.randn_like(tensor), alpha=0.05 if name.endswith("bias") else 0.2)


def build(name, dtype=torch.float32, **overrides):
    settings, loader = config(name, **overrides), auto_class(name)
    torch.manual_seed(0)
    model = loader.from_config(settings) if hasattr(loader, "from_config") else loader(settings)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key.endswith("tid2eid"):
            tensor.data = torch.rand(len(tensor), settings.n_routed_experts).topk(tensor.shape[1]).indices
        elif tensor.is_floating_point():
            _perturb(key, tensor.data)
            if name.startswith("gemma4") and key.endswith("k_norm.weight"):
                # Its scores are not divided, and would be so large that any rounding changes the logits.
                tensor.data *= 0.25
            # Not model.to(), which would also round the rotary tables that no checkpoint holds.
            tensor.data = tensor.data.to(dtype)
    return model.eval()


def save(model, folder, fused=False):
    """Saves under the hub's names or, if `fused`, as the model is in memory, where experts are stacked."""
    model.save_pretrained(folder, save_original_format=not fused)
    return folder


def text_inputs(model, ids=IDS):
    inputs = {"input_ids": torch.tensor([ids])}
    return inputs | {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else inputs


def image_inputs(model):
    """A prompt around one image of 4 by 4 patches, which every tower here turns into 4 tokens."""
    ids = torch.tensor([[*IDS[:8], IMAGE_START, *[IMAGE_TOKEN] * 4, IMAGE_END, *IDS[8:]]])
    pixels = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    inputs, model_type = {"input_ids": ids, "pixel_values": pixels}, model.config.model_type
    if model_type.startswith("qwen"):
        inputs["pixel_values"] = pixels.reshape(16, -1).repeat(1, 2)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
        inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).int()
    elif model_type == "gemma4":
        inputs["pixel_values"] = pixels.reshape(1, 16, -1)
        inputs["image_position_ids"] = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
    elif model_type == "mistral3":
        inputs["image_sizes"] = torch.tensor([[32, 32]])
    return inputs


@torch.no_grad()
def outputs(model, inputs=None):
    """The logits at each position, or an encoder's last hidden states."""
    result = model(**(inputs or text_inputs(model)), use_cache=False)
    return result.get("logits", result.get("last_hidden_state"))[0].float().numpy()
