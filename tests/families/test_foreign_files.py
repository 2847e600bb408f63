"""Files with the entries that llama.cpp's converter adds or leaves out, and with Ollama's keys."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from support import families, gguf_files, qdist, tiny_models
from support.tensors import relative_error

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
FUSED = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
}
PATTERNS = [
    ("llama4_text", "llama4.attention.rope_pattern"),
    ("smollm3", "smollm3.attention.rope_pattern"),
    ("qwen3_next", "qwen3next.attention.recurrent_layers"),
]


def convert(*settings, without=()):
    """A key is taken out by moving it to another architecture."""
    qdist.convert("model", "out.gguf", "--force", *(f"--set={setting}" for setting in settings))
    content = Path("out.gguf").read_bytes()
    for key in without:
        assert key.encode() in content
        content = content.replace(key.encode(), b"_" + key[1:].encode())
    Path("out.gguf").write_bytes(content)


def comes_back(name):
    qdist.convert("out.gguf", "back", "--to", "hf", "--force")
    original, back = (families.logits_of(name, tiny_models.IDS, folder) for folder in ("model", "back"))
    assert relative_error(back, original) < 1e-5


def is_refused(key):
    qdist.refuses("convert", "out.gguf", "refused", "--to", "hf", saying=[key])


@pytest.mark.parametrize(("name", "key"), PATTERNS)
def test_a_list_of_the_layers_may_be_absent_but_not_another(name, key):
    families.save(name, **{"attention_chunk_size": 8192} if name == "llama4_text" else {})
    convert()
    listed = gguf_files.entries("out.gguf")[key]
    assert listed[:5] == [True, True, True, False, True]
    convert(without=[key])
    comes_back(name)
    convert(f"{key}={json.dumps([True] * len(listed))}")
    is_refused(key)


def test_the_epsilon_may_have_either_key_or_both():
    plain, rms = "llama.attention.layer_norm_epsilon", "llama.attention.layer_norm_rms_epsilon"
    families.save("llama", rms_norm_eps=0.01)
    convert(f"{plain}=0.01")
    comes_back("llama")
    convert(f"{plain}=0.02")
    is_refused(plain)
    convert(without=[rms])
    is_refused(rms)
    families.save("nemotron_h", layer_norm_epsilon=0.01)
    convert(without=["nemotron_h_moe.attention.layer_norm_rms_epsilon"])
    comes_back("nemotron_h")


def test_an_attention_factor_that_llama_cpp_ignores_must_be_the_usual_one():
    key = "llama.rope.scaling.yarn_attn_factor"
    families.save("llama", rope_parameters=YARN)
    convert(f"{key}=1.2079441541679836")
    comes_back("llama")
    convert(f"{key}=1.0")
    is_refused(key)


def test_ministral_has_ollamas_keys_and_comes_back_without_them():
    keys = {"mistral3.rope.scaling.mscale_all_dim": 1, "mistral3.rope.scaling_beta": pytest.approx(0.1)}
    families.save("ministral3")
    convert()
    entries = gguf_files.entries("out.gguf")
    assert {key: entries[key] for key in keys} == keys
    assert entries["mistral3.rope.scaling.mscale"] == 1
    convert(without=["mistral3.rope.scaling.mscale", "mistral3.rope.scaling_beta"])
    comes_back("ministral3")


def test_the_tokenizer_truncates_at_the_context():
    families.save("llama", max_position_embeddings=77)
    convert()
    qdist.convert("out.gguf", "back", "--to", "hf")
    assert json.loads(Path("back/tokenizer_config.json").read_text())["model_max_length"] == 77


def test_the_closest_family_explains_a_refusal():
    families.save("deepseek_v3")
    convert("general.name=Mine", "deepseek2.attention.max_alibi_bias=8.0")
    is_refused("no deepseek_v3 config with deepseek2.attention.max_alibi_bias")


def test_qwen3_5_comes_back_from_fused_projections():
    families.save("qwen3_5_text")
    qdist.convert("model", "plain.gguf")
    arrays = gguf_files.values("plain.gguf")
    for fused, parts in FUSED.items():
        for layer in [name.removesuffix(parts[0]) for name in arrays if name.endswith(parts[0])]:
            arrays[layer + fused] = np.concatenate([arrays.pop(layer + part) for part in parts])

    def copy_entries(writer):
        for key, field in gguf.GGUFReader("plain.gguf").fields.items():
            if key.startswith("qwen35."):
                writer.add_key_value(key, field.contents(), *field.types)

    gguf_files.write("out.gguf", arrays, "qwen35", copy_entries)
    comes_back("qwen3_5_text")
