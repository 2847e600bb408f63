"""Llama 4 in llama.cpp."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

from support import families, fp4_files, gguf_files, hf_folders, llama_cpp, qdist, safetensors_files
from support.tensors import Tensor, relative_error

pytestmark = llama_cpp.needed

CHUNK = {"attention_chunk_size": 8192}
SCOUT_ROPE = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
SCOUT_ROPE |= {"original_max_position_embeddings": 64}


def test_scout_as_released():
    text = {"rope_parameters": ..., "rope_scaling": SCOUT_ROPE, "rope_theta": 5e5, "no_rope_layers": []}
    text |= {"layer_types": ..., "moe_layers": ..., "attn_temperature_tuning": ...}
    families.save("llama4", {"text_config": text}, text_config=CHUNK | {"interleave_moe_layer_step": 1})
    families.check("llama4")
    assert "rope_freqs.weight" in gguf_files.types("out.gguf")


def test_maverick_has_no_norms_of_queries_and_keys():
    families.save("llama4_text", num_local_experts=128, intermediate_size=32, use_qk_norm=False, **CHUNK)
    ids, logits = families.check("llama4_text")
    assert relative_error(logits, families.logits_of("llama4_text", ids, use_qk_norm=True)) > 0.1


def test_separate_experts_give_the_same_file():
    families.save("llama4_text", num_experts_per_tok=2, tie_word_embeddings=True, **CHUNK)
    families.check("llama4_text")
    tensors = safetensors.numpy.load_file("model/model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        experts, _, fused = name.rpartition(".")
        kinds = fused.split("_")[:-1]
        for number, matrix in enumerate(tensors.pop(name)):
            for kind, rows in zip(kinds, np.split(matrix.T, len(kinds)), strict=True):
                tensors[f"{experts}.{number}.{kind}_proj.weight"] = np.ascontiguousarray(rows)
    safetensors.numpy.save_file(tensors, "model/model.safetensors")
    qdist.convert("model", "separate.gguf")
    np.testing.assert_equal(gguf_files.values("separate.gguf"), gguf_files.values("out.gguf"))


def test_experts_in_modelopts_nvfp4():
    families.save("llama4_text", **CHUNK)
    shutil.copytree("model", "packed")
    floats, random = hf_folders.read("model"), np.random.default_rng(0)
    packed, factor = dict(floats), np.array(4e-5, np.float32)
    for name in [name for name in floats if ".experts." in name]:
        n_experts, n_inputs, n_outputs = floats[name].shape
        parts = fp4_files.nvfp4((n_experts, n_outputs, n_inputs), random)
        pairs, scales, values = (np.ascontiguousarray(part.swapaxes(1, 2)) for part in parts)
        floats[name] = Tensor.of(values * factor)
        for ending, part in {"": pairs, "_weight_scale": scales, "_weight_scale_2": factor}.items():
            packed[name + ending] = Tensor.of(part)
    for folder, tensors in {"model": floats, "packed": packed}.items():
        safetensors_files.write(f"{folder}/model.safetensors", tensors, {"format": "pt"})
    qdist.convert("packed", "out.gguf", "--scheme", "f32")
    ids, logits = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY)
    assert relative_error(logits, families.logits_of("llama4_text", ids)) < 1e-3
    qdist.convert("packed", "plain.gguf")
    assert gguf_files.types("plain.gguf")["blk.1.ffn_up_exps.weight"] == "bf16"
    qdist.verify("plain.gguf", "--against", "packed")


def test_quantized():
    families.save("llama4_text", dtype=torch.bfloat16, **CHUNK)
    families.check("llama4_text", "--scheme", "q8_0", tolerance=0.1)


@pytest.mark.parametrize(
    ("change", "context"),
    [
        ({"attention_chunk_size": 100}, 100),
        ({"attention_chunk_size": None, "layer_types": ...}, 8192),
        ({"layer_types": ["full_attention"] * 6}, 8192),
        ({"floor_scale": 50}, 49),
        ({"attn_scale": 0.2}, 8191),
        ({"attn_temperature_tuning": False}, 8191),
        ({"attn_temperature_tuning": 4}, 10485760),
    ],
)
def test_context_ends_where_llama_cpp_would_differ(change, context):
    families.save("llama4_text", change, max_position_embeddings=10485760, **CHUNK)
    qdist.convert("model", "out.gguf")
    assert gguf_files.entries("out.gguf")["llama4.context_length"] == context


@pytest.mark.parametrize(
    "change",
    [
        {"use_qk_norm": False},
        {"no_rope_layers": [1, 0] * 3},
        {"moe_layers": [0, 1]},
        {"attention_bias": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_refuses_what_llama_cpp_fixes(change):
    families.save("llama4_text", change)
    families.refuses(*change)
