"""Gemma, Phi, Mistral 3, Granite, OLMo, Command R, SmolLM3, GLM-4 and StarCoder2 in llama.cpp."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from support import families, gguf_files, llama_cpp, qdist, small_models, tiny_models
from support.tensors import relative_error

pytestmark = llama_cpp.needed

GONE = ...
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
# Caps this low bend ordinary scores and logits.
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GROWING = YARN | {"rope_theta": 1000.0, "original_max_position_embeddings": 16, "factor": 32.0}
GROWING |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
NARROW = {"hidden_size": 32, "intermediate_size": 32}
# transformers replaces these tokens, so they must not be the text's.
NO_MEDIA = {"image_token_id": 702, "video_token_id": 703}
# llama.cpp reads GELU from a table in F16.
GELU = {"gemma", "gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text", "gemma4_moe", "starcoder2"}


def case(name, changes=None, *, against=(), **settings):
    """`changes` edit the saved config. Each of `against` is an edit that must give other logits."""
    return name, changes, settings, against


def without(*keys):
    return dict.fromkeys(keys, GONE)


def longrope(n_pairs, kind="longrope"):
    factors = {
        "short_factor": [1 + i / 4 for i in range(n_pairs)],
        "long_factor": [3 + i for i in range(n_pairs)],
    }
    return {"rope_parameters": GONE, "rope_theta": 100.0, "rope_scaling": {"type": kind} | factors}


def check(name, *options, **settings):
    return families.check(name, *options, **{"tolerance": 5e-3 if name in GELU else 1e-4} | settings)


CASES = {
    "gemma": case("gemma", {"hidden_act": "gelu"} | without("tie_word_embeddings", "rope_parameters")),
    "gemma2": case(
        "gemma2",
        against=[{"sliding_window": 13}, {"attn_logit_softcapping": 50.0}, {"final_logit_softcapping": 30.0}],
        **CAPS,
    ),
    "gemma2, defaults": case(
        "gemma2",
        without(
            "layer_types", "rope_parameters", "tie_word_embeddings", "hidden_activation", "sliding_window"
        )
        | without("head_dim", "query_pre_attn_scalar", *CAPS)
        | {"hidden_act": "gelu"},
        head_dim=256,
    ),
    "gemma2, 27B's depth": case(
        "gemma2", num_hidden_layers=46, layer_types=None, query_pre_attn_scalar=8, **NARROW
    ),
    "gemma2, linear": case("gemma2", {"rope_scaling": LINEAR}),
    "gemma2, yarn": case("gemma2", {"rope_scaling": YARN}),
    "gemma2, idle window": case("gemma2", {"sliding_window": 512, "layer_types": [FULL] * 3}),
    "gemma3": case(
        "gemma3_text",
        against=[{"sliding_window": 13}, {"final_logit_softcapping": None}],
        rope_parameters={FULL: LINEAR | {"rope_theta": 1000.0}, SLIDING: PLAIN},
        final_logit_softcapping=3.0,
    ),
    "gemma3, older keys": case(
        "gemma3_text",
        without("layer_types", "rope_parameters")
        | {
            "sliding_window_pattern": 2,
            "rope_theta": 1000.0,
            "rope_local_base_freq": 50.0,
            "rope_scaling": YARN,
        },
        against=[{"sliding_window_pattern": 6}, {"rope_local_base_freq": 1e4}, {"rope_scaling": None}],
    ),
    "gemma3, both keys": case(
        "gemma3_text", {"rope_scaling": LINEAR, "layer_types": [SLIDING, FULL] * 3 + [SLIDING]}
    ),
    "gemma3, no window": case("gemma3_text", {"layer_types": [FULL] * 7}),
    "gemma3, 27B's depth": case(
        "gemma3_text",
        num_hidden_layers=62,
        layer_types=None,
        query_pre_attn_scalar=16,
        hidden_size=64,
        intermediate_size=32,
        against=[{"query_pre_attn_scalar": 64}],
    ),
    "gemma3, multimodal as released": case(
        "gemma3",
        {
            "tie_word_embeddings": GONE,
            "text_config": without("layer_types", "rope_parameters", "head_dim", "query_pre_attn_scalar")
            | without("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "tie_word_embeddings")
            | {"rope_scaling": LINEAR},
        },
        text_config={"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4} | NARROW,
    ),
    "gemma3, multimodal in memory": case("gemma3", fused=True, text_config={"final_logit_softcapping": 3.0}),
    "gemma4": case("gemma4_text", against=[{"sliding_window": 13}], final_logit_softcapping=3.0),
    "gemma4, multimodal": case("gemma4", **NO_MEDIA),
    "gemma4, mixture": case("gemma4_moe", against=[{"top_k_experts": 3}]),
    "gemma4, 31B as released": case(
        "gemma4_moe",
        {"per_layer_config": GONE, "global_head_dim": 64, "num_global_key_value_heads": 1}
        | {"num_experts": None, "top_k_experts": None, "moe_intermediate_size": None}
        | {"use_bidirectional_attention": "vision", "layer_types": [SLIDING, FULL, SLIDING, SLIDING]},
        against=[{"rope_parameters": None}],
        enable_moe_block=False,
        final_logit_softcapping=None,
        rope_parameters={
            FULL: {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.5,
                "rope_theta": 30.0,
                "factor": 2.0,
            },
            SLIDING: PLAIN,
        },
    ),
    "phi3": case("phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}),
    "phi3, short text": case(
        "phi3", longrope(16, "su") | {"max_position_embeddings": 131072, "sliding_window": 262144}
    ),
    "phi4-mini, long text": case(
        "phi3",
        longrope(12) | {"original_max_position_embeddings": 32, "partial_rotary_factor": 0.75},
        against=[{"original_max_position_embeddings": 256}],
        tie_word_embeddings=True,
    ),
    "ministral3": case(
        "ministral3",
        against=[
            {"rope_parameters": GROWING | other} for other in [{"llama_4_scaling_beta": 0.0}, {"mscale": 0.0}]
        ],
        rope_parameters=GROWING,
        max_position_embeddings=512,
    ),
    "ministral3, other betas": case(
        "ministral3",
        against=[{"rope_parameters": GROWING | YARN | {"mscale_all_dim": 0.0}}],
        rope_parameters=GROWING | YARN | {"beta_fast": 4.0, "mscale_all_dim": 0.0},
        max_position_embeddings=512,
    ),
    "mistral3 over ministral3": case("mistral3"),
    "mistral3 over mistral": case(
        "mistral3",
        {"tie_word_embeddings": GONE},
        fused=True,
        text_config={"model_type": "mistral", "sliding_window": None},
    ),
    "granite": case("granite", attention_bias=True, mlp_bias=True),
    "granite, defaults": case(
        "granite",
        without("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
        tie_word_embeddings=True,
    ),
    "granitemoe": case("granitemoe", against=[{"num_experts_per_tok": 3}], tie_word_embeddings=True),
    "granitemoe, in memory": case("granitemoe", fused=True, attention_bias=True),
    "olmo2": case("olmo2"),
    "olmo2, tied": case("olmo2", tie_word_embeddings=True),
    "olmo3": case("olmo3", against=[{"sliding_window": 13}], rope_parameters={FULL: PLAIN, SLIDING: PLAIN}),
    "olmo3, as released": case(
        "olmo3",
        without("rope_parameters") | {"rope_theta": 5e5, "rope_scaling": YARN | {"attention_factor": 1.5}},
        against=[{"rope_scaling": YARN}],
    ),
    "olmoe": case("olmoe", against=[{"norm_topk_prob": True}]),
    "olmoe, in memory": case("olmoe", fused=True),
    "cohere2": case(
        "cohere2", against=[{"sliding_window": 13}, {"layer_norm_eps": 1e-5}], layer_norm_eps=0.01
    ),
    "cohere2, older keys": case(
        "cohere2",
        without("layer_types", "rope_parameters", "tie_word_embeddings", "logit_scale")
        | {"sliding_window_pattern": 2, "rope_theta": 100.0, "rope_scaling": YARN},
        against=[{"sliding_window_pattern": 4}],
    ),
    "smollm3": case("smollm3", against=[{"no_rope_layers": [1] * 5}]),
    "smollm3, yarn": case(
        "smollm3", without("no_rope_layers", "layer_types", "rope_parameters") | {"rope_scaling": YARN}
    ),
    "glm4": case("glm4", without("rope_parameters", "partial_rotary_factor", "attention_bias")),
    "glm4, 32B with yarn": case(
        "glm4", {"rope_parameters": GONE, "rope_scaling": YARN}, attention_bias=False
    ),
    "starcoder2": case(
        "starcoder2", against=[{"norm_epsilon": 1e-5}], sliding_window=None, norm_epsilon=0.01
    ),
}


@pytest.mark.parametrize(("name", "changes", "settings", "against"), CASES.values(), ids=CASES)
def test_llama_cpp_gives_the_logits_of_transformers(name, changes, settings, against):
    families.save(name, changes, **settings)
    ids, logits = check(name)
    config = json.loads(Path("model/config.json").read_text())
    for other in against:
        Path("model/config.json").write_text(json.dumps(config | other))
        assert relative_error(logits, families.logits_of(name, ids)) > 0.01, other


# With all experts in use, rounding cannot change which are chosen.
QUANTIZED = {"gemma4": NO_MEDIA, "gemma4_moe": {"top_k_experts": 8}}
QUANTIZED |= {name: {} for name in ["gemma3", "phi3", "granitemoe", "olmo3", "glm4"]}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_16_bit_model_is_quantized(name):
    families.save(name, dtype=torch.bfloat16, **QUANTIZED[name])
    check(name, "--scheme", "q8_0", tolerance=0.15)


@pytest.mark.parametrize("name", ["phi3", "starcoder2", "ministral3"])
def test_the_context_ends_at_a_window_that_llama_cpp_lacks(name):
    families.save(name, sliding_window=300)
    check(name)
    entries = gguf_files.entries("out.gguf")
    assert entries[entries["general.architecture"] + ".context_length"] == 300


@pytest.mark.parametrize(("options", "context"), [([], 512), (["--set", "phi3.context_length=16384"], 16384)])
def test_the_context_ends_where_longrope_changes_its_factors(options, context):
    lengths = {"max_position_embeddings": 16384, "original_max_position_embeddings": 512}
    families.save("phi3", longrope(16) | lengths)
    check("phi3", *options)
    assert gguf_files.entries("out.gguf")["phi3.context_length"] == context
    assert lengths.items() <= json.loads(Path("back/config.json").read_text()).items()


def test_the_unused_keys_and_values_of_gemma4_are_left_out():
    families.save("gemma4_text")
    path = "model/model.safetensors"
    tensors = safetensors.torch.load_file(path)
    for module in ["k_proj", "v_proj", "k_norm"]:
        name = "model.layers.{}.self_attn." + module + ".weight"
        tensors[name.format(4)] = -tensors[name.format(0)]
    safetensors.torch.save_file(tensors, path)
    check("gemma4_text")


# Entries that llama.cpp's converter has left out, since llama.cpp has them by default.
UNWRITTEN = {
    "gemma3_text": ["gemma3.attention.sliding_window_pattern", "gemma3.rope.freq_base_swa"],
    "olmo3": ["olmo2.rope.freq_base_swa"],
    "cohere2": ["cohere2.attention.sliding_window_pattern"],
}


@pytest.mark.parametrize("name", UNWRITTEN)
def test_a_file_without_the_usual_entries_goes_back(name):
    families.save(name)
    qdist.convert("model", "out.gguf")
    content = Path("out.gguf").read_bytes()
    for key in map(str.encode, UNWRITTEN[name]):
        assert key in content
        content = content.replace(key, key.upper())
    Path("out.gguf").write_bytes(content)
    qdist.convert("out.gguf", "back", "--to", "hf")
    ids, logits = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY)
    assert relative_error(logits, families.logits_of(name, ids, "back")) < 0.005


def test_each_of_gemma4s_fused_experts_gets_its_own_row_of_an_imatrix():
    families.save("gemma4_moe", hidden_size=256)
    name, sums = "blk.1.ffn_gate_up_exps.weight", np.exp(2 * np.random.default_rng(0).normal(size=(8, 256)))
    gguf_files.write_imatrix("sums.gguf", {name: sums})
    qdist.convert("model", "plain.gguf", "--scheme", "q4_k_m")
    qdist.convert("model", "out.gguf", "--scheme", "q4_k_m", "--imatrix", "sums.gguf")
    source = safetensors.torch.load_file("model/model.safetensors")[
        "model.layers.1.experts.gate_up_proj"
    ].numpy()
    plain, weighted = (
        ((gguf_files.values(path)[name] - source) ** 2 * sums[:, None]).sum((1, 2))
        for path in ["plain.gguf", "out.gguf"]
    )
    assert (weighted < 0.8 * plain).all()


@pytest.fixture(scope="module")
def gemma_tokenizer(tmp_path_factory):
    """Gemma's own class, over the pieces of a small SentencePiece model."""
    folder = tmp_path_factory.mktemp("pieces")
    small_models.save_tokenizer(folder, "pieces as json")
    pieces = json.loads((folder / "tokenizer.json").read_text())["model"]
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": None}
    merges = [tuple(pair) for pair in pieces["merges"]]
    return transformers.GemmaTokenizer(pieces["vocab"], merges, add_bos_token=True, **specials)


