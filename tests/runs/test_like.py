"""Finding the model in a trainer's state, and holding it to the folder of --like."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import (
    adapter_files,
    hf_folders,
    llama_folders,
    qdist,
    safetensors_files,
    torch_files,
    zero_files,
)
from support.tensors import gaussian

CONFIG = llama_folders.config(dtype="float16")
TRAINED = llama_folders.tensors(CONFIG, seed=1)
NORM = TRAINED["model.norm.weight"]
MOMENTS = {"optimizer.state.0.exp_avg": NORM, "rng_state": NORM}
TOWER = {"vision_tower.blocks.0.weight": NORM, "multi_modal_projector.linear.weight": NORM}
TO_HF = ["last.ckpt", "out", "--to", "hf"]


def under(prefix, tensors=TRAINED):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def without(name):
    return {other: tensor for other, tensor in TRAINED.items() if other != name}


def write_like(config=CONFIG, **files):
    Path("like").mkdir()
    hf_folders.write_files(Path("like"), {"config.json": json.dumps(config).encode()} | files)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize(
    "prefix", ["", "model.", "state_dict.model._orig_mod.", "app.net.module._fsdp_wrapped_module."]
)
def test_the_model_is_found_under_any_keys(prefix):
    torch_files.write("last.ckpt", under(prefix) | MOMENTS)
    write_like()
    qdist.convert(*TO_HF, "--like", "like", ranks=2)
    assert hf_folders.read("out") == TRAINED
    assert config_of("out") == CONFIG | {"dtype": "bfloat16"}
    qdist.verify("out", "--against", "last.ckpt", "--like", "like")


@pytest.mark.parametrize("output", ["out.gguf --scheme q4_k_m", "out.safetensors", "out.qd --scheme int8"])
def test_every_output_is_that_of_the_plain_model(output):
    path, *options = output.split()
    torch_files.write("last.ckpt", under("state_dict.") | MOMENTS)
    llama_folders.write("like", CONFIG | {"dtype": "bfloat16"})
    llama_folders.write("plain", CONFIG | {"dtype": "bfloat16"}, TRAINED)
    qdist.convert("last.ckpt", path, "--like", "like", "--exclude", "optimizer.*", *options)
    qdist.verify(path, "--against", "last.ckpt", "--like", "like")
    Path("like").rename("gone")
    qdist.verify(path, "--against", "plain", *(["--include", "*"] if path == "out.qd" else []))


def test_nothing_that_describes_the_weights_of_like_comes_along():
    torch_files.write("last.ckpt", under("model."))
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    files = {
        hf_folders.INDEX: json.dumps(index).encode(),
        "tokenizer.json": b"{}",
        "adapter_config.json": b"{}",
    }
    write_like(CONFIG | {"quantization_config": {"quant_method": "fp8"}}, **files)
    qdist.convert(*TO_HF, "--like", "like")
    assert {path.name for path in Path("out").iterdir()} == {
        "config.json",
        "tokenizer.json",
        "model.safetensors",
    }
    assert "quantization_config" not in config_of("out")


def test_without_a_config_only_an_unserved_output_is_written():
    tensors = under("state_dict.") | MOMENTS
    torch_files.write("last.ckpt", tensors)
    qdist.refuses("convert", *TO_HF, saying=["last.ckpt", "--like"])
    qdist.refuses("convert", "last.ckpt", "out.gguf", saying=["last.ckpt", "--like"])
    qdist.convert("last.ckpt", "out.safetensors")
    assert safetensors_files.read("out.safetensors") == tensors


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (without("model.layers.1.mlp.up_proj.weight"), ["model.layers.1.mlp.up_proj.weight"]),
        (without("lm_head.weight"), ["no head", "tie_word_embeddings"]),
        (TRAINED | {"model.norm.weight": gaussian(128, dtype="BF16")}, ["model.norm.weight", "[256]"]),
        (TRAINED | {"model.layers.2.input_layernorm.weight": NORM}, ["model.layers.2", "no place"]),
        (TRAINED | {"model.layers.0.self_attn.q_norm.weight": NORM}, ["q_norm", "no place"]),
        (TRAINED | {"lm_head.lora_A.weight": NORM, "lm_head.base_layer.weight": NORM}, ["PEFT"]),
        (under("base_model.") | {"prompt_encoder.default.embedding.weight": NORM}, ["prompt", "PEFT"]),
    ],
)
def test_a_model_that_differs_from_the_config_is_refused(tensors, words):
    torch_files.write("last.ckpt", under("state_dict.", tensors))
    llama_folders.write("like", CONFIG)
    qdist.refuses("convert", *TO_HF, "--like", "like", saying=["last.ckpt", *words], ranks=2)


def test_of_two_models_the_user_chooses():
    torch_files.write("last.ckpt", under("model.", llama_folders.tensors(CONFIG)) | under("ema."))
    write_like()
    qdist.refuses("convert", *TO_HF, "--like", "like", saying=["two", "ema.", "--include"])
    qdist.convert(*TO_HF, "--like", "like", "--include", "ema.*")
    assert hf_folders.read("out") == TRAINED


def test_fused_experts_get_their_names_on_the_hub():
    config = llama_folders.config(model_type="mixtral", num_local_experts=3)
    trained = llama_folders.tensors(config)
    torch_files.write("last.ckpt", under("model.", llama_folders.fuse_experts(trained)))
    write_like(config)
    qdist.convert(*TO_HF, "--like", "like")
    found = hf_folders.read("out")["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    assert found == trained["model.layers.1.mlp.experts.2.up_proj.weight"]


def test_towers_come_from_like():
    config = {"model_type": "mistral3", "text_config": CONFIG | {"model_type": "mistral"}}
    config |= {"tie_word_embeddings": False}
    torch_files.write("last.ckpt", TRAINED | MOMENTS)
    write_like(config)
    qdist.refuses("convert", *TO_HF, "--like", "like", saying=["towers", "weights"])
    llama_folders.write("whole", config, under("language_model.", llama_folders.tensors(CONFIG)) | TOWER)
    qdist.convert(*TO_HF, "--like", "whole", ranks=2)
    assert hf_folders.read("out") == under("language_model.") | TOWER


def test_a_model_of_no_known_family_is_held_to_the_weights_of_like():
    config = CONFIG | {"model_type": "mine"}
    torch_files.write("last.ckpt", under("state_dict.net.") | MOMENTS)
    write_like(config)
    qdist.refuses("convert", *TO_HF, "--like", "like", saying=["cannot be checked", "weights"])
    llama_folders.write("whole", config)
    qdist.convert(*TO_HF, "--like", "whole")
    assert hf_folders.read("out") == TRAINED
    torch_files.write("last.ckpt", under("net.", without("model.layers.1.mlp.up_proj.weight")))
    qdist.refuses("convert", *TO_HF, "--force", "--like", "whole", saying=["lacks", "up_proj"])


def test_a_head_outside_a_tied_model_is_not_left_behind():
    body = under("body.", without("lm_head.weight"))
    torch_files.write("last.ckpt", body | {"out.weight": TRAINED["lm_head.weight"]})
    write_like(CONFIG | {"tie_word_embeddings": True})
    qdist.refuses("convert", *TO_HF, "--like", "like", saying=["out.weight", "head", "--rename"])
    qdist.convert(*TO_HF, "--like", "like", "--rename", "^out=body.lm_head")
    assert hf_folders.read("out") == TRAINED
    assert not config_of("out")["tie_word_embeddings"]
    qdist.verify("out", "--against", "last.ckpt", "--like", "like", "--rename", "^out=body.lm_head")


@pytest.mark.parametrize(
    "trained",
    [{"rope_theta": 5e5}, {"rms_norm_eps": 1e-3}, {"hidden_act": "gelu"}, {"model_type": "granite"}],
    ids=lambda settings: next(iter(settings)),
)
def test_like_must_compute_what_the_checkpoints_own_config_does(trained):
    zero_files.write("run", [TRAINED], 2)
    write_like(CONFIG | {"hidden_act": "silu"})
    command = ["convert", "run", "out", "--to", "hf", "--like", "like"]
    Path("run/config.json").write_text(json.dumps(CONFIG | trained))
    qdist.refuses(*command, saying=["--like like", *trained])
    Path("run/config.json").write_text(json.dumps(CONFIG | {"use_cache": False, "rope_theta": 1e4}))
    qdist.succeeds(*command)


@pytest.mark.parametrize("output", ["out --to hf", "out.safetensors"])
def test_a_cast_of_masters_takes_them_all(output):
    masters = llama_folders.tensors(CONFIG, "F32")
    zero_files.write("run", [masters], 2)
    Path("run/config.json").write_text(json.dumps(CONFIG))
    path, *options = output.split()
    qdist.convert("run", path, *options, "--scheme", "bf16")
    found = hf_folders.read(path) if options else safetensors_files.read(path)
    assert found == {name: tensor.cast("BF16") for name, tensor in masters.items()}
    qdist.verify(path, "--against", "run")


@pytest.mark.parametrize("stage", [2, 3])
def test_an_adapter_in_the_state_is_merged(stage):
    base = llama_folders.tensors(CONFIG, "F32")
    adapter = adapter_files.factors(base)
    head = gaussian(96, 256, dtype="F32", seed=2)
    trained = {name.replace(".weight", ".default.weight"): tensor for name, tensor in adapter.items()}
    trained["base_model.model.lm_head.modules_to_save.default.weight"] = head
    frozen = {
        name.replace("_proj.", "_proj.base_layer.").replace("lm_head.", "lm_head.original_module."): tensor
        for name, tensor in under("base_model.model.", base).items()
    }
    zero_files.write("run/step", [trained | frozen], 3, stage)
    hf_folders.write_files(Path("run"), {"latest": b"step", "config.json": json.dumps(CONFIG).encode()})
    write_like()
    command = ["convert", "run/step", "out", "--to", "hf", "--like", "like"]
    qdist.refuses(*command, saying=["adapter_config.json", "scale"])
    adapter_files.write("adapter", adapter, modules_to_save=["lm_head"])
    # A trainer may have saved the adapter there too, and it must count once.
    for path in Path("adapter").iterdir():
        shutil.copy(path, "run" if stage == 3 else "like")
    qdist.refuses(*command, "--lora", "adapter", saying=["already", "--lora"])
    qdist.refuses(*command, "--exclude", "*lora_*", saying=["filter", "whole"])
    qdist.succeeds(*command, ranks=2)
    found, expected = hf_folders.read("out"), adapter_files.merged(base, adapter)
    assert found.pop("lm_head.weight") == head
    for name, tensor in found.items():
        np.testing.assert_allclose(tensor.array, expected[name], atol=1e-5)


def test_like_is_an_input():
    torch_files.write("last.ckpt", TRAINED)
    llama_folders.write("like", CONFIG)
    qdist.refuses("convert", "last.ckpt", "like", "--to", "hf", "--like", "like", "--force", saying="input")
    qdist.refuses("convert", *TO_HF, "--like", "absent", saying=["--like absent", "No such"])
