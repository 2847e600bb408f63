"""Gemma 2 in llama.cpp: its norms, caps, windows and tokenizer."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from support import gguf_files, llama_cpp, qdist, small_models
from support.tensors import relative_error

TEXT = " ".join(small_models.TEXTS)
# Caps this low bend ordinary scores and logits.
SETTINGS = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "sliding_window": 12,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save(changes=None, dtype=torch.float32, **settings):
    """`changes` edit the saved config, and an Ellipsis removes its key."""
    small_models.build("gemma2", dtype, **SETTINGS | settings).save_pretrained("model")
    path = Path("model/config.json")
    config = json.loads(path.read_text()) | (changes or {})
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Gemma's own class, over the pieces of a small SentencePiece model."""
    folder = tmp_path_factory.mktemp("pieces")
    small_models.save_tokenizer(folder, "pieces as json")
    pieces = json.loads((folder / "tokenizer.json").read_text())["model"]
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": None}
    merges = [tuple(pair) for pair in pieces["merges"]]
    return transformers.GemmaTokenizer(pieces["vocab"], merges, add_bos_token=True, **specials)


def logits_of(ids, **changes):
    # The other implementations of attention leave its cap out.
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained("model", **options | changes)
    return small_models.logits(model, ids)[-1]


@llama_cpp.needed
def test_llama_cpp_gives_the_logits_of_transformers(tokenizer):
    save()
    tokenizer.save_pretrained("model")
    qdist.convert("model", "out.gguf")
    ids, logits = llama_cpp.evaluate("out.gguf", TEXT)
    assert ids == tokenizer(TEXT).input_ids
    assert len(ids) > 4 * SETTINGS["sliding_window"]
    assert relative_error(logits, logits_of(ids)) < 0.002
    assert gguf_files.entries("out.gguf")["gemma2.context_length"] == 512
    assert not any(qdist.column(qdist.verify("out.gguf", "--against", "model"), "rel_error").values())
    for other in [
        {"sliding_window": 13},
        {"attn_logit_softcapping": 50.0},
        {"final_logit_softcapping": 30.0},
    ]:
        assert relative_error(logits, logits_of(ids, **other)) > 0.01, other


USUAL = ["layer_types", "rope_parameters", "tie_word_embeddings", "hidden_activation", "sliding_window"]
USUAL += ["attn_logit_softcapping", "final_logit_softcapping", "head_dim", "query_pre_attn_scalar"]
VARIANTS = {
    "defaults": ({"head_dim": 256}, dict.fromkeys(USUAL, ...) | {"hidden_act": "gelu"}),
    "27B's depth": ({"num_hidden_layers": 46, "hidden_size": 32, "query_pre_attn_scalar": 8}, {}),
    "linear rope": ({}, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": (
        {},
        {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}},
    ),
    "idle window": ({}, {"sliding_window": 512, "layer_types": ["full_attention"] * 3}),
}


@llama_cpp.needed
@pytest.mark.parametrize(("settings", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_logits_follow_the_config(tokenizer, settings, changes):
    save(changes, **settings)
    tokenizer.save_pretrained("model")
    qdist.convert("model", "out.gguf")
    ids, logits = llama_cpp.evaluate("out.gguf", TEXT)
    assert relative_error(logits, logits_of(ids)) < 0.005


@llama_cpp.needed
def test_a_16_bit_model_is_quantized_and_verified_through_an_archive(tokenizer):
    save(dtype=torch.bfloat16)
    tokenizer.save_pretrained("model")
    qdist.convert("model", "model.qd")
    qdist.convert("model.qd", "out.gguf", "--scheme", "q8_0", ranks=2)
    ids, logits = llama_cpp.evaluate("out.gguf", TEXT)
    assert relative_error(logits, logits_of(ids)) < 0.05
    errors = qdist.column(qdist.verify("out.gguf", "--against", "model"), "rel_error")
    assert [error for name, error in errors.items() if "norm" in name] == [0] * 13


@pytest.mark.parametrize(
    "changes",
    [
        {"query_pre_attn_scalar": 32},
        {"attn_logit_softcapping": None},
        {"final_logit_softcapping": None},
        {"hidden_activation": "silu"},
        {"layer_types": ["full_attention", "sliding_attention", "full_attention"]},
        {"sliding_window": None},
        {"use_bidirectional_attention": True},
        {"is_causal": False},
        {"tie_word_embeddings": False},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(changes):
    save(changes)
    qdist.refuses("convert", "model", "out.gguf", saying=["config.json", *changes])


def test_a_head_beside_the_embedding_must_be_excluded():
    save({"tie_word_embeddings": True}, tie_word_embeddings=False)
    qdist.refuses("convert", "model", "out.gguf", saying=["lm_head.weight", "--exclude"])
    qdist.convert("model", "out.gguf", "--exclude", "lm_head.weight")
