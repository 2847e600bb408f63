"""FP4 as the real libraries pack and decode it, and as llama.cpp computes with it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import families, fp4_files, gguf_files, llama_cpp, qdist
from support.tensors import relative_error

WEIGHTS = "model.safetensors"


def compress(weight, kind):
    """A module's tensors, and the weight that the library makes of them."""
    scheme = preset_name_to_scheme(f"{kind.upper()}A16", ["Linear"])
    state = {"weight": weight}
    if kind == "nvfp4":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    bounds = weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    state["weight_scale"], _ = calculate_qparams(*bounds, scheme.weights, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(f"{kind}-pack-quantized")
    packed = compressor.compress(state, scheme)
    return packed, compressor.decompress(packed, scheme)["weight"]


def pack_model(kind):
    """Makes the folder `packed` of `model`, which gets the decoded weights. Returns those."""
    tensors, packed, decoded = load_file(f"model/{WEIGHTS}"), {}, {}
    for name, tensor in tensors.items():
        is_linear = tensor.ndim == 2 and name.endswith(".weight") and "embed" not in name
        if not is_linear or min(tensor.shape) < 16 or tensor.shape[1] % 32:
            packed[name] = tensor
            continue
        parts, decoded[name] = compress(tensor, kind)
        packed |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    shutil.copytree("model", "packed")
    save_file(packed, f"packed/{WEIGHTS}", {"format": "pt"})
    save_file(tensors | {n: t.float() for n, t in decoded.items()}, f"model/{WEIGHTS}", {"format": "pt"})
    config = json.loads(Path("model/config.json").read_text())
    config["quantization_config"] = fp4_files.CONFIGS[f"compressed {kind}"]
    Path("packed/config.json").write_text(json.dumps(config))
    return decoded


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_the_values_are_those_of_compressed_tensors(kind):
    families.save("llama")
    decoded = pack_model(kind)
    qdist.convert("packed", "out.safetensors", "--scheme", "bf16")
    ours = load_file("out.safetensors")
    assert decoded
    for name, weight in decoded.items():
        assert torch.equal(ours[name], weight), name


def test_the_values_are_those_of_transformers_for_gpt_oss():
    tensors, _ = fp4_files.gpt_oss_experts("gate_up_proj", 3, 64, 80, np.random.default_rng(0))
    tensors = {name: torch.tensor(tensor.array) for name, tensor in tensors.items()}
    save_file(tensors, "in.safetensors")
    qdist.convert("in.safetensors", "out.safetensors", "--scheme", "bf16")
    expected = convert_moe_packed_tensors(tensors["gate_up_proj_blocks"], tensors["gate_up_proj_scales"])
    assert torch.equal(load_file("out.safetensors")["gate_up_proj"], expected)


EXPERTS = {"moe_intermediate_size": 128}


@llama_cpp.needed
@pytest.mark.parametrize(
    ("kind", "name", "settings", "kept"),
    [
        ("mxfp4", "llama", {}, "ffn_down"),
        ("mxfp4", "qwen3_moe", EXPERTS, "ffn_down_exps"),
        ("nvfp4", "llama", {}, "ffn_down"),
        ("nvfp4", "llama", {"attention_bias": True, "mlp_bias": True}, "attn_output"),
        ("nvfp4", "qwen3_moe", EXPERTS, "ffn_down_exps"),
        ("nvfp4", "qwen2", {}, "attn_q"),
    ],
)
def test_llama_cpp_computes_with_the_same_codes(kind, name, settings, kept):
    families.save(name, **settings)
    pack_model(kind)
    qdist.convert("packed", "out.gguf")
    assert gguf_files.types("out.gguf")[f"blk.1.{kept}.weight"] == kind
    ids, logits = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY)
    # llama.cpp rounds the inputs of these products to 8 bits.
    assert relative_error(logits, families.logits_of(name, ids)) < 0.04
    qdist.verify("out.gguf", "--against", "packed")
