"""Folders in the form in which DeepSeek-V3 (FP8) and gpt-oss (MXFP4) are released, in any size."""

import json
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.tensor_files import gaussian_bf16

Config = dict[str, Any]
Entry = tuple[str, str, list[int]]
"""A tensor's name, type and shape."""

WIDTHS = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}
SHARD_BYTES = 5 * 10**9
BLOCK = 128

DEEPSEEK_V3: Config = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163840,
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]},
}

GPT_OSS_120B: Config = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}


def _ends(config: Config) -> Iterator[Entry]:
    for name in ("model.embed_tokens", "lm_head"):
        yield f"{name}.weight", "BF16", [config["vocab_size"], config["hidden_size"]]
    yield "model.norm.weight", "BF16", [config["hidden_size"]]


def _norms(layer: str, config: Config) -> Iterator[Entry]:
    for name in ("input", "post_attention"):
        yield f"{layer}.{name}_layernorm.weight", "BF16", [config["hidden_size"]]


def _fp8(module: str, *shape: int) -> Iterator[Entry]:
    yield f"{module}.weight", "F8_E4M3", list(shape)
    yield f"{module}.weight_scale_inv", "F32", [math.ceil(length / BLOCK) for length in shape]


def _fp8_mlp(module: str, hidden: int, inner: int) -> Iterator[Entry]:
    yield from _fp8(f"{module}.gate_proj", inner, hidden)
    yield from _fp8(f"{module}.up_proj", inner, hidden)
    yield from _fp8(f"{module}.down_proj", hidden, inner)


def _latent_attention(module: str, config: Config) -> Iterator[Entry]:
    hidden, heads, values = config["hidden_size"], config["num_attention_heads"], config["v_head_dim"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    still, turned = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    yield from _fp8(f"{module}.q_a_proj", q_rank, hidden)
    yield from _fp8(f"{module}.q_b_proj", heads * (still + turned), q_rank)
    yield from _fp8(f"{module}.kv_a_proj_with_mqa", kv_rank + turned, hidden)
    yield from _fp8(f"{module}.kv_b_proj", heads * (still + values), kv_rank)
    yield from _fp8(f"{module}.o_proj", hidden, heads * values)
    yield f"{module}.q_a_layernorm.weight", "BF16", [q_rank]
    yield f"{module}.kv_a_layernorm.weight", "BF16", [kv_rank]


def _deepseek_v3(config: Config) -> Iterator[Entry]:
    hidden, experts = config["hidden_size"], config["n_routed_experts"]
    yield from _ends(config)
    for index in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        layer = f"model.layers.{index}"
        yield from _norms(layer, config)
        yield from _latent_attention(f"{layer}.self_attn", config)
        if index < config["first_k_dense_replace"]:
            yield from _fp8_mlp(f"{layer}.mlp", hidden, config["intermediate_size"])
            continue
        yield f"{layer}.mlp.gate.weight", "BF16", [experts, hidden]
        yield f"{layer}.mlp.gate.e_score_correction_bias", "F32", [experts]
        for expert in ["shared_experts", *(f"experts.{number}" for number in range(experts))]:
            yield from _fp8_mlp(f"{layer}.mlp.{expert}", hidden, config["moe_intermediate_size"])


def _gpt_oss(config: Config) -> Iterator[Entry]:
    hidden, inner, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    linear = {"self_attn.q_proj": [queries, hidden], "self_attn.o_proj": [hidden, queries]}
    linear |= {"self_attn.k_proj": [keys, hidden], "self_attn.v_proj": [keys, hidden]}
    linear |= {"mlp.router": [experts, hidden]}
    yield from _ends(config)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield from _norms(layer, config)
        yield f"{layer}.self_attn.sinks", "BF16", [config["num_attention_heads"]]
        for module, shape in linear.items():
            yield f"{layer}.{module}.weight", "BF16", shape
            yield f"{layer}.{module}.bias", "BF16", shape[:1]
        for module, outputs, inputs in (("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner)):
            yield f"{layer}.mlp.experts.{module}_blocks", "U8", [experts, outputs, inputs // 32, 16]
            yield f"{layer}.mlp.experts.{module}_scales", "U8", [experts, outputs, inputs // 32]
            yield f"{layer}.mlp.experts.{module}_bias", "BF16", [experts, outputs]


def _n_bytes(entry: Entry) -> int:
    return WIDTHS[entry[1]] * math.prod(entry[2])


def _content(entry: Entry) -> bytes:
    """Seeded codes of every value but NaN, under scales of a trained model's size."""
    name, dtype, shape = entry
    random = np.random.default_rng(0)
    if dtype == "BF16":
        return gaussian_bf16(shape).tobytes()
    if dtype == "F32":
        return random.uniform(1e-4, 2e-4, shape).astype(np.float32).tobytes()
    if name.endswith("_scales"):
        return random.integers(118, 122, shape, np.uint8).tobytes()
    codes = random.integers(0, 256, shape, np.uint8)
    return (codes if dtype == "U8" else np.where(codes & 0x7F == 0x7F, 0, codes).astype(np.uint8)).tobytes()


def _write_shard(path: Path, entries: list[Entry], is_sparse: bool) -> None:
    header, offset = {}, 0
    for entry in entries:
        name, dtype, shape = entry
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + _n_bytes(entry)]}
        offset += _n_bytes(entry)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry in [] if is_sparse else entries:
            file.write(_content(entry))
    os.truncate(path, 8 + len(text) + offset)


def _write_tokenizer(folder: Path, n_tokens: int) -> None:
    """A byte-level BPE with a merge for each token past the bytes, since planning reads them all."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(point) for point in [*shown, *range(256, 512 - len(shown))]]
    merges = []
    while len(tokens) < n_tokens - 1:
        left, right = divmod(len(tokens) - 256, 256)
        merges.append([tokens[left], tokens[right]])
        tokens.append(tokens[left] + tokens[right])
    tokenizer = {
        "added_tokens": [{"id": n_tokens - 1, "content": "</s>", "special": True}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))


def write_folder(folder: Path, config: Config, *, is_sparse: bool) -> list[Entry]:
    """A sparse folder has only zeros, which take no space."""
    entries = list({"deepseek_v3": _deepseek_v3, "gpt_oss": _gpt_oss}[config["model_type"]](config))
    shards: list[list[Entry]] = []
    filled = SHARD_BYTES
    for entry in entries:
        if filled >= SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += _n_bytes(entry)
    folder.mkdir()
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / file, shard, is_sparse)
        places |= {name: file for name, _, _ in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder, config["vocab_size"])
    return entries
