"""What a folder's settings put into a GGUF file, and the ones that are refused."""

import json
from pathlib import Path

import pytest

from support import gguf_files, llama_folders, qdist
from support.qdist import WRONG_USAGE
from support.tensors import gaussian

YARN = {"rope_type": "yarn", "factor": 4}
TENSORS = llama_folders.tensors(llama_folders.config())
HEADLESS = {name: tensor for name, tensor in TENSORS.items() if name != "lm_head.weight"}


def write(settings=None, tensors=TENSORS, files=None):
    side_files = {name: json.dumps(content).encode() for name, content in (files or {}).items()}
    llama_folders.write("model", llama_folders.config() | (settings or {}), tensors, side_files)


def convert():
    qdist.convert("model", "out.gguf")
    return gguf_files.entries("out.gguf")


def modules(*kinds, **pooling):
    listed = [
        {"path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds, 1)
    ]
    return {"modules.json": listed, "1_Pooling/config.json": pooling}


@pytest.mark.parametrize(
    ("settings", "saying"),
    [
        ({"model_type": "qwen3", "rope_scaling": YARN | {"truncate": False}}, ["qwen3", "truncate"]),
        ({"model_type": "qwen3", "rope_scaling": {"type": "llama3", "factor": 8}}, ["qwen3", "llama3"]),
        ({"rope_scaling": YARN, "partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"rope_scaling": {"type": "yarn"}}, ["factor", "missing"]),
        ({"rope_scaling": "yarn"}, ["rope_scaling", "object"]),
        ({"rope_parameters": {"full_attention": YARN}}, ["each type of layer"]),
        ({"is_causal": "false"}, ["is_causal", "quotes"]),
        ({"model_type": "mistral", "sliding_window": "64"}, ["sliding_window"]),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, ["chunked_attention"]),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, ["per_layer_config"]),
        ({"auto_map": {"AutoModel": "mine.Encoder"}}, ["auto_map", "mine.Encoder"]),
        ({"architectures": ["LlamaBidirectionalModel"]}, ["LlamaBidirectionalModel", "--to hf"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["Classification", "--to hf"]),
    ],
)
def test_a_setting_that_llama_cpp_cannot_follow_is_refused(settings, saying):
    write(settings)
    qdist.refuses("convert", "model", "out.gguf", saying=["config.json", *saying])


def test_a_class_of_the_same_mathematics_is_taken():
    write(
        {"architectures": ["FSDPLlamaForCausalLM"], "auto_map": {"AutoTokenizer": ["mine.Tokenizer", None]}}
    )
    assert convert()["general.architecture"] == "llama"


def test_a_bias_that_transformers_would_ignore_is_refused():
    name = "model.layers.0.mlp.up_proj.bias"
    write({"attention_bias": True}, TENSORS | {name: gaussian(512)})
    qdist.refuses("convert", "model", "out.gguf", saying=[name, "config.json", "--exclude"])


@pytest.mark.parametrize(
    ("settings", "context"),
    [({}, 4096), ({"sliding_window": None}, 131072), ({"layer_types": ["full_attention"] * 2}, 131072)],
)
def test_mistral_has_a_window_unless_it_says_otherwise(settings, context):
    write({"model_type": "mistral"} | settings)
    assert convert()["llama.context_length"] == context


@pytest.mark.parametrize(
    ("files", "saying"),
    [
        (modules("Pooling", "Dense"), ["modules.json", "Dense"]),
        (modules("Pooling", pooling_mode="max"), ["1_Pooling/config.json", "'max'"]),
        (modules("Pooling", pooling_mode_weightedmean_tokens=True), ["weightedmean"]),
        (modules("Pooling", pooling_mode=["cls", "mean"]), ["several"]),
        (modules("Pooling", pooling_mode_cls_token=True, pooling_mode_mean_tokens=True), ["several"]),
        (modules("Pooling", include_prompt=False), ["include_prompt"]),
        (modules("Dropout", "Pooling"), ["2_Pooling/config.json", "missing"]),
        (modules("Pooling") | {"sentence_bert_config.json": {"do_lower_case": True}}, ["do_lower_case"]),
        *(
            (modules("Pooling") | {"sentence_bert_config.json": {key: {name: value}}}, [key, name])
            for key, name, value in [
                ("config_kwargs", "is_causal", False),
                ("config_args", "rope_theta", 5),
                ("tokenizer_args", "add_eos_token", True),
                ("processor_kwargs", "add_bos_token", False),
            ]
        ),
        ({"modules.json": [{"type": "mine.Pooling"}]}, ["mine.Pooling"]),
        ({"modules.json": {}}, ["modules.json", "not a list"]),
        ({"generation_config.json": {"top_p": "0.9"}}, ["generation_config.json", "top_p"]),
    ],
)
def test_a_step_that_llama_cpp_would_skip_is_refused(files, saying):
    write(files=files)
    qdist.refuses("convert", "model", "out.gguf", saying=saying)


def test_overrides_that_change_nothing_are_taken():
    overrides = {
        "config_kwargs": {"is_causal": False, "use_cache": False},
        "tokenizer_args": {"padding_side": "left"},
    }
    write({"is_causal": False}, files=modules("Pooling") | {"sentence_bert_config.json": overrides})
    assert not convert()["llama.attention.causal"]


def test_only_a_model_that_needs_no_head_may_lack_it():
    write({"architectures": ["LlamaForCausalLM"]})
    command = ["convert", "model", "out.gguf", "--exclude", "lm_head.weight"]
    qdist.refuses(*command, saying=["lm_head.weight", "needs it"], status=WRONG_USAGE)
    llama_folders.write("tied", llama_folders.config(tie_word_embeddings=True), TENSORS)
    qdist.convert("tied", "tied.gguf", "--exclude", "lm_head.weight")
    llama_folders.write("cut", llama_folders.config(architectures=["LlamaForCausalLM"]), HEADLESS)
    qdist.refuses("convert", "cut", "out.gguf", saying=["lm_head.weight", "tie_word_embeddings"])
    llama_folders.write("base", llama_folders.config(architectures=["LlamaModel"]), HEADLESS)
    assert "no head" in str(qdist.convert("base", "base.gguf")["notes"])
    assert "output.weight" not in gguf_files.types("tied.gguf") | gguf_files.types("base.gguf")


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"eos_token_id": 2}, {}),
        ({"do_sample": False, "temperature": 0.5}, {"temp": 0}),
        ({"temperature": 0.5, "top_k": -1, "top_p": None}, {"temp": 0.5, "top_k": 0, "top_p": 1, "min_p": 0}),
    ],
)
def test_sampling_comes_from_the_generation_config(generation, expected):
    write(files={"generation_config.json": generation})
    prefix = "general.sampling."
    found = {key.removeprefix(prefix): value for key, value in convert().items() if key.startswith(prefix)}
    found.pop("sequence", None)
    assert found == expected


def test_the_name_tells_no_path_and_an_archive_gives_the_same_file():
    files = modules("Pooling") | {"generation_config.json": {"do_sample": True}}
    write({"_name_or_path": "/home/someone/secret"}, files=files)
    assert convert()["general.name"] == "llama-1M"
    assert b"secret" not in Path("out.gguf").read_bytes()
    qdist.convert("model", "kept.qd")
    qdist.convert("kept.qd", "again.gguf")
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()
