"""The forward pass against transformers, and what its callers rely on."""

import functools
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import adapter_files, families, forward, gguf_files, llama_cpp, qdist, tiny_models

# Longer than a block of queries, and than a heavily compressed run.
IDS = [20 + (37 * position * position + 11 * position) % 600 for position in range(135)]
SHORT = IDS[50:73]
WEIGHTS = "model/model.safetensors"

SHARED_EXPERT = {"num_experts": 8, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 160}
MORE_MODELS = {
    "mistral": ("mistral", tiny_models.TEXT["llama"] | {"sliding_window": 12}),
    "qwen2_moe": ("qwen2_moe", tiny_models.TEXT["qwen2"] | SHARED_EXPERT),
}


def rope(rope_type, **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1000.0} | settings}


def yarn(**settings):
    return rope("yarn", factor=16.0, original_max_position_embeddings=32, **settings)


def two_ropes(full):
    sliding = {"rope_type": "default", "rope_theta": 100.0}
    return {"rope_parameters": {"full_attention": full["rope_parameters"], "sliding_attention": sliding}}


BIASED = {"attention_bias": True}
WINDOWS = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
GROWING = yarn(mscale=1.0, mscale_all_dim=0.7, llama_4_scaling_beta=0.3) | {"max_position_embeddings": 512}
# With few heads, many keys would tie at a score of 0.
INDEXER = {"index_n_heads": 32, "index_head_dim": 64, "index_topk": 10}
V4 = INDEXER | {"compress_rates": None, "index_n_heads": 24, "index_head_dim": 128, "swiglu_limit": 0.5}
LONGROPE = {"original_max_position_embeddings": 64} | rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1 + pair / 10 for pair in range(12)],
    long_factor=[1.0 + pair for pair in range(12)],
)

# A case is named for its model, and then for what it changes.
CASES = {
    "llama": {},
    "llama-biases": BIASED | {"mlp_bias": True, "tie_word_embeddings": True, "hidden_act": "gelu"},
    "llama-linear": rope("linear", factor=4.0) | {"hidden_act": "relu"},
    "llama-dynamic": rope("dynamic", factor=4.0) | {"hidden_act": "relu2"},
    "llama-yarn": yarn(beta_fast=4.0) | {"hidden_act": "quick_gelu"},
    "llama-llama3": rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "mistral": {},
    "mixtral": {"sliding_window": 100},
    "qwen2": WINDOWS,
    "qwen2_moe": WINDOWS | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3": BIASED,
    "qwen3_moe": WINDOWS,
    "qwen3_moe-unnormalized": {"norm_topk_prob": False},
    "qwen2_5_vl": {},
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
    "gemma": {"hidden_act": "gelu"},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
    "gemma3": {"text_config": two_ropes(rope("linear", factor=8.0))},
    "gemma4": {},
    "gemma4_moe": {},
    "phi3": {"sliding_window": 12},
    "phi3-longrope": LONGROPE,
    "ministral3": GROWING,
    "granite": {},
    "granitemoe": {},
    "olmo2": {},
    "olmo3": two_ropes(yarn()),
    "olmoe": {"clip_qkv": 0.8},
    "cohere2": {},
    "smollm3": {"use_sliding_window": True, "sliding_window": 12, "mlp_bias": True},
    "glm4": {},
    "starcoder2": {},
    "starcoder2-unbiased": {"use_bias": False},
    "gpt2": {},
    "gpt2-scales": {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_neox-serial": {"use_parallel_residual": False, "attention_bias": False},
    "falcon": {},
    "falcon-two_norms": {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True},
    "deepseek_v2": {"q_lora_rank": None},
    "deepseek_v3": yarn(mscale=1.0, mscale_all_dim=0.7),
    "deepseek_v32": INDEXER,
    "deepseek_v4": V4 | yarn(),
    "glm4_moe": {},
    "glm4_moe_lite": {"rope_interleave": False, "rms_norm_eps": 1e-2},
    "glm_moe_dsa": INDEXER | {"indexer_types": ["full", "full", "shared"]},
    "mistral4": GROWING | {"n_group": 4, "topk_group": 2},
    "gpt_oss": {"swiglu_limit": 0.5},
    "llama4_text": {"floor_scale": 16, "attn_scale": 0.5, "num_experts_per_tok": 2},
    "minimax_m2": {},
}
MECHANISMS = ["phi3-longrope", "falcon", "qwen2_moe", "gemma4", "gemma4_moe", "glm_moe_dsa", "deepseek_v4"]

RECURRENT = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "kimi_linear", "nemotron_h"]
RECURRENT += ["mamba", "falcon_mamba", "mamba2"]
ENCODERS = ["bert", "roberta", "xlm-roberta", "t5", "mt5"]


