"""Megatron's settings, to and from config.json. The fixture is from scripts/oracles/megatron_settings.py."""

import argparse
import functools
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
import transformers
import yaml

from support import megatron_files, nemo_files, qdist, small_models, tiny_models
from support.folders import write_files

FIXTURE = np.load(Path(__file__).parents[1] / "data/training/megatron_settings.npz")
TOKENS = [(7 * position * position + 3) % 20 for position in range(16)]
FAMILIES = {
    "llama3": "llama",
    "linear": "llama",
    "gelu": "llama",
    "window": "mistral",
    "some-windows": "qwen2",
    "yarn": "qwen3",
    "yarn-mscale": "llama",
    "sparse-step": "qwen3_moe",
    "glm": "glm4_moe",
    "deepseek-v3": "deepseek_v3",
    "deepseek-v2": "deepseek_v2",
    "gpt-oss": "gpt_oss",
}
SIZES = {"num_layers": 2, "hidden_size": 12, "ffn_hidden_size": 10, "num_attention_heads": 2}
SIZES |= {"num_query_groups": 1, "kv_channels": 8, "position_embedding_type": "rope", "rotary_base": 500000}
# The model "llama3" as NeMo 1 and Megatron-LM have it.
NEMO_1 = SIZES | {"normalization": "rmsnorm", "layernorm_epsilon": 1e-3, "activation": "fast-swiglu"}
NEMO_1 |= {"bias": False, "share_embeddings_and_output_weights": False, "encoder_seq_length": 131072}
NEMO_1 |= {"max_position_embeddings": "${.encoder_seq_length}"}
NEMO_1 |= {"scale_positional_embedding": True, "scale_factor": 32}
PADDING = {"make_vocab_size_divisible_by": 64}
ARGUMENTS = SIZES | {
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-3,
    "swiglu": True,
    "add_bias_linear": False,
}
ARGUMENTS |= {"group_query_attention": True, "untie_embeddings_and_output_weights": True, "seq_length": 64}
ARGUMENTS |= {"max_position_embeddings": 131072, "use_rope_scaling": True, "rope_scaling_factor": 8.0}
ARGUMENTS |= {"params_dtype": torch.float32, "window_size": None, "lr": float("nan")}


def settings_of(name):
    return json.loads(FIXTURE[f"{name}/settings"].tobytes())


@functools.cache
def weights_of(name):
    keys = (
        key for key in FIXTURE if key.startswith(f"{name}/") and key.endswith(("weight", "bias", "offset"))
    )
    return {key.split("/")[1]: FIXTURE[key].astype(np.float32) / 32 for key in keys}


def saved(value):
    content = io.BytesIO()
    torch.save(value, content)
    return content.getvalue()


def tensors(weights):
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in weights.items()}


def write(weights, files, **entries):
    shutil.rmtree("in", ignore_errors=True)
    torch.distributed.checkpoint.save(tensors(weights) | entries, checkpoint_id="in", no_dist=True)
    write_files("in", files)


def bridge(settings):
    return {"run_config.yaml": yaml.safe_dump({"model": settings}).encode()}


def arguments(**changes):
    return {"args": argparse.Namespace(**ARGUMENTS | changes), "iteration": 1}


def serve(source="in", *options):
    return qdist.succeeds("convert", source, "out", "--to", "hf", "--force", *options)


def config():
    return json.loads(Path("out/config.json").read_text())


def logits(ids=TOKENS):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    return tiny_models.outputs(model, tiny_models.text_inputs(model, ids))


def assert_computes(name):
    assert config()["model_type"] == FAMILIES[name]
    np.testing.assert_allclose(logits(), FIXTURE[f"{name}/logits"], atol=2e-5)


def refuses(*words, options=()):
    qdist.refuses("convert", "in", "refused", "--to", "hf", *options, saying=words)


@pytest.fixture(autouse=True)
def _quiet(recwarn):
    """torch warns that it saves without a process group."""


@pytest.mark.parametrize("name", FAMILIES)
def test_made_config_gives_megatrons_logits(name):
    write(weights_of(name), bridge(settings_of(name)))
    serve()
    assert_computes(name)


