"""gpt-oss in llama.cpp, from floats and from MXFP4."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from support import families, fp4_files, gguf_files, llama_cpp, qdist
from support.tensors import relative_error

pytestmark = llama_cpp.needed

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
ROUNDED = {"rope_parameters": YARN | {"rope_theta": 150000.0, "truncate": True}}


def test_logits_match_where_the_ramp_is_rounded():
    families.save("gpt_oss", **ROUNDED)
    ids, logits = families.check("gpt_oss")
    assert relative_error(logits, families.logits_of("gpt_oss", ids, sliding_window=500)) > 0.1


def test_released_ramp_is_rounded_with_a_note():
    released = {"rope_parameters": ..., "rope_theta": 150000, "rope_scaling": YARN | {"truncate": False}}
    families.save("gpt_oss", released | {"swiglu_alpha": ..., "experts_per_token": 2})
    assert "rounds the ends of YaRN's ramp" in qdist.run("convert", "model", "out.gguf").transcript
    ids, logits = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY)
    rounded = relative_error(logits, families.logits_of("gpt_oss", ids, **ROUNDED))
    assert 10 * rounded < relative_error(logits, families.logits_of("gpt_oss", ids)) < 0.01


def test_tied_head():
    families.save("gpt_oss", tie_word_embeddings=True, **ROUNDED)
    families.check("gpt_oss")


def test_quantized():
    families.save("gpt_oss", dtype=torch.bfloat16, **ROUNDED)
    families.check("gpt_oss", "--scheme", "q8_0", tolerance=0.1)
    types = gguf_files.types("out.gguf")
    assert types["blk.0.ffn_gate_exps.weight"] == "q8_0"
    assert types["blk.0.ffn_gate_exps.bias"] == types["blk.0.attn_sinks.weight"] == "f32"


def test_mxfp4_experts_keep_their_codes():
    families.save("gpt_oss", **ROUNDED)
    floats, packed = safetensors.numpy.load_file("model/model.safetensors"), {}
    rng = np.random.default_rng(0)
    for name, array in floats.items():
        if name.endswith("_proj"):
            parts, floats[name] = fp4_files.gpt_oss_experts(name, *array.shape, rng)
            packed |= {key: part.array for key, part in parts.items()}
        else:
            packed[name] = array
    safetensors.numpy.save_file(floats, "model/model.safetensors")
    qdist.convert("model", "floats.gguf")
    ids, _ = llama_cpp.evaluate("floats.gguf", families.TEXT)
    expected = families.logits_of("gpt_oss", ids)

    safetensors.numpy.save_file(packed, "model/model.safetensors")
    config = Path("model/config.json")
    method = {"quantization_config": {"quant_method": "mxfp4"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | method))
    qdist.convert("model", "out.gguf", ranks=2)
    qdist.verify("out.gguf", "--against", "model")
    types, values = gguf_files.types("out.gguf"), gguf_files.values("out.gguf")
    assert {kind for name, kind in types.items() if name.endswith("_exps.weight")} == {"mxfp4"}
    for name, array in gguf_files.values("floats.gguf").items():
        np.testing.assert_array_equal(values[name], array, name)
    # llama.cpp rounds the inputs of such a product to 8 bits.
    assert relative_error(llama_cpp.evaluate("out.gguf", families.TEXT)[1], expected) < 0.05


@pytest.mark.parametrize(
    "change",
    [
        {"swiglu_limit": 5.0},
        {"swiglu_alpha": 1.0},
        {"attention_bias": False},
        {"layer_types": ["full_attention", "sliding_attention", "full_attention"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_refuses_what_llama_cpp_fixes(change):
    families.save("gpt_oss", change)
    families.refuses(*change)
