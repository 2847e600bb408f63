"""Tensors that were saved under the names of a training wrapper."""

import json
import re
from pathlib import Path

import pytest

from support import gguf_files, hf_folders, llama_folders, qdist

CONFIG = llama_folders.config(ffn=256, model_type="mixtral", num_local_experts=3)
TENSORS = llama_folders.fuse_experts(llama_folders.tensors(CONFIG))


def write(wrapper, before="^", settings=CONFIG, more=None, side_files=None):
    tensors = {re.sub(before, rf"\g<0>{wrapper}", name): tensor for name, tensor in TENSORS.items()}
    llama_folders.write("wrapped", settings, tensors | (more or {}), side_files)
    return tensors


def suggested_rename(*command, wrapper):
    result = qdist.run(*command)
    qdist.assert_failed(result, f"'{wrapper}'")
    return ["--rename", re.search("--rename '(.*)'", result.stderr)[1]]


@pytest.mark.parametrize(
    ("wrapper", "before"),
    [
        ("_orig_mod.", "^"),
        ("module.", "^"),
        ("base_model.model.", "^"),
        ("_checkpoint_wrapped_module.", r"layers\.\d+\."),
    ],
)
def test_a_wrapped_folder_gives_the_plain_models_gguf(wrapper, before):
    write(wrapper, before)
    llama_folders.write("plain", CONFIG, TENSORS)
    qdist.convert("plain", "plain.gguf", "--scheme", "q4_k_m")
    for options in [], ["--force", "--rename", rf"\b{re.escape(wrapper)}="]:
        qdist.convert("wrapped", "out.gguf", "--scheme", "q4_k_m", *options)
        assert Path("out.gguf").read_bytes() == Path("plain.gguf").read_bytes()
        qdist.verify("out.gguf", "--against", "wrapped")


def test_a_wrapped_folder_gets_the_models_own_names():
    write("_orig_mod.")
    qdist.convert("wrapped", "out", "--to", "hf")
    assert hf_folders.read("out") == TENSORS
    qdist.verify("out", "--against", "wrapped")


def test_globs_still_match_the_sources_names():
    write("_orig_mod.", more={"_orig_mod.extra": TENSORS["model.norm.weight"]})
    options = ["--exclude", "_orig_mod.extra", "--rule", "_orig_mod.lm_head.weight=q8_0"]
    qdist.convert("wrapped", "out.gguf", "--rename", r"^_orig_mod\.=", *options)
    assert gguf_files.types("out.gguf")["output.weight"] == "q8_0"


@pytest.mark.parametrize("form", ["gguf", "hf"])
def test_a_wrapped_copy_may_be_excluded(form):
    write("", more={"ema.module.model.norm.weight": TENSORS["model.norm.weight"]})
    qdist.convert("wrapped", "out", "--to", form, "--exclude", "ema.*")
    assert not any("ema" in name for name in qdist.column(qdist.inspect("out"), "dtype"))


@pytest.mark.parametrize("options", ["--to hf", "--to hf-bin", "--to hf --scheme int8"])
def test_a_folder_of_no_known_family_that_would_load_as_random_weights_is_refused(options):
    write("_orig_mod.", settings=CONFIG | {"model_type": "mine"})
    rename = suggested_rename("convert", "wrapped", "out", *options.split(), wrapper="_orig_mod.")
    qdist.convert("wrapped", "out", *options.split(), *rename)
    assert not any("_orig_mod" in name for name in qdist.column(qdist.inspect("out"), "dtype"))


def test_an_unmerged_adapter_is_not_sent_to_rename():
    write("base_model.model.", more={"base_model.model.lm_head.lora_A.weight": TENSORS["lm_head.weight"]})
    qdist.refuses("convert", "wrapped", "out.gguf", saying=["PEFT", "merge_and_unload"])


@pytest.mark.parametrize(
    ("wrapper", "settings"),
    [
        ("module.", {"model_type": "levit"}),
        ("module.", CONFIG | {"auto_map": {"AutoModel": "mine.Model"}}),
        ("_orig_mod.", {"trained_by": "a script"}),
        ("conv_module.", CONFIG),
    ],
)
def test_names_that_may_be_the_models_own_stay(wrapper, settings):
    tensors = write(wrapper, settings=settings)
    qdist.convert("wrapped", "out", "--to", "hf")
    assert hf_folders.read("out").keys() == tensors.keys()


def test_an_archive_gives_its_original_back():
    tensors = write("_orig_mod.")
    qdist.convert("wrapped", "kept.qd")
    qdist.restore("kept.qd", "back")
    assert hf_folders.read("back").keys() == tensors.keys()
    assert json.loads(Path("back/config.json").read_text()) == CONFIG