def test_nemo_1():
    weights = {f"model.{name}": array for name, array in tensors(weights_of("llama3")).items()}
    files = {nemo_files.CONFIG: yaml.safe_dump(NEMO_1).encode(), nemo_files.WEIGHTS: saved(weights)}
    nemo_files.pack("in.nemo", files)
    serve("in.nemo")
    assert_computes("llama3")
    assert sorted(path.name for path in Path("out").iterdir()) == ["config.json", "model.safetensors"]


def test_nemo_2_with_an_alias():
    base = settings_of("llama3") | {"rope_scaling": False, "rope_scaling_factor": 1.0}
    own = {"_target_": "nemo.collections.llm.gpt.model.llama.Llama32Config1B", "scale_factor": 32.0}
    own |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}
    text = yaml.safe_dump({"another": base["activation_func"], "config": base | own})
    assert "*id001" in text
    write(weights_of("llama3"), {})
    Path("nemo2").mkdir()
    Path("in").rename("nemo2/weights")
    write_files("nemo2", {"context/model.yaml": text.encode(), "context/io.json": b"{}"})
    serve("nemo2")
    assert_computes("llama3")


def test_bridges_nested_settings_in_an_archive():
    core = settings_of("window")
    outer = {
        key: core.pop(key) for key in ("vocab_size", "seq_length", "rotary_base", "position_embedding_type")
    }
    write(weights_of("window"), bridge(outer | {"transformer": core | {"activation_func": "silu"}}))
    qdist.convert("in", "in.qd")
    serve("in.qd")
    assert_computes("window")


@pytest.mark.parametrize("place", ["common.pt", "common_state"])
def test_arguments(place):
    state = arguments(use_rope_scaling=False, rotary_base=100, window_size=(3, 0))
    if place == "common.pt":
        write(weights_of("window"), {place: saved(state)})
    else:
        write(weights_of("window"), {}, **{"before": "x" * 50, "common_state/shard_0_1": (state,)})
    qdist.convert("in", "in.qd")
    for source in ("in", "in.qd"):
        serve(source)
        assert_computes("window")


def test_an_argument_that_only_some_versions_heed_needs_like():
    write(weights_of("llama3"), {"common.pt": saved(arguments())})
    serve()
    assert config()["rope_scaling"]["factor"] == 8
    write(weights_of("llama3"), {"common.pt": saved(arguments(rope_scaling_factor=32.0))})
    refuses("32.0", "8.0", "--like")
    made = config()
    for factor in (8, 32, 16):
        made["rope_scaling"]["factor"] = factor
        write_files("like", {"config.json": json.dumps(made).encode()})
        if factor == 16:
            refuses("factor = 32.0", "factor = 16.0", options=("--like", "like"))
        else:
            serve("in", "--like", "like")


