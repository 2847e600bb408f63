"""A config's settings mean in llama.cpp what they mean in transformers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from support import gguf_files, llama_cpp, qdist, small_models
from support.tensors import relative_error

pytestmark = llama_cpp.needed

TEXT = small_models.TEXTS[0] + " " + small_models.TEXTS[1]
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 8.0, ORIGINAL: 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
BUILT_WITH = {
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
}


def save(family, changes, has_head=True, **settings):
    """`changes` edit the saved config, and an Ellipsis removes its key. Returns the ids of TEXT."""
    model = small_models.build(family, intermediate_size=64, **BUILT_WITH.get(family, {}) | settings)
    (model if has_head else model.model).save_pretrained("model")
    path = Path("model/config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return small_models.save_tokenizer("model", "qwen2")(TEXT)


def error_of_logits(text=TEXT):
    ids, logits = llama_cpp.evaluate("out.gguf", text)
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    return relative_error(logits, small_models.logits(model, ids)[-1])


CHANGES = {
    "top-level length wins": ("qwen2", {"rope_scaling": YARN, ORIGINAL: 16}),
    "llama3 without a length": ("llama", {"rope_scaling": LLAMA3}),
    "llama3 on qwen2": ("qwen2", {"rope_scaling": LLAMA3, ORIGINAL: 32}),
    "empty scaling": ("llama", {"rope_scaling": {}, "rope_parameters": YARN | {"rope_theta": 500.0}}),
    "scaling hides theta": ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 500.0}}),
    "null factor": ("qwen3", {"rope_scaling": YARN | {"factor": None, "beta_fast": 0}}),
    "mscale": ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "lone mscale": ("llama", {"rope_scaling": YARN | {"mscale": 2.0}}),
    "betas": ("qwen2", {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 2.0}}),
    "truncate": ("mistral", {"rope_scaling": YARN | {"truncate": False, "attention_factor": 1.5}}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "partial and unscaled": ("llama", {"partial_rotary_factor": 0.5}),
    "defaults of qwen3": ("qwen3", {"head_dim": ..., "rope_parameters": ..., "rms_norm_eps": ...}),
    "defaults of mixtral": ("mixtral", {"num_experts_per_tok": ..., "rope_parameters": ...}),
    "not mixtral's setting": ("mixtral", {"norm_topk_prob": False}),
    "tied to another head": ("llama", {"tie_word_embeddings": True}),
    "bidirectional": ("llama", {"is_causal": False}),
}


@pytest.mark.parametrize(("family", "changes"), CHANGES.values(), ids=CHANGES)
def test_logits_follow_the_config(family, changes):
    save(family, changes)
    qdist.convert("model", "out.gguf")
    assert error_of_logits() < 0.005


def test_qwen2_with_its_own_head_dim_runs_and_verifies():
    save("qwen2", {}, head_dim=32)
    qdist.convert("model", "out.gguf")
    assert error_of_logits() < 0.005
    assert not any(qdist.column(qdist.verify("out.gguf", "--against", "model"), "rel_error").values())


WINDOW = {"sliding_window": 12, "use_sliding_window": True, "layer_types": ...}


@pytest.mark.parametrize(
    ("family", "changes", "slides"),
    [
        ("llama", {"sliding_window": 12}, False),
        ("mistral", {"sliding_window": 12, "use_sliding_window": False}, True),
        ("qwen2", WINDOW | {"use_sliding_window": ..., "max_window_layers": 0}, False),
        ("qwen2", WINDOW | {"max_window_layers": 2}, False),
        ("qwen2", WINDOW | {"max_window_layers": 1}, True),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, True),
        ("qwen2_moe", WINDOW, True),
        ("qwen3_moe", WINDOW, True),
    ],
)
def test_the_context_ends_where_a_window_starts_to_matter(family, changes, slides):
    ids = save(family, changes)
    qdist.convert("model", "out.gguf")
    entries = gguf_files.entries("out.gguf")
    assert entries[f"{entries['general.architecture']}.context_length"] == (12 if slides else 512)
    assert (error_of_logits() > 0.005) == slides
    if slides:
        assert error_of_logits(transformers.AutoTokenizer.from_pretrained("model").decode(ids[:12])) < 0.005


@pytest.mark.parametrize(
    ("family", "is_causal", "pooling", "pool"),
    [
        ("qwen3", True, {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, lambda x: x[-1]),
        ("llama", False, {"pooling_mode": "mean"}, lambda x: x.mean(0)),
        ("qwen2_moe", False, {"pooling_mode": ["cls"]}, lambda x: x[0]),
    ],
)
def test_a_model_without_a_head_gives_its_pooled_embedding(family, is_causal, pooling, pool):
    ids = save(family, {"is_causal": is_causal}, has_head=False)
    modules = {"": "Transformer", "pool": "Pooling", "2_Normalize": "Normalize"}
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()
    ]
    Path("model/modules.json").write_text(json.dumps(listed))
    Path("model/pool").mkdir()
    Path("model/pool/config.json").write_text(json.dumps(pooling))
    qdist.convert("model", "out.gguf")
    qdist.verify("out.gguf", "--against", "model")
    # llama-embedding may exit before it has printed all of a vector.
    options = ["-t", 1, "--no-escape", "--embedding", "--save-logits", "--logits-output-dir", "."]
    llama_cpp.run("debug", "-m", "out.gguf", "-p", TEXT, *options)
    vector = np.fromfile("llamacpp-out-embeddings.bin", np.float32)
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained("model")(torch.tensor([ids])).last_hidden_state
    expected = pool(states[0].numpy())
    assert relative_error(vector, expected / np.linalg.norm(expected)) < 0.005


def test_llama_cpp_starts_from_the_models_sampling():
    save("llama", {})
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05}
    Path("model/generation_config.json").write_text(json.dumps(sampling))
    qdist.convert("model", "out.gguf")
    log = llama_cpp.run(
        "completion", "-m", "out.gguf", "-t", 1, "-p", "In", "-n", 400, "--ignore-eos", "-no-cnv"
    ).stderr
    used = {key: float(value) for key, value in re.findall(r"\b(\w+) = (\d+\.?\d*)\b", log)}
    expected = {
        "temp": 0.6,
        "top_p": 0.9,
        "top_k": 50,
        "min_p": 0,
        "repeat_penalty": 1.05,
        "repeat_last_n": 512,
    }
    assert {key: used[key] for key in expected} == expected
    assert re.search(r"sampler chain:.*temp.*top-k.*top-p", log)