def test_gemma_keeps_its_tokens_and_norms_through_an_archive(gemma_tokenizer):
    tiny_models.save(tiny_models.build("gemma2", torch.bfloat16), "model")
    gemma_tokenizer.save_pretrained("model")
    qdist.convert("model", "model.qd")
    qdist.convert("model.qd", "out.gguf", "--scheme", "q8_0", ranks=2)
    ids, logits = llama_cpp.evaluate("out.gguf", families.TEXT)
    assert ids == gemma_tokenizer(families.TEXT).input_ids
    assert relative_error(logits, families.logits_of("gemma2", ids)) < 0.05
    assert gguf_files.entries("out.gguf")["gemma2.context_length"] == 512
    errors = qdist.column(qdist.verify("out.gguf", "--against", "model"), "rel_error")
    assert [error for name, error in errors.items() if "norm" in name] == [0] * 13


def two_ropes(full, sliding=PLAIN):
    return {FULL: PLAIN | full, SLIDING: PLAIN | sliding}


# A key of the config, its value, and any other word that the message has in its place.
REFUSED = {
    "gemma": [("use_bidirectional_attention", True), ("attention_bias", True), ("hidden_act", "silu")],
    "gemma2": [
        ("query_pre_attn_scalar", 32),
        ("attn_logit_softcapping", None),
        ("final_logit_softcapping", None),
        ("hidden_activation", "silu"),
        ("layer_types", [FULL, SLIDING, FULL]),
        ("sliding_window", None),
        ("use_bidirectional_attention", True),
        ("is_causal", False),
        ("tie_word_embeddings", False),
    ],
    "gemma3_text": [
        ("query_pre_attn_scalar", 32),
        ("use_bidirectional_attention", True),
        ("layer_types", [SLIDING, FULL, FULL, SLIDING, FULL, FULL, SLIDING]),
        ("rope_parameters", PLAIN),
        ("rope_parameters", two_ropes({}, LINEAR)),
        ("rope_scaling", YARN | {"attention_factor": 2.0}, "attention_factor"),
    ],
    "gemma4_text": [
        ("num_kv_shared_layers", 2),
        ("num_kv_shared_layers", 7),
        ("use_bidirectional_attention", "all"),
        ("vocab_size_per_layer_input", 512),
        ("enable_moe_block", True, "num_experts"),
        ("per_layer_config", {"2": {"head_dim": 64}}),
        ("per_layer_config", {"2": {"head_dim": 64}, "5": {"head_dim": 32}}),
        ("per_layer_config", {layer: {"head_dim": 64, "rms_norm_eps": 0.1} for layer in "25"}),
        ("rope_parameters", two_ropes(LINEAR), "proportional"),
    ],
    "phi3": [
        ("head_dim", 64),
        ("rope_scaling", longrope(15)["rope_scaling"], "long_factor"),
        ("rope_scaling", longrope(16)["rope_scaling"] | {"short_factor": [0] * 16}, "short_factor"),
    ],
    "ministral3": [("rope_parameters", PLAIN | {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta")],
    "granite": [("residual_multiplier", 0), ("rope_scaling", longrope(16)["rope_scaling"], "longrope")],
    "olmo3": [
        ("attention_bias", True),
        ("layer_types", [FULL] + [SLIDING] * 4),
        ("rope_parameters", two_ropes({"rope_theta": 1e4}), "rope_theta"),
    ],
    "olmoe": [("norm_topk_prob", True), ("clip_qkv", 8.0), ("num_key_value_heads", 2)],
    "cohere2": [("layer_types", [FULL] * 5), ("tie_word_embeddings", False), ("sliding_window", None)],
    "smollm3": [("no_rope_layers", [1] * 5), ("mlp_bias", True)],
    "starcoder2": [("use_bias", False), ("hidden_act", "gelu")],
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_llama_cpp_would_compute_otherwise_is_refused(name):
    families.save(name)
    config = json.loads(Path("model/config.json").read_text())
    for key, value, *words in REFUSED[name]:
        Path("model/config.json").write_text(json.dumps(config | {key: value}))
        families.refuses(*words or [key])


def test_a_head_beside_gemmas_embedding_must_be_excluded():
    families.save("gemma2", {"tie_word_embeddings": True}, tie_word_embeddings=False)
    qdist.refuses("convert", "model", "out.gguf", saying=["lm_head.weight", "--exclude"])
    qdist.convert("model", "out.gguf", "--exclude", "lm_head.weight")
