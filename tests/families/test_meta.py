"""Meta's, Mistral's and torchtitan's checkpoints must give transformers the logits that are their own."""

import re

import numpy as np
import pytest
import safetensors.numpy
import transformers

from support import families, hf_folders, llama_cpp, meta_files, qdist, small_models, tiny_models
from support.tensors import relative_error

LLAMA = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5, "multiple_of": 16}
MISTRAL = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5, "hidden_dim": 48}
IDS = [(7 * i * i + 3 * i) % 40 for i in range(30)]
LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}


def assert_computes(params, whole, **options):
    found = families.logits_of(transformers.AutoModelForCausalLM, IDS, "out")
    assert relative_error(found, meta_files.logits(params, whole, IDS, **options)[-1]) < 1e-5


def write_like(vocabulary=40, ffn=48, **settings):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": vocabulary, "intermediate_size": ffn, "rms_norm_eps": 1e-5}
    transformers.LlamaConfig(**sizes, **settings).save_pretrained("like")


def write_dcp(arrays):
    state = arrays | {"optimizer.state.norm.weight.exp_avg": np.ones(4, np.float32)}
    state["train_state.step"] = np.array(5)
    safetensors.numpy.save_file({name: np.array(a, order="C") for name, a in state.items()}, "in.safetensors")
    qdist.convert("in.safetensors", "step-5", "--to", "dcp")


@pytest.mark.parametrize(
    ("params", "n_ranks", "embedding_axis"),
    [
        (LLAMA, 1, 0),
        (LLAMA | {"n_kv_heads": 4}, 2, 1),
        (LLAMA | {"rope_theta": 5e5}, 4, 0),
        (MISTRAL | {"sliding_window": 9, "head_dim": 24}, 1, 0),
        (MISTRAL | {"rope_theta": 1e6, "moe": {"num_experts": 4, "num_experts_per_tok": 2}}, 2, 1),
    ],
    ids=["one file", "llama 2", "repeated key heads", "mistral", "mixtral"],
)
def test_a_release(params, n_ranks, embedding_axis):
    whole = meta_files.write("in", params, n_ranks, embedding_axis)
    qdist.convert("in", "out", "--to", "hf")
    assert_computes(params, whole)
    qdist.verify("out", "--against", "in")


def test_llama_3_1_is_known_by_its_width():
    params = LLAMA | {"dim": 4096, "n_layers": 1, "head_dim": 16, "rope_theta": 5e5, "use_scaled_rope": True}
    whole = meta_files.write("in", params, 2)
    qdist.convert("in", "out", "--to", "hf")
    assert_computes(params, whole, rope_factor=8)


def test_llama_3_2_takes_its_rope_from_like():
    params = LLAMA | {"rope_theta": 5e5, "use_scaled_rope": True}
    whole = meta_files.write("in", params)
    qdist.refuses("convert", "in", "out", "--to", "hf", saying=["use_scaled_rope", "--like"])
    write_like(rope_parameters=LLAMA3_ROPE | {"factor": 32.0}, max_position_embeddings=131072)
    qdist.convert("in", "out", "--to", "hf", "--like", "like")
    assert_computes(params, whole, rope_factor=32)


def test_llama_cpp_computes_the_same():
    sizes = {"vocabulary": small_models.VOCABULARY, "ffn": 64}
    whole = meta_files.write("in", LLAMA, 2, **sizes)
    write_like(**sizes)
    small_models.save_tokenizer("like", "llama-bpe")
    qdist.convert("in", "out.gguf", "--like", "like", ranks=2)
    ids, found = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY)
    assert relative_error(found, meta_files.logits(LLAMA, whole, list(ids))[-1]) < 1e-3


def renamed(arrays, *rules):
    for pattern, text in rules:
        arrays = {re.sub(pattern, text, name): array for name, array in arrays.items()}
    return arrays


def as_release_3(arrays):
    return renamed(arrays, (r"\.(w[qkv])\.", r".qkv_linear.\1."), ("^output", "lm_head"))


def as_release_4(arrays, n_key_heads=2):
    arrays = as_release_3(arrays)
    for name in list(arrays):
        if ".wk." in name:
            parts = [arrays.pop(name.replace(".wk.", f".w{kind}.")) for kind in "qkv"]
            groups = np.concatenate([part.reshape(n_key_heads, -1) for part in parts], axis=1)
            arrays[name.replace(".wk.", ".wqkv.")] = groups.reshape(-1, *parts[0].shape[1:])
        elif ".w1." in name:
            halves = [arrays.pop(name), arrays.pop(name.replace(".w1.", ".w3."))]
            arrays[name.replace(".w1.", ".w13.")] = np.stack(halves, axis=int("routed_experts" in name))
    return arrays


