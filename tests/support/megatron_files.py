"""Megatron Core's tensors of a Hugging Face model, made in NumPy by Megatron-Bridge's mappings."""

import re

import numpy as np

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"

_OUTSIDE = {
    "model.embed_tokens.weight": EMBEDDING,
    "model.norm.weight": "decoder.final_layernorm.weight",
    "lm_head.weight": HEAD,
}
_RENAMED = {
    "self_attn.o_proj": "self_attention.linear_proj",
    "self_attn.q_norm": "self_attention.q_layernorm",
    "self_attn.k_norm": "self_attention.k_layernorm",
    "self_attn.sinks": "self_attention.core_attention.softmax_offset",
    "self_attn.q_proj": "self_attention.linear_q_proj",
    "self_attn.q_a_proj": "self_attention.linear_q_down_proj",
    "self_attn.q_b_proj": "self_attention.linear_q_up_proj",
    "self_attn.kv_a_proj_with_mqa": "self_attention.linear_kv_down_proj",
    "self_attn.kv_b_proj": "self_attention.linear_kv_up_proj",
    "mlp.gate.e_score_correction_bias": "mlp.router.expert_bias",
    "mlp.gate.weight": "mlp.router.weight",
    "mlp.shared_expert_gate.weight": "mlp.shared_experts.gate_weight",
    "post_feedforward_layernorm": "mlp.linear_fc2.post_layernorm",
}
# Each norm's name as a module, and where Transformer Engine fuses it.
_NORMS = {
    "input_layernorm": ("input_layernorm", "self_attention.linear_qkv"),
    "post_attention_layernorm": ("pre_mlp_layernorm", "mlp.linear_fc1"),
    "pre_feedforward_layernorm": ("pre_mlp_layernorm", "mlp.linear_fc1"),
    "self_attn.q_a_layernorm": ("self_attention.q_layernorm", "self_attention.linear_q_up_proj"),
    "self_attn.kv_a_layernorm": ("self_attention.kv_layernorm", "self_attention.linear_kv_up_proj"),
}
_PREDICTION = {
    "enorm.weight": "enorm.weight",
    "hnorm.weight": "hnorm.weight",
    "eh_proj.weight": "eh_proj.weight",
    "shared_head.norm.weight": "final_layernorm.weight",
}


def _plain_experts(layer):
    """Mixtral's and gpt-oss's experts, as the other families have them."""
    plain = {}
    for name, array in layer.items():
        name = name.replace("block_sparse_moe", "mlp").replace("shared_expert.", "shared_experts.")
        for old, new in {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}.items():
            name = name.replace(old, new)
        if not (stack := re.fullmatch(r"mlp.experts.(gate_up|down)_proj(_bias)?", name)):
            plain[name] = array
            continue
        for index, expert in enumerate(array):
            rows = expert.T
            parts = {"down": rows} if stack[1] == "down" else {"gate": rows[0::2], "up": rows[1::2]}
            for role, part in parts.items():
                plain[f"mlp.experts.{index}.{role}_proj.{'bias' if stack[2] else 'weight'}"] = part
    return plain


def _fused(layer, n_groups):
    for kind in ("weight", "bias"):
        if f"self_attn.k_proj.{kind}" in layer:
            parts = [layer.pop(f"self_attn.{role}_proj.{kind}") for role in "qkv"]
            row = parts[0].shape[1:]
            groups = np.concatenate([part.reshape(n_groups, -1, *row) for part in parts], axis=1)
            layer[f"self_attention.linear_qkv.{kind}"] = groups.reshape(-1, *row)
    for name in [name for name in layer if ".gate_proj." in name]:
        halves = layer.pop(name), layer.pop(name.replace("gate_proj", "up_proj"))
        layer[name.replace("gate_proj", "linear_fc1")] = np.concatenate(halves)
    return layer


def _layer_name(name, layer, fuses_norms):
    module = name.removesuffix(".weight")
    if module == "post_attention_layernorm" and "pre_feedforward_layernorm.weight" in layer:
        return "self_attention.linear_proj.post_layernorm.weight"
    if module in _NORMS:
        apart, fused = _NORMS[module]
        return f"{fused}.layer_norm_weight" if fuses_norms else f"{apart}.weight"
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return re.sub(r"\.experts\.(\d+)", r".experts.local_experts.\1", name).replace(
        ".down_proj", ".linear_fc2"
    )


def whole_model(weights, config, fuses_norms=True, padding=0):
    """Arrays under the names that they have in memory, with numbered layers and `local_experts`."""
    model, layers = {}, {}
    for name, array in weights.items():
        if place := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
            layers.setdefault(int(place[1]), {})[place[2]] = array
        elif array.ndim == 2:
            model[_OUTSIDE[name]] = np.pad(array, ((0, padding), (0, 0)), constant_values=7)
        else:
            model[_OUTSIDE[name]] = array
    for index, layer in sorted(layers.items()):
        prefix = f"decoder.layers.{index}."
        if index >= config["num_hidden_layers"]:
            prefix = f"mtp.layers.{index - config['num_hidden_layers']}."
            model |= {prefix + new: layer.pop(old) for old, new in _PREDICTION.items()}
            del layer["embed_tokens.weight"], layer["shared_head.head.weight"]
            prefix += "transformer_layer."
        layer = _fused(_plain_experts(layer), config["num_key_value_heads"])
        model |= {prefix + _layer_name(name, layer, fuses_norms): array for name, array in layer.items()}
    return model


def _stacked(model, pattern, replacement):
    stacks, rest = {}, {}
    for name, array in model.items():
        if number := re.search(pattern, name):
            stacks.setdefault(re.sub(pattern, replacement, name), {})[int(number[1])] = array
        else:
            rest[name] = array
    return rest | {name: np.stack([stack[i] for i in range(len(stack))]) for name, stack in stacks.items()}


def saved(model):
    """As torch_dist has it: experts are stacked, and so are layers if they are all alike."""
    model = _stacked(model, r"local_experts\.(\d+)\.", "experts.")
    is_mixed = all(any(word in name for name in model) for word in ("mlp.router", "mlp.linear_fc2"))
    return model if is_mixed else _stacked(model, r"decoder\.layers\.(\d+)\.", "decoder.layers.")


def grouped(model):
    """As Transformer Engine's grouped products have it in memory."""
    return {re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name): array for name, array in model.items()}


def singletons(model):
    """As `singleton_local_shards` saves it."""
    result = {}
    for name, array in model.items():
        name = name.replace("local_experts", "experts")
        if name.endswith(("linear_fc1.weight", "linear_fc1.bias")):
            result[name + "_w"], result[name + "_v"] = np.split(array, 2)
        else:
            result[name] = array
    return result
