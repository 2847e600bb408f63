"""The language models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

import json
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import families, gguf_files, llama_cpp

pytestmark = llama_cpp.needed


def entry(key):
    fields = gguf.GGUFReader("out.gguf").fields
    return fields[f"{fields['general.architecture'].contents()}.{key}"].contents()


def flatten_config(**changes):
    """As Qwen2-VL and Qwen2.5-VL were released."""
    path = Path("model/config.json")
    config = json.loads(path.read_text())
    text = config.pop("text_config")
    del text["rope_parameters"], text["layer_types"]
    path.write_text(json.dumps(text | config | changes))


@pytest.mark.parametrize(
    ("name", "scaling"),
    [
        ("qwen2_vl", {"type": "mrope"}),
        ("qwen2_5_vl", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}),
    ],
)
def test_qwen2_as_released(name, scaling):
    families.save(name, tie_word_embeddings=True)
    flatten_config(rope_theta=1e3, rms_norm_eps=1e-6, rope_scaling=scaling | {"mrope_section": [4, 5, 7]})
    families.check(name)
    assert entry("rope.dimension_sections") == [4, 5, 7, 0]


def test_a_tie_in_text_config_counts():
    inner = {"tie_word_embeddings": True, "rms_norm_eps": 1e-6}
    families.save(
        "qwen2_5_vl", {"tie_word_embeddings": False, "text_config": inner}, tie_word_embeddings=True
    )
    families.check("qwen2_5_vl")


def test_an_epsilon_that_matters_makes_it_a_qwen2():
    families.save("qwen2_5_vl", {"text_config": {"rms_norm_eps": 1e-2}})
    families.check("qwen2_5_vl", tolerance=1e-4)
    assert gguf_files.entries("out.gguf")["general.architecture"] == "qwen2"


def test_every_pair_of_an_interleaved_rope_turns():
    """Given these sections, llama.cpp would leave the pairs 7, 8, 10, 11 and so on still."""
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [28, 2, 2], "mrope_interleaved": True}
    families.save("qwen3_vl", text_config={"rope_parameters": rope})
    families.check("qwen3_vl")
    assert entry("rope.dimension_sections") == [11, 11, 10, 0]
    assert entry("n_deepstack_layers") == 1


@pytest.mark.parametrize("inputs_first", [False, True])
def test_experts_in_either_layout(inputs_first):
    families.save("qwen3_vl_moe")
    if inputs_first:
        path = "model/model.safetensors"
        tensors = {
            name: t.mT.contiguous() if ".experts." in name else t for name, t in load_file(path).items()
        }
        save_file(tensors, path, {"format": "pt"})
    families.check("qwen3_vl_moe")


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_quantized(name):
    families.save(name, dtype=torch.bfloat16)
    families.check(name, "--scheme", "q8_0", tolerance=0.1)


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("qwen2_5_vl", {"rope_parameters": {"mrope_section": [4, 4, 4]}}, "mrope_section"),
        ("qwen3_vl", {"attention_bias": True}, "attention_bias"),
        ("qwen3_vl_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
    ],
)
def test_what_llama_cpp_cannot_follow_is_refused(name, changes, word):
    families.save(name, {"text_config": changes})
    families.refuses(word)