def build(case):
    with mock.patch.dict(tiny_models.MODELS, MORE_MODELS):
        model = tiny_models.build(case.split("-")[0], **CASES[case])
    model.set_attn_implementation("eager")
    return model


def logits_of(model, ids=IDS):
    return tiny_models.outputs(model, tiny_models.text_inputs(model, ids))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a case's model and its folder, which tests share."""

    @functools.cache
    def save(case):
        model = build(case)
        return model, tiny_models.save(model, tmp_path_factory.mktemp("saved"))

    return save


def assert_close(ours, theirs):
    assert np.abs(ours - theirs).max() < 3e-5 * np.abs(theirs).max()


def copy_with(folder, **changes):
    shutil.copytree(folder, "model")
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    families.add_tokenizer("model")


def test_every_family_is_compared_or_refused():
    listed = [
        {family["model_type"], family["model_type"].removesuffix("_text")}
        for family in json.loads(qdist.run("families", "--json").stdout)["families"]
    ]
    assert [names for names in listed if names.isdisjoint([*CASES, *RECURRENT, *ENCODERS])] == []


@pytest.mark.parametrize("case", CASES)
def test_logits(case, saved):
    model, folder = saved(case)
    assert_close(forward.run(folder, IDS).logits, logits_of(model))


def test_a_short_sequence_takes_longropes_short_factors(saved):
    model, folder = saved("phi3-longrope")
    assert_close(forward.run(folder, IDS, SHORT).logits[len(IDS) :], logits_of(model, SHORT))


def calls_of(result):
    return [(each["names"], each["expert"], each["part"], len(each["squares"])) for each in result.inputs]


@pytest.mark.parametrize("case", MECHANISMS)
def test_nothing_depends_on_the_rest_of_the_batch(case, saved):
    _, folder = saved(case)
    together = forward.run(folder, SHORT, [], IDS[:1], IDS, observes=True)
    assert together.logits[: len(SHORT)].tobytes() == forward.run(folder, SHORT).logits.tobytes()
    assert together.logits[-len(IDS) :].tobytes() == forward.run(folder, IDS).logits.tobytes()
    empty = forward.run(folder, observes=True)
    assert calls_of(empty) == calls_of(together)
    assert empty.totals == together.totals | {"n_reads": 0}


def test_forced_experts_alone_take_every_token(saved):
    inputs = forward.run(saved("mixtral")[1], SHORT, SHORT, observes=True, forced=[2, 5]).inputs
    visits = [(each["expert"], each["n_rows"]) for each in inputs if each["expert"] >= 0]
    assert visits == 2 * [(expert, 2 * len(SHORT)) for expert in [2, 2, 5, 5]]


def test_matrices_of_several_panels():
    model = tiny_models.build("phi3", intermediate_size=2300, num_hidden_layers=1)
    assert_close(forward.run(tiny_models.save(model, "model"), SHORT).logits, logits_of(model, SHORT))


@pytest.mark.parametrize("case", ["llama-llama3", "gemma3", "gpt2", "deepseek_v3", "gemma4", "deepseek_v4"])
def test_gguf(case, saved):
    model, folder = saved(case)
    copy_with(folder)
    qdist.convert("model", "out.gguf")
    assert_close(forward.run("out.gguf", IDS).logits, logits_of(model))


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("out.gguf", ["--scheme", "q4_0"]),
        ("out.qd", ["--scheme", "int8"]),
        ("out", ["--to", "hf", "--scheme", "int4:group=32"]),
    ],
)
def test_a_quantized_source_computes_with_its_values(output, options, saved):
    model, folder = saved("mixtral")
    copy_with(folder, sliding_window=None)
    qdist.convert("model", output, *options)
    qdist.convert(output, "floats", "--to", "hf", "--scheme", "f32")
    decoded = type(model).from_pretrained("floats", dtype=torch.float32)
    assert_close(forward.run(output, SHORT).logits, logits_of(decoded, SHORT))


