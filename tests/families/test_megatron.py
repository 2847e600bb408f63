"""A Megatron checkpoint that is built in NumPy from a tiny model must give that model's tensors back."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from support import (
    gguf_files,
    hf_folders,
    megatron_files,
    nemo_files,
    qdist,
    safetensors_files,
    small_models,
    tiny_models,
    torch_files,
)
from support.tensors import Tensor

VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("llama", {}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2", {"num_experts": 4, "moe_intermediate_size": 96}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "deepseek_v2": ("deepseek_v2", {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", {}),
    "glm4_moe": ("glm4_moe", {}),
    "glm4_moe_lite": ("glm4_moe_lite", {}),
    "gpt_oss": ("gpt_oss", {}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {}),
    "gemma3_text": ("gemma3_text", {}),
}


@functools.cache
def tiny(family):
    """The config and the weights, under the hub's names. Neither may be changed."""
    base, settings = VARIANTS[family]
    if family == "qwen2_moe":
        settings = settings | {"shared_expert_intermediate_size": 160}
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setitem(tiny_models.MODELS, family, (family, tiny_models.MODELS[base][1]))
        tiny_models.save(tiny_models.build(family, **settings), folder)
        config = json.loads(Path(folder, "config.json").read_text())
        return config, safetensors.numpy.load_file(f"{folder}/model.safetensors")


def write(model, config):
    Path("like").mkdir(exist_ok=True)
    Path("like/config.json").write_text(json.dumps(config))
    torch_files.write("in.pt", {name: Tensor.of(array) for name, array in model.items()})


def assert_gives(weights, source="in.pt", *options, like=("--like", "like"), **how):
    qdist.convert(source, "out", "--to", "hf", "--force", *like, *options, **how)
    assert hf_folders.read("out") == {name: Tensor.of(array) for name, array in weights.items()}


def refuses(*words):
    qdist.refuses("convert", "in.pt", "out", "--to", "hf", "--like", "like", saying=words)


