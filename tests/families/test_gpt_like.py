"""GPT-2, GPT-NeoX and Falcon in llama.cpp."""

import pytest
import torch
import transformers

from support import families, gguf_files, hub, llama_cpp, qdist
from support.tensors import relative_error

pytestmark = llama_cpp.needed

# llama.cpp looks GELU up in a table of F16.
TOLERANCE = 2e-3
OLDER_ROPE = {"rope_parameters": ..., "rotary_pct": 0.5, "rotary_emb_base": 500}
FALCON_7B = {"num_kv_heads": ..., "ffn_hidden_size": ..., "rope_parameters": ...}
FALCON_7B |= {"auto_map": {"AutoModelForCausalLM": "modeling_falcon.FalconForCausalLM"}}
FALCON_40B = {"new_decoder_architecture": True, "num_attention_heads": 8, "num_kv_heads": 2}
FALCON_2 = FALCON_40B | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 320, "tie_word_embeddings": False}

VARIANTS = {
    "gpt2": ("gpt2", {}, {}),
    "gpt2 untied": ("gpt2", {}, {"n_inner": 320, "tie_word_embeddings": False}),
    "pythia": ("gpt_neox", OLDER_ROPE, {}),
    "neox in sequence": ("gpt_neox", {}, {"use_parallel_residual": False, "tie_word_embeddings": True}),
    "falcon 7b": ("falcon", FALCON_7B, {}),
    "falcon 7b saved again": ("falcon", {}, {}),
    "falcon 40b": ("falcon", {"num_ln_in_parallel_attn": ...}, FALCON_40B),
    "falcon2": ("falcon", {"rope_parameters": ..., "rope_theta": 500042.0}, FALCON_2),
    "falcon with all key heads": ("falcon", {}, {"multi_query": False}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match(variant):
    name, changes, settings = VARIANTS[variant]
    families.save(name, changes, **settings)
    families.check(name, tolerance=TOLERANCE)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "falcon"])
def test_quantized(name):
    families.save(name, dtype=torch.bfloat16)
    families.check(name, "--scheme", "q8_0", tolerance=0.05)
    assert gguf_files.types("out.gguf")["blk.0.attn_qkv.weight"] == "q8_0"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "relu"),
        ("gpt_neox", "attention_bias", False),
        ("falcon", "alibi", True),
        ("falcon", "parallel_attn", False),
        ("falcon", "bias", True),
    ],
)
def test_refuses_what_llama_cpp_fixes(name, key, value):
    families.save(name, {key: value})
    families.refuses(key)


def test_real_gpt2():
    folder = hub.download("openai-community/gpt2")
    qdist.convert(folder, "out.gguf")
    ids, logits = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY)
    assert ids == transformers.AutoTokenizer.from_pretrained(folder)(families.TEXT).input_ids
    # Its logits share a large offset, which would hide an error.
    expected = families.logits_of("gpt2", ids, folder)
    assert relative_error(logits - logits.mean(), expected - expected.mean()) < TOLERANCE