GEMMA = {"hidden_size": 128, "ffn_hidden_size": 320, "num_attention_heads": 4, "num_query_groups": 2}
GEMMA |= {"kv_channels": 64, "seq_length": 512, "normalization": "RMSNorm", "layernorm_epsilon": 1e-6}
GEMMA |= {"position_embedding_type": "rope", "layernorm_zero_centered_gamma": True, "add_bias_linear": False}
GEMMA |= {"gated_linear_unit": True, "activation_func": {"_target_": "megatron.core.activations.fast_gelu"}}
GEMMAS = {
    "gemma2": (
        {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
        {"_target_": "a.Gemma2ModelProvider", "num_layers": 3, "window_size": [tiny_models.WINDOW - 1, 0]}
        | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3_text": (
        {
            "query_pre_attn_scalar": 24,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        },
        {"_target_": "a.Gemma3ModelProvider", "num_layers": 7, "window_size": tiny_models.WINDOW}
        | {"interleaved_attn_pattern": [5, 1], "rotary_base": [50, 5000], "rope_scaling_factor": 8.0}
        | {"softmax_scale": 24**-0.5},
    ),
}


@pytest.mark.parametrize("family", GEMMAS)
def test_gemma(family):
    changes, settings = GEMMAS[family]
    model = tiny_models.build(family, **changes)
    model.set_attn_implementation("eager")
    weights = {
        name: weight.numpy() for name, weight in model.state_dict().items() if name != "lm_head.weight"
    }
    write(megatron_files.whole_model(weights, model.config.to_dict()), bridge(GEMMA | settings))
    serve()
    np.testing.assert_allclose(logits(tiny_models.IDS), tiny_models.outputs(model), atol=1e-5)
    model.config.save_pretrained("like")
    serve("in", "--like", "like")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("window", {"normalization": "LayerNorm"}, "normalization is LayerNorm"),
        ("window", {"position_embedding_type": "learned_absolute"}, "learned_absolute"),
        ("window", {"gated_linear_unit": False}, "gated_linear_unit"),
        ("window", {"activation_func": "tanh"}, "tanh"),
        ("window", {"apply_residual_connection_post_layernorm": True}, "post_layernorm"),
        ("window", {"softmax_type": "off-by-one"}, "off-by-one"),
        ("window", {"softmax_scale": 0.5}, "softmax_scale = 0.5"),
        ("window", {"rotary_percent": 0.5}, "turns = 4"),
        ("window", {"no_rope_freq": [0, 1]}, "no_rope_freq"),
        ("window", {"qk_l2_norm": True}, "qk_l2_norm"),
        ("window", {"attention_output_gate": True}, "attention_output_gate"),
        ("window", {"use_mup": True, "mup_base_hidden_size": 6}, "mup_output_mult = 0.5"),
        ("window", {"activation_func_clamp_value": 7.0}, "clamp_value = 7.0"),
        ("window", {"window_attn_skip_freq": 2}, "no window in layer 1"),
        ("window", {"window_size": [3, 3]}, "look ahead"),
        ("window", {"rotary_base": "${base}"}, "rotary_base is not a number"),
        ("window", {"activation_func": None}, "--like"),
        ("window", {"_target_": "a.Llama4ModelProvider"}, "--like"),
        ("window", {"transformer_layer_spec": {"_target_": "our.layers"}}, "our.layers"),
        ("llama3", {"seq_len_interpolation_factor": 2}, "another scaling"),
        ("sparse-step", {"moe_router_topk_scaling_factor": 2.0}, "scaling_factor = 2.0"),
        ("sparse-step", {"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
        ("deepseek-v3", {"moe_router_topk": 3}, "rank a group"),
        ("deepseek-v3", {"moe_layer_freq": [1, 0]}, "layer 1"),
        ("deepseek-v3", {"rope_type": "rope"}, "softmax_scale"),
        ("deepseek-v3", {"layernorm_epsilon": 1e-3}, "latent"),
    ],
)
def test_settings_that_no_family_follows(name, changes, words):
    write(weights_of(name), bridge(settings_of(name) | changes))
    refuses("run_config.yaml", words)


def test_settings_that_change_nothing():
    idle = {"no_rope_freq": [0, 0], "softmax_scale": 8**-0.5, "apply_query_key_layer_scaling": True}
    idle |= {"moe_router_load_balancing_type": "sinkhorn", "hidden_dropout": 0.1, "mup_output_mult": 3.0}
    write(weights_of("window"), bridge(settings_of("window") | idle))
    serve()
    assert_computes("window")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("window", {"rope_theta": 5e5}, ("rotary_base = 100.0", "rope_theta = 500000.0")),
        ("window", {"rms_norm_eps": 1e-5}, ("0.001", "1.0e-05")),
        ("window", {"sliding_window": 3}, ("window of 4", "window of 3")),
        ("window", {"tie_word_embeddings": True}, ("tie_word_embeddings = true",)),
        ("window", {"vocab_size": 16}, ("vocab_size = 20", "vocab_size = 16")),
        ("yarn", {"rope_scaling": None}, ("yarn", "default")),
        ("deepseek-v3", {"routed_scaling_factor": 1.0}, ("2.5", "routed_scaling_factor = 1.0")),
        ("sparse-step", {"norm_topk_prob": True}, ("moe_router_pre_softmax", "norm_topk_prob = true")),
    ],
)
def test_config_that_contradicts_the_settings(name, changes, words):
    write(weights_of(name), bridge(settings_of(name)))
    serve()
    changed = {"config.json": json.dumps(config() | changes).encode()}
    write_files("like", changed)
    refuses(*words, "run_config.yaml", options=("--like", "like"))
    write_files("in/huggingface", changed)
    refuses(*words)