def test_a_trainers_state_and_an_adapter(saved):
    model, folder = saved("llama")
    weights = model.state_dict()
    torch.save({"model": {f"module.{name}": tensor for name, tensor in weights.items()}, "step": 1}, "in.pt")
    assert_close(forward.run("in.pt", SHORT, like=str(folder)).logits, logits_of(model, SHORT))
    forward.refuses("in.pt", SHORT, saying=["config.json", "--like"])

    shutil.copytree(folder, "model")
    adapter = adapter_files.write("model", adapter_files.factors(weights))
    merged = build("llama")
    arrays = adapter_files.merged({name: tensor.numpy() for name, tensor in weights.items()}, adapter)
    merged.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    assert_close(forward.run("model", SHORT).logits, logits_of(merged, SHORT))


def test_a_tied_matrix_may_have_only_the_heads_name(saved):
    model, folder = saved("gemma")
    copy_with(folder)
    tensors = load_file(WEIGHTS)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, WEIGHTS)
    assert_close(forward.run("model", SHORT).logits, logits_of(model, SHORT))


def squares_by_name(inputs):
    """As an imatrix has them, in which a tensor's experts follow each other."""
    squares = {}
    for each in inputs:
        for name in set(each["names"]):
            is_plain_latent = name.endswith("attn_k_b.weight") and not each["part"]
            if name.startswith("blk.") and ("_exps" in name) == (each["expert"] >= 0) and not is_plain_latent:
                squares.setdefault(name, []).extend(each["squares"])
    return squares


@llama_cpp.needed
@pytest.mark.parametrize("name", ["deepseek_v3", "llama4_text", "gemma4_text", "gemma4_moe"])
def test_an_observer_sees_what_llama_imatrix_does(name):
    families.save(name, {"attention_chunk_size": 8192})
    qdist.convert("model", "out.gguf")
    ids = llama_cpp.evaluate("out.gguf", families.TEXT)[0][:32]
    Path("text").write_text(families.TEXT)
    options = [
        "-t",
        1,
        "-c",
        len(ids),
        "-b",
        len(ids),
        "--chunks",
        1,
        "--no-ppl",
        "--no-escape",
        *families.EXACTLY,
    ]
    llama_cpp.run("imatrix", "-m", "out.gguf", "-f", "text", "-o", "imatrix.gguf", *options)
    theirs = {
        key.removesuffix(".in_sum2"): sums.ravel()
        for key, sums in gguf_files.values("imatrix.gguf").items()
        if key.endswith(".in_sum2")
    }
    ours = squares_by_name(forward.run("model", ids, observes=True).inputs)
    assert set(ours) == set(theirs)
    for key, sums in theirs.items():
        assert np.abs(ours[key] - sums).max() < 1e-2 * sums.max(), key


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_are_refused(name):
    tiny_models.save(tiny_models.build(name), "model")
    forward.refuses("model", SHORT, saying=["recurrent layers", "llama-imatrix"])


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_are_refused(name, saved):
    config = tiny_models.config("t5" if name.endswith("t5") else "bert").to_dict()
    copy_with(saved("llama")[1], **config | {"model_type": name})
    forward.refuses("model", SHORT, saying=[name, "encoder"])


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"model_type": "other"}, "qdist families"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own.Model"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"max_position_embeddings": 22}, "context of 22"),
        ("llama", rope("linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama-biases", {"tie_word_embeddings": False}, "no lm_head.weight"),
        ("llama-biases", {"mlp_bias": False}, "_proj.bias"),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1."),
        ("llama", {"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("falcon", {"alibi": True}, "alibi"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "shared"]}, "indexer_types"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(case, changes, words, saved):
    copy_with(saved(case)[1], **changes)
    forward.refuses("model", SHORT, saying=[words])


def test_a_table_of_positions_ends_the_context(saved):
    forward.refuses(saved("gpt2")[1], 4 * IDS, saying=["table of positions of 512"])


def test_bare_codes_are_refused(saved):
    copy_with(saved("llama")[1])
    name, tensors = "model.layers.0.mlp.up_proj.weight", load_file(WEIGHTS)
    save_file(tensors | {name: tensors[name].to(torch.int8)}, WEIGHTS)
    forward.refuses("model", SHORT, saying=[name, "quantized"])
