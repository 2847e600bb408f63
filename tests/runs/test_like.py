"""Finding the model in a trainer's state, and holding it to the folder of --like."""

import json
from pathlib import Path

import pytest

from support import hf_folders, llama_folders, qdist, safetensors_files, torch_files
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


def test_like_is_an_input():
    torch_files.write("last.ckpt", TRAINED)
    llama_folders.write("like", CONFIG)
    qdist.refuses("convert", "last.ckpt", "like", "--to", "hf", "--like", "like", "--force", saying="input")
    qdist.refuses("convert", *TO_HF, "--like", "absent", saying=["--like absent", "No such"])
