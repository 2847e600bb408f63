"""Llama 4 in llama.cpp."""

import numpy as np
import pytest
import safetensors.numpy
import torch

from support import families, gguf_files, llama_cpp, qdist
from support.tensors import relative_error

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
