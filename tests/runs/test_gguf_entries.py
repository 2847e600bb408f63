"""--set, `qdist families`, and a GGUF's way back to a folder."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

from support import gguf_files, llama_folders, qdist, safetensors_files
from support.qdist import REPOSITORY, WRONG_USAGE


def with_settings(*settings):
    return [word for setting in settings for word in ("--set", setting)]


def types_of(path):
    fields = gguf.GGUFReader(path).fields
    return {key: " ".join(kind.name for kind in field.types) for key, field in fields.items()}


SETTINGS = {
    "general.name=My model = 2": ("My model = 2", "STRING"),
    "general.version=1.0": ("1.0", "STRING"),
    'general.tags=["a", "ü"]': (["a", "ü"], "ARRAY STRING"),
    "general.sampling.top_k=20": (20, "INT32"),
    "general.sampling.temp=1": (1, "FLOAT32"),
    "llama.context_length=4096": (4096, "UINT32"),
    "llama.rope.freq_base=500000": (500000, "FLOAT32"),
    "llama.rope.scaling.factor=4": (4, "FLOAT32"),
    "tokenizer.ggml.add_bos_token=false": (False, "BOOL"),
    "tokenizer.chat_template={{ x }}\n[1]": ("{{ x }}\n[1]", "STRING"),
    "mine.count=-3": (-3, "INT32"),
    'mine.text="7"': ("7", "STRING"),
    "mine.words=1, 2": ("1, 2", "STRING"),
    "mine.list=[1, 2.5]": ([1, 2.5], "ARRAY FLOAT32"),
}


@pytest.mark.parametrize("source", ["model", "first.gguf"])
def test_set_gives_each_entry_the_type_that_llama_cpp_expects(source):
    llama_folders.write("model")
    qdist.convert("model", "first.gguf")
    qdist.convert(source, "out.gguf", *with_settings("general.name=lost", *SETTINGS))
    entries, types = gguf_files.entries("out.gguf"), types_of("out.gguf")
    keys = [setting.partition("=")[0] for setting in SETTINGS]
    assert [(entries[key], types[key]) for key in keys] == list(SETTINGS.values())
    assert {key: entries[key] for key in entries.keys() - keys} == {
        key: value for key, value in gguf_files.entries("first.gguf").items() if key not in keys
    }


@pytest.mark.parametrize(
    ("setting", "saying"),
    [
        ("general.name", ["KEY=VALUE"]),
        ("general.name =x", ["no space"]),
        ("general.alignment=64", ["general.alignment", "drop it"]),
        ("llama.context_length=4k", ["llama.context_length", "whole number"]),
        ("llama.context_length=-1", ["from 0"]),
        ("llama.context_length=1.5", ["whole number"]),
        ("tokenizer.ggml.add_sep_token=bool:false", ["true or false"]),
        ("llama.attention.causal=0", ["true or false"]),
        ("tokenizer.ggml.eom_token_id=<|end|>", ["whole number"]),
        ("llama.pooling_type=mean", ["whole number"]),
        ("llama.rope.scaling.original_context_length=32k", ["whole number"]),
        ("general.tags=a", ["JSON"]),
        ("mine=[[1]]", ["list of lists"]),
    ],
)
def test_a_setting_that_does_not_fit_its_key_is_refused(setting, saying):
    llama_folders.write("model")
    qdist.refuses("convert", "model", "out.gguf", "--set", setting, saying=saying, status=WRONG_USAGE)


def test_a_setting_without_the_name_of_the_architecture_gets_a_note():
    llama_folders.write("model")
    unread = ["context_length=64", "qwen3.rope.scaling.factor=4", "rope.scaling.type=yarn"]
    settings = with_settings(*unread, "llama.rope.freq_base=1", "mine.context_length=1", "general.name=a")
    said = qdist.succeeds("convert", "model", "out.gguf", *settings).transcript
    meant = ["llama.context_length", "llama.rope.scaling.factor", "llama.rope.scaling.type"]
    assert re.findall(r"meant --set ([\w.]+)", said) == meant


def test_set_is_only_for_gguf():
    llama_folders.write("model")
    qdist.refuses("convert", "model", "out.qd", "--set", "a=1", saying=["--set"], status=WRONG_USAGE)


def test_the_docs_hold_the_table_of_families():
    table = qdist.succeeds("families").stdout
    assert table in (REPOSITORY / "docs/families.md").read_text()
    families = qdist.succeeds("families", "--json").json()["families"]
    assert len(families) == table.count("\n") - 2
    assert {family["model_type"]: family["gguf"] for family in families}["mixtral"] == "llama"


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize("source", ["out.gguf", "out.qd"])
def test_a_gguf_gives_back_the_names_values_and_config(source):
    settings = llama_folders.config(rope_theta=500000.0, rms_norm_eps=1e-5, rope_scaling=LLAMA3)
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    llama_folders.write("model", settings, None, {"generation_config.json": json.dumps(sampling).encode()})
    qdist.convert("model", "out.gguf")
    qdist.convert("out.gguf", "out.qd")
    qdist.convert(source, "back", "--to", "hf", ranks=2)
    assert settings.items() <= json.loads(Path("back/config.json").read_text()).items()
    assert sampling.items() <= json.loads(Path("back/generation_config.json").read_text()).items()
    original, back = llama_folders.tensors(settings), safetensors_files.read("back/model.safetensors")
    assert back.keys() == original.keys()
    for name, tensor in original.items():
        assert np.array_equal(back[name].array.astype("f4"), tensor.array.astype("f4")), name
    qdist.verify("back", "--against", source)
    qdist.convert(source, "int8", "--to", "hf", "--scheme", "int8")
    assert "quantization_config" in json.loads(Path("int8/config.json").read_text())


@pytest.mark.parametrize(
    ("setting", "saying"),
    [
        ("general.architecture=rwkv7", ["rwkv7", "qdist families"]),
        ("llama.attention.max_alibi_bias=8.0", ["llama.attention.max_alibi_bias"]),
        ("llama.rope.dimension_count=32", ["llama.rope.dimension_count"]),
        ("llama.block_count=3", ["blk.2"]),
    ],
)
def test_a_gguf_that_no_config_describes_does_not_become_a_folder(setting, saying):
    llama_folders.write("model")
    qdist.convert("model", "out.gguf", "--set", setting)
    qdist.refuses("convert", "out.gguf", "back", "--to", "hf", saying=["out.gguf", *saying])