def with_prediction_layer(family):
    config, weights = tiny(family)
    n_layers, width, rng = config["num_hidden_layers"], config["hidden_size"], np.random.default_rng(0)
    last = f"model.layers.{n_layers - 1}."
    shapes = {
        name.removeprefix(last): array.shape for name, array in weights.items() if name.startswith(last)
    }
    shapes |= {"enorm.weight": width, "hnorm.weight": width, "shared_head.norm.weight": width}
    shapes["eh_proj.weight"] = (width, 2 * width)
    layer = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    layer["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    layer["shared_head.head.weight"] = weights["lm_head.weight"]
    added = {f"model.layers.{n_layers}.{name}": array for name, array in layer.items()}
    return config | {"num_nextn_predict_layers": 1}, weights | added


def test_every_family_with_the_dialect_is_tried():
    listed = json.loads(qdist.run("families", "--json").stdout)["families"]
    assert {family["model_type"] for family in listed if family["megatron"]} == set(VARIANTS)


@pytest.mark.parametrize("family", VARIANTS)
def test_family(family):
    config, weights = tiny(family)
    write(megatron_files.saved(megatron_files.whole_model(weights, config, padding=24)), config)
    assert_gives(weights)


@pytest.mark.parametrize("spell", [megatron_files.grouped, megatron_files.singletons])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_other_spellings(family, spell):
    config, weights = tiny(family)
    model = spell(megatron_files.whole_model(weights, config, fuses_norms=False))
    write({f"model.module.{name}": array for name, array in model.items()}, config)
    assert_gives(weights)


@pytest.mark.parametrize("container", ["dcp", "zarr", "qd"])
def test_containers_leave_the_optimizer_behind(container):
    config, weights = tiny("qwen3_moe")
    model = megatron_files.saved(megatron_files.whole_model(weights, config, padding=24))
    write(model | {f"optimizer.state.exp_avg.{name}": -array for name, array in model.items()}, config)
    qdist.convert("in.pt", "saved", "--to", container)
    assert_gives(weights, "saved", "--exclude", "optimizer.*", ranks=2)
    qdist.verify("out", "--against", "saved", "--like", "like")


@pytest.mark.parametrize(
    ("family", "inner"), [("deepseek_v3", "transformer_layer"), ("glm4_moe", "mtp_model_layer")]
)
def test_prediction_layer(family, inner):
    config, weights = with_prediction_layer(family)
    model = megatron_files.saved(megatron_files.whole_model(weights, config, padding=8))
    model = {name.replace("transformer_layer", inner): array for name, array in model.items()}
    write(model, config)
    assert_gives(weights)

    write(model | {f"mtp.layers.0.{inner}.mlp.other.weight": model["mtp.layers.0.enorm.weight"]}, config)
    refuses("mtp.layers.0", "mlp.other.weight", "no place")
    del model["mtp.layers.0.hnorm.weight"]
    write(model, config)
    refuses("mtp.layers.0.hnorm.weight")
    write(model, config | {"num_nextn_predict_layers": 0})
    assert_gives(tiny(family)[1])


def test_latent_rope_in_halves():
    """Megatron turns neighbouring rows, so this is the model with `rope_interleave` in another order."""
    config, weights = tiny("deepseek_v3")
    write(megatron_files.whole_model(weights, config), config | {"rope_interleave": False})
    qdist.convert("in.pt", "out", "--to", "hf", "--like", "like")
    found = tiny_models.auto_class("deepseek_v3").from_pretrained("out")
    assert not found.config.rope_interleave
    expected = tiny_models.outputs(tiny_models.build("deepseek_v3"))
    np.testing.assert_allclose(tiny_models.outputs(found), expected, atol=1e-4)


def test_a_copy_of_the_tied_embedding_is_dropped_and_another_head_refused():
    config, weights = tiny("qwen2")
    model = megatron_files.whole_model(weights, config, padding=8)
    write(model | {megatron_files.HEAD: model[megatron_files.EMBEDDING]}, config)
    assert_gives(weights)
    write(model | {megatron_files.HEAD: -model[megatron_files.EMBEDDING]}, config)
    refuses("output_layer.weight", "tie_word_embeddings")


def test_refusals():
    config, weights = tiny("qwen3")
    model = megatron_files.saved(megatron_files.whole_model(weights, config))
    qkv = "decoder.layers.self_attention.linear_qkv.weight"
    write(model | {qkv: Tensor.of(model[qkv]).cast("F8_E4M3").array}, config)
    refuses(qkv, "F8_E4M3")
    write(model | {"embedding.position_embeddings.weight": model[qkv][0]}, config)
    refuses("embedding.position_embeddings.weight", "no place")
    assert_gives(weights, "in.pt", "--exclude", "*position*")
    write(model | {qkv.replace("weight", "adapter.linear_in.weight"): model[qkv]}, config)
    qdist.refuses("convert", "in.pt", "other", "--to", "hf", "--like", "like", saying="adapter")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 1, "layer_types": None}, "only 1 layers"),
        ({"num_hidden_layers": 3, "layer_types": None}, "decoder.layers.2"),
        ({"num_key_value_heads": 4}, "linear_qkv"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"vocab_size": 5000}, "[5000,128]"),
        ({"model_type": "qwen2"}, "bias"),
        ({"model_type": "olmo2"}, "qdist families"),
    ],
)
def test_config_of_another_model(changes, words):
    config, weights = tiny("qwen3")
    write(megatron_files.saved(megatron_files.whole_model(weights, config)), config | changes)
    refuses(words)


@pytest.mark.parametrize(
    ("family", "output", "options"),
    [
        ("llama", "gguf", ["--scheme", "q8_0"]),
        ("gemma3_text", "gguf", []),
        ("gpt_oss", "gguf", []),
        ("deepseek_v3", "gguf", ["--scheme", "q8_0"]),
        ("qwen3_moe", "hf", ["--scheme", "fp8", "--activations", "fp8"]),
    ],
)
def test_one_pass_gives_what_two_give(family, output, options):
    config, weights = with_prediction_layer(family) if family == "deepseek_v3" else tiny(family)
    write(megatron_files.saved(megatron_files.whole_model(weights, config, padding=24)), config)
    small_models.save_tokenizer("like", "llama-bpe")
    assert_gives(weights)
    qdist.convert("out", "two", "--to", output, *options)
    qdist.convert("in.pt", "one", "--to", output, "--like", "like", *options)
    read = gguf_files.values if output == "gguf" else hf_folders.read
    np.testing.assert_equal(read("one"), read("two"))
    qdist.verify("one", "--against", "in.pt", "--like", "like")


