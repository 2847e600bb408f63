"""Small models with the same bytes everywhere, and conversions that use what qdist knows of models."""

import hashlib
import json
import math
from pathlib import Path

import numpy as np

from support import llama_folders, marian_files
from support.tensors import NUMPY_TYPES, Tensor


def weights(name, shape, dtype="BF16"):
    """Bell-shaped. NumPy does not promise that its own generators keep their streams."""
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * math.prod(shape)), np.uint8)
    return Tensor.of((noise.reshape(*shape, 4).sum(-1, np.float32) - 510) / np.float32(8192)).cast(dtype)


def _model(more=None, without="none", dtype="BF16", **settings):
    settings = llama_folders.config(**{"n_layers": 3, "ffn": 256, "max_position_embeddings": 64} | settings)
    shapes = {
        name: tensor.shape for name, tensor in llama_folders.tensors(settings).items() if without not in name
    }
    for layer in range(settings["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in (more or {}).items()}
    return settings, {name: weights(name, shape, dtype) for name, shape in shapes.items()}


def _in_fp8(settings, tensors, scale_dtype):
    coded = {}
    for name, tensor in tensors.items():
        if not name.endswith("_proj.weight"):
            coded[name] = tensor
            continue
        coded[name] = Tensor.of((tensor.array.astype(np.float32) * 4096).astype(NUMPY_TYPES["F8_E4M3"]))
        noise = weights(f"{name} scales", [-(-n // 128) for n in tensor.shape], "F32").array
        coded[f"{name}_scale_inv"] = Tensor.of((1 + noise) / np.float32(4096)).cast(scale_dtype)
    return settings | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, coded


def _models():
    biases = {f"self_attn.{x}_proj.bias": [n] for x, n in zip("qkv", [256, 128, 128], strict=True)}
    norms = {f"self_attn.{x}_norm.weight": [64] for x in "qk"}
    shared = {f"mlp.shared_expert.{x}_proj.weight": [256, 256] for x in ("gate", "up", "down")}
    shared["mlp.shared_expert_gate.weight"] = [1, 256]
    routed = {"num_local_experts": 3, "num_experts_per_tok": 2}
    qwen = routed | {"num_experts": 3, "moe_intermediate_size": 256, "head_dim": 64}
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    mixtral = _model(model_type="mixtral", **routed)
    qwen3_moe = _model(norms, model_type="qwen3_moe", norm_topk_prob=True, **qwen)
    return {
        "llama": _model(
            biases, attention_bias=True, rope_scaling=rope | {"original_max_position_embeddings": 16}
        ),
        "mistral": _model(model_type="mistral", tie_word_embeddings=True, dtype="F16", n_layers=9),
        "mixtral": (mixtral[0], llama_folders.fuse_experts(mixtral[1])),
        "qwen2": _model(biases, model_type="qwen2", dtype="F32"),
        "qwen3": _model(norms, model_type="qwen3", head_dim=64, tie_word_embeddings=True),
        "qwen2_moe": _model(
            biases | shared, model_type="qwen2_moe", shared_expert_intermediate_size=256, **qwen
        ),
        "qwen3_moe": qwen3_moe,
        "llama-fp8": _in_fp8(*_model(), "F32"),
        "qwen3_moe-fp8": _in_fp8(*qwen3_moe, "BF16"),
    }


def write_models(folder):
    """Returns their paths."""
    models = _models()
    for name, (settings, tensors) in models.items():
        llama_folders.write(Path(folder, name), settings, tensors)
        Path(folder, name, "config.json").write_text(json.dumps(settings | {"_name_or_path": name}))
    Path(folder, "marian.npz").write_bytes((marian_files.SAMPLES / "odd.npz").read_bytes())
    return [Path(folder, name) for name in [*models, "marian.npz"]]


MIXED = "int4 --rule *.self_attn.*=int8"
SCHEMES = {
    "gguf": ["none", "f16", "q8_0", "q4_k_m", "q5_k_m --rule blk.1.ffn_up*=q4_0 --shard-size 300KB"],
    "hf": ["none", "f16", "int4:asym", "fp8:block=128 --activations fp8", "int8 --activations int8", MIXED],
    "qd": ["none", "int4", "q6_k", "fp8:block=64 --exclude *norm* --rename ^model.=m."],
}
MARIAN_SCHEMES = {"marian": ["f32", "intgemm8"], "marian-upstream": ["intgemm16", "packed8avx2"]}


def recipes(source):
    """The options of each conversion of it."""
    for sink, schemes in (MARIAN_SCHEMES if "marian" in Path(source).name else SCHEMES).items():
        for scheme in schemes:
            yield ["--to", sink, "--scheme", *scheme.split()]