@pytest.mark.parametrize("release", [dict, as_release_3, as_release_4])
def test_torchtitans_llama(release):
    whole = meta_files.weights(LLAMA)
    write_dcp(release(whole) | {"freqs_cis": np.ones(4, np.float32)})
    write_like()
    qdist.refuses("convert", "step-5", "out", "--to", "hf", saying=["step-5", "--like"])
    qdist.convert("step-5", "out", "--to", "hf", "--like", "like", ranks=2)
    assert_computes(LLAMA, whole)
    qdist.verify("out", "--against", "step-5", "--like", "like")


def test_halves_in_an_unknown_order_are_refused():
    arrays = as_release_4(meta_files.weights(LLAMA))
    write_dcp({name: a.reshape(-1, 64) if ".w13." in name else a for name, a in arrays.items()})
    write_like()
    qdist.refuses("convert", "step-5", "out", "--to", "hf", "--like", "like", saying=["w13", "shape"])


# fmt: off
MODULES = {
    "embed_tokens": "tok_embeddings", "input_layernorm": "attention_norm", "self_attn": "attention",
    "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward", "gate_proj": "w1", "up_proj": "w3",
    "down_proj": "w2", "q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "o_proj": "wo", "q_a_proj": "wq_a",
    "q_b_proj": "wq_b", "q_a_layernorm": "q_norm", "kv_a_proj_with_mqa": "wkv_a", "kv_b_proj": "wkv_b",
    "kv_a_layernorm": "kv_norm", "gate": "router.gate", "router": "router.gate", "experts": "routed_experts",
}
# fmt: on
TO_MOE = (r"feed_forward(?=\.(rout|shared|expert))", "moe")
RELEASES = {
    "0.2": lambda arrays: renamed(
        arrays, TO_MOE, (r"routed_(experts\.w.)\.weight", r"\1"), ("bias_E", "bias")
    ),
    "0.3": lambda arrays: renamed(
        as_release_3(arrays),
        TO_MOE,
        (r"(routed_experts)\.(w[13])\.weight", r"\1.inner_experts.\2_EFD"),
        (r"(routed_experts)\.w2\.weight", r"\1.inner_experts.w2_EDF"),
    ),
    "0.4": lambda arrays: renamed(as_release_4(arrays), ("wkv_b", "inner_attention.wkv_b")),
}


def titans_arrays(model):
    """From transformers' model in memory. In these families, torchtitan has the same order of rows."""
    arrays = {}
    for name, tensor in model.state_dict().items():
        name = ".".join(MODULES.get(word, word) for word in name.removeprefix("model.").split("."))
        if name.endswith("gate_up_proj"):
            for kind, half in zip(("w1", "w3"), tensor.chunk(2, dim=1), strict=True):
                arrays[name.replace("gate_up_proj", f"{kind}.weight")] = half.numpy()
        else:
            arrays[name] = tensor.numpy()
    return renamed(arrays, (r"w2$", "w2.weight"), ("router.gate.e_score_correction_bias", "expert_bias_E"))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_torchtitans_mixtures(family, release):
    model = tiny_models.build(family)
    tiny_models.save(model, "like")
    write_dcp(RELEASES[release](titans_arrays(model)))
    qdist.convert("step-5", "out", "--to", "hf", "--like", "like")
    assert hf_folders.read("out") == hf_folders.read("like")


@pytest.mark.parametrize("stem", ["moe.experts.mlp", "feed_forward.routed_experts.w"])
def test_torchtitans_gpt_oss(stem):
    model = tiny_models.build("gpt_oss")
    tiny_models.save(model, "like")
    arrays = {}
    for name, tensor in model.state_dict().items():
        layer, is_expert, rest = name.removeprefix("model.").partition("mlp.experts.")
        array, kind = tensor.numpy(), "bias" if rest.endswith("bias") else "weight"
        if not is_expert:
            arrays[".".join(MODULES.get(word, word) for word in layer.split("."))] = array
            continue
        array, is_first = array.swapaxes(1, -1), rest.startswith("gate_up")
        if stem.startswith("moe"):
            arrays[f"{layer}{stem}{1 if is_first else 2}_{kind}"] = array
        elif is_first:
            arrays[f"{layer}{stem}13.{kind}"] = np.stack([array[:, ::2], array[:, 1::2]], axis=1)
        else:
            arrays[f"{layer}{stem}2.{kind}"] = array
    write_dcp(renamed(arrays, TO_MOE) if stem.startswith("moe") else as_release_4(arrays))
    qdist.convert("step-5", "out", "--to", "hf", "--like", "like")
    assert hf_folders.read("out") == hf_folders.read("like")