def test_gemma_3_goes_back_beside_its_tower():
    whole = tiny_models.build("gemma3")
    expected = safetensors.numpy.load_file(tiny_models.save(whole, Path("whole")) / "model.safetensors")
    text = {name.split("language_model.")[1]: array for name, array in expected.items() if "language" in name}
    text = {"model." + name.removeprefix("model."): array for name, array in text.items()}
    write(megatron_files.saved(megatron_files.whole_model(text, whole.config.text_config.to_dict())), {})
    assert_gives(expected, like=("--like", "whole"))
    for options in ([], ["--parallel", "tp=2"]):
        qdist.convert("whole", "start", "--to", "megatron", "--force", *options)
        assert_gives(expected, "start", like=("--like", "whole"))
        assert_gives(text, "start", like=())
    alone = tiny_models.auto_class("gemma3_text").from_pretrained("out")
    inputs = tiny_models.text_inputs(alone, tiny_models.IDS)
    np.testing.assert_allclose(
        tiny_models.outputs(alone, inputs), tiny_models.outputs(whole, inputs), atol=1e-4
    )


@pytest.mark.parametrize(
    ("folder", "prefix", "source"),
    [
        ("run/weights", "module.", "run"),
        ("run/iter_0000007", "", "run"),
        ("run/iter_0000007", "", "run/iter_0000007"),
        ("run/model_weights", "model.", "run.nemo"),
    ],
)
def test_where_trainers_put_it(folder, prefix, source):
    config, weights = tiny("mixtral")
    model = megatron_files.saved(megatron_files.whole_model(weights, config))
    write({prefix + name: array for name, array in model.items()}, config)
    Path("run").mkdir()
    qdist.convert("in.pt", folder, "--to", "dcp")
    if "iter" in folder:
        Path("run/latest_checkpointed_iteration.txt").write_text("7")
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    nemo_files.pack("run.nemo", {str(path.relative_to("run")): path.read_bytes() for path in files})
    assert_gives(weights, source)


def test_nemo_1_has_added_one_to_gemmas_norms():
    config, weights = tiny("gemma")
    stored = {name: array + 1 if "norm" in name else array for name, array in weights.items()}
    write(
        {f"model.{name}": array for name, array in megatron_files.whole_model(stored, config).items()}, config
    )
    settings = {
        "mcore_gpt": True,
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_attention_heads": config["num_attention_heads"],
        "num_query_groups": config["num_key_value_heads"],
        "kv_channels": config["head_dim"],
        "max_position_embeddings": config["max_position_embeddings"],
        "layernorm_epsilon": config["rms_norm_eps"],
        "normalization": "rmsnorm",
        "activation": "geglu",
        "bias": False,
        "position_embedding_type": "rope",
        "share_embeddings_and_output_weights": True,
        "apply_embedding_scaling": True,
    }
    text = "".join(f"{key}: {str(value).lower()}\n" for key, value in settings.items())
    nemo_files.pack(
        "in.nemo", {"model_config.yaml": text.encode(), "model_weights.ckpt": Path("in.pt").read_bytes()}
    )
    qdist.convert("in.nemo", "in.safetensors")
    for source in ("in.nemo", "in.safetensors"):
        assert_gives({name: array - 1 if "norm" in name else array for name, array in stored.items()}, source)


def _check_output(config, weights):
    """What qdist writes must be the reference, under either kind of norm names."""
    files = {"config.json": json.dumps(config).encode()}
    hf_folders.write("hf", {name: Tensor.of(array) for name, array in weights.items()}, side_files=files)
    qdist.convert("hf", "megatron", "--to", "megatron")
    qdist.convert("megatron", "stored.safetensors")
    expected = {}
    for fuses_norms in (True, False):
        expected |= megatron_files.saved(megatron_files.whole_model(weights, config, fuses_norms))
    stored = safetensors_files.read("stored.safetensors")
    assert stored == {name: Tensor.of(expected[name]) for name in stored}
    assert all("norm" in name for name in expected.keys() - stored.keys())
    qdist.verify("megatron", "--against", "hf")
    assert_gives(weights, "megatron", like=())


@pytest.mark.parametrize("family", VARIANTS)
def test_to_megatron_and_back(family):
    config, weights = tiny(family)
    # Megatron ranks groups of experts otherwise than DeepSeek V2 does.
    _check_output(config | ({"topk_method": "greedy"} if family == "deepseek_v2" else {}), weights)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_prediction_layers_to_megatron_and_back(family):
    _check_output(*with_prediction_layer(family))
