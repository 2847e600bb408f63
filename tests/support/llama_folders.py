"""Hugging Face folders of Llama's shape, made without transformers."""

import json

import numpy as np

from support import hf_folders
from support.tensors import Tensor, gaussian


def config(n_layers=2, width=256, ffn=512, vocabulary=96, **settings):
    return {
        "model_type": "llama",
        "num_hidden_layers": n_layers,
        "hidden_size": width,
        "intermediate_size": ffn,
        "vocab_size": vocabulary,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    } | settings


def tensors(settings, dtype="BF16", seed=0):
    width, ffn, n_experts = (
        settings["hidden_size"],
        settings["intermediate_size"],
        settings.get("num_local_experts"),
    )
    head = settings.get("head_dim", width // settings["num_attention_heads"])
    queries, keys = head * settings["num_attention_heads"], head * settings["num_key_value_heads"]
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    layer |= {"self_attn.q_proj": [queries, width], "self_attn.o_proj": [width, queries]}
    layer |= {"self_attn.k_proj": [keys, width], "self_attn.v_proj": [keys, width]}
    for block in [f"mlp.experts.{i}" for i in range(n_experts)] if n_experts else ["mlp"]:
        layer |= {
            f"{block}.gate_proj": [ffn, width],
            f"{block}.up_proj": [ffn, width],
            f"{block}.down_proj": [width, ffn],
        }
    if n_experts:
        layer["mlp.gate"] = [n_experts, width]
    shapes = {"model.embed_tokens": [settings["vocab_size"], width], "model.norm": [width]}
    shapes |= {
        f"model.layers.{i}.{name}": shape
        for i in range(settings["num_hidden_layers"])
        for name, shape in layer.items()
    }
    if not settings.get("tie_word_embeddings"):
        shapes["lm_head"] = shapes["model.embed_tokens"]
    return {
        f"{name}.weight": gaussian(*shape, dtype=dtype, seed=(seed, name)) for name, shape in shapes.items()
    }


def write(folder, settings=None, weights=None, side_files=None):
    settings = settings or config()
    weights = weights or tensors(settings)
    hf_folders.write(
        folder, weights, side_files={"config.json": json.dumps(settings).encode()} | (side_files or {})
    )
    return weights


def fuse_experts(tensors, n_experts=3):
    fused = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for layer in sorted({name.partition(".experts.")[0] for name in tensors.keys() - fused.keys()}):
        gate, up, down = (
            np.stack([tensors[f"{layer}.experts.{i}.{kind}_proj.weight"].array for i in range(n_experts)])
            for kind in ("gate", "up", "down")
        )
        fused[f"{layer}.experts.gate_up_proj"] = Tensor.of(np.concatenate([gate, up], axis=1))
        fused[f"{layer}.experts.down_proj"] = Tensor.of(down)
    return fused