def test_like_fills_in_what_the_settings_leave_open():
    write(weights_of("window"), bridge(settings_of("window")))
    serve()
    Path("out").rename("like")
    write(weights_of("window"), bridge({"num_layers": 2, "rotary_base": 100}))
    refuses("--like")
    serve("in", "--like", "like")
    assert_computes("window")
    # No text of the training was long enough to meet the config's window.
    write(weights_of("window"), bridge(settings_of("window") | {"window_size": None, "seq_length": 4}))
    serve("in", "--like", "like")
    write(weights_of("window"), bridge({"rotary_base": 200}))
    refuses("rotary_base = 200", options=("--like", "like"))


@pytest.mark.parametrize("text", [b"model: [", b"- 1", b"model: 3", b"a: " + b"[" * 200, b"[1]: 2"])
def test_damaged_settings(text):
    write(weights_of("window"), {"run_config.yaml": text})
    refuses("run_config.yaml")


def with_rows(n_rows):
    tables = (megatron_files.EMBEDDING, megatron_files.HEAD)
    return weights_of("llama3") | dict.fromkeys(tables, np.ones((n_rows, 12), np.float32))


def assert_tokenizes(encode):
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    for text in small_models.CORPUS[:20]:
        assert tokenizer(text, add_special_tokens=False).input_ids == encode(text)[1:]
    assert config()["vocab_size"] == len(tokenizer)
    assert (config()["bos_token_id"], config()["eos_token_id"]) == (
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
    )


def test_tokenizer_of_a_nemo_file():
    """transformers needs protobuf to load a bare tokenizer.model, so this looks at the files."""
    small_models.save_tokenizer(".", "pieces")
    name = "0123456789abcdef" * 2 + "_llama.model"
    settings = NEMO_1 | PADDING | {"tokenizer": {"library": "sentencepiece", "model": f"nemo:{name}"}}
    files = {nemo_files.CONFIG: yaml.safe_dump(settings).encode(), name: Path("tokenizer.model").read_bytes()}
    nemo_files.pack(
        "in.nemo", files | {nemo_files.WEIGHTS: saved(tensors(with_rows(small_models.VOCABULARY)))}
    )
    serve("in.nemo")
    assert Path("out/tokenizer.model").read_bytes() == files[name]
    assert json.loads(Path("out/tokenizer_config.json").read_text())["tokenizer_class"] == "LlamaTokenizer"
    ids = {"vocab_size": small_models.VOCABULARY - 4, "bos_token_id": 1, "eos_token_id": 2}
    assert config().items() >= ids.items()
    qdist.convert("in.nemo", "out.gguf")


@pytest.mark.parametrize("folder", ["tokenizer", "context/nemo_tokenizer"])
def test_tokenizer_in_a_folder(folder):
    write(with_rows(small_models.VOCABULARY), bridge(settings_of("llama3") | {"vocab_size": None} | PADDING))
    encode = small_models.save_tokenizer(f"in/{folder}", "llama-bpe")
    serve()
    assert_tokenizes(encode)
    assert not any(path.is_dir() for path in Path("out").iterdir())


def test_rows_stay_unless_they_are_known_to_be_padding():
    write(with_rows(256), {"common.pt": saved(arguments(vocab_size=20, make_vocab_size_divisible_by=128))})
    notes = serve().stderr
    assert "no tokenizer" in notes
    assert "all are kept" in notes
    assert (config()["vocab_size"], config()["eos_token_id"]) == (256, None)
    write_files("like", {"config.json": json.dumps(config() | {"vocab_size": 100}).encode()})
    refuses("256", "vocab_size = 100", options=("--like", "like"))
