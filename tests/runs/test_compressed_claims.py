"""A quantization_config claims exactly what is quantized, under every name that a runtime gives a module."""

import glob
import json
import random
from pathlib import Path

import numpy as np
import pytest

from support import hf_folders, llama_folders, qdist
from support.compressed_configs import claim, claimed_scheme
from support.qdist import WRONG_USAGE
from support.tensors import Tensor, gaussian

CLAIMS = {"int8": "int8", "int4": "int4", "fp8": "float8", "none": "none"}
SPARSE = llama_folders.config(ffn=256, model_type="qwen3_moe", num_local_experts=3)

# Modules that share a scheme, and what vLLM calls them together.
SETS = {
    "self_attn.qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.o_proj": ["self_attn.o_proj"],
    "cross_attn.o_proj": ["cross_attn.o_proj"],
    "o_proj": ["o_proj"],
    "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.shared_experts.down_proj": ["mlp.shared_experts.down_proj"],
    "layer.1.down_proj": ["layer.1.down_proj"],
    "a+b(c|$": ["a+b(c|$"],
    "aab": ["aab"],
}
# On disk, and once loaded.
STACKS = {
    "language_model.model.encoder.layers": ["model.language_model.encoder.layers", "encoder.layers"],
    "language_model.model.decoder.layers": ["model.language_model.decoder.layers", "decoder.layers"],
    "vision_tower.vision_model.encoder.layers": ["model.vision_tower.encoder.layers"],
}


def write(modules, shape=(2, 128), **settings):
    weight = gaussian(*shape)
    llama_folders.write("model", {"model_type": "llama"} | settings, {f"{m}.weight": weight for m in modules})


def export(options, source="model", output="out"):
    qdist.convert(source, output, "--to", "hf", *options.split())
    return json.loads(Path(output, "config.json").read_text())["quantization_config"]


def refuses(options, saying, source="model"):
    qdist.refuses("convert", source, "no", "--to", "hf", *options.split(), saying=saying, status=WRONG_USAGE)


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_schemes_holds_under_each_runtimes_names(seed):
    chance = random.Random(seed)
    experts = chance.choice(list(CLAIMS))
    schemes = {
        (stack, layer, fused): chance.choices(list(CLAIMS), [4**seed, 2, 2, 4])[0]
        for stack in STACKS
        for layer in (0, 1, 10)
        for fused in SETS
    }
    modules = {
        f"{s}.{layer}.{m}": scheme for (s, layer, fused), scheme in schemes.items() for m in SETS[fused]
    }
    routed = [f"language_model.model.decoder.layers.0.mlp.experts.{i}.down_proj" for i in (0, 1, 10)]
    modules |= dict.fromkeys(routed, experts)
    write(modules)
    config = export(" ".join(f"--rule {glob.escape(m)}.weight={scheme}" for m, scheme in modules.items()))
    for (stack, layer, fused), scheme in schemes.items():
        for name in (f"{s}.{layer}.{m}" for s in [stack, *STACKS[stack]] for m in [fused, *SETS[fused]]):
            assert claimed_scheme(config, name) == CLAIMS[scheme], name
    for name in [*routed, "model.layers.0.mlp.experts"]:
        assert claimed_scheme(config, name) == CLAIMS[experts]
    # transformers decodes experts by the first group that mentions them.
    mentions = [g for g in config["config_groups"].values() if "experts" in str(g["targets"])]
    assert len(mentions) == 1


def test_what_has_no_tensor_or_another_name_once_loaded_is_not_claimed():
    floats = ["vision_model.layers.0.fc1", "mm.linear_1", "layers.0.moe.gate", "layers.0.moe.router.layer"]
    floats += ["layers.0.attn.out_proj", "mtp.layers.0.mlp.experts.0.up_proj"]
    tensors = {f"{name}.weight": gaussian(8, 128) for name in [*floats, "layers.0.mlp.experts.0.up_proj"]}
    tensors |= {"layers.0.attn.in_proj_weight": gaussian(24, 128), "layers.0.fc1.weight": gaussian(8, 128)}
    llama_folders.write("model", weights=tensors)
    config = export("--scheme int8")
    loaded = ["proj_out", "cls.predictions.decoder", "model.vision_tower.layers.0.fc1", "layers.0.mlp.router"]
    assert [name for name in floats + loaded if claim(config, name)] == []
    assert {name for name in hf_folders.read("out") if name.endswith("_packed")} == {
        "layers.0.fc1.weight_packed",
        "layers.0.mlp.experts.0.up_proj.weight_packed",
    }


@pytest.mark.parametrize(("head", "expected"), [("lm_head", "int8"), ("score.0", "none")])
def test_modules_that_vllm_leaves_unnamed(head, expected):
    write(["layers.0.q_a_proj", head])
    assert claimed_scheme(export("--scheme int8"), "") == expected


def test_the_config_stays_small_for_many_tensors():
    write([f"layers.{i}.{m}" for i in range(2000) for m in ("o_proj", "fc1", "fc2", "fc3")], shape=(1, 8))
    config = export("--scheme int8 --rule *.o_proj.*=none --rule *.fc1.*=fp8 --rule layers.7.*=none")
    assert len(json.dumps(config)) < 1000
    assert claimed_scheme(config, "model.layers.1999.fc1") == "float8"


@pytest.mark.parametrize("model_type", ["gemma4_text", "gpt_oss", "unheard_of"])
def test_fused_experts_stay_whole_and_unclaimed_unless_the_loader_joins_them(model_type):
    tensors = llama_folders.fuse_experts(llama_folders.tensors(SPARSE))
    llama_folders.write("model", SPARSE | {"model_type": model_type}, tensors)
    config = export("--scheme int8")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert hf_folders.read("out")[name] == tensors[name]
    assert claim(config, "model.layers.0.mlp.experts") is None
    assert claim(config, "model.layers.0.mlp.experts.0.gate_proj") is None


def test_llama_4s_experts_are_split_and_transposed():
    tensors = llama_folders.tensors(SPARSE | {"intermediate_size": 128})
    fused = llama_folders.fuse_experts(tensors)
    for name in fused.keys() - tensors.keys():
        fused[name] = Tensor.of(np.ascontiguousarray(fused[name].array.swapaxes(1, 2)))
    llama_folders.write("model", {"text_config": {"model_type": "llama4_text"}}, fused)
    llama_folders.write("split", SPARSE, tensors)
    export("--scheme int8", "split", "expected")
    qdist.convert("model", "out", "--to", "hf", "--scheme", "int8", "--memory", "300KiB", ranks=2)
    assert hf_folders.read("out") == hf_folders.read("expected")
    qdist.verify("out", "--against", "model")
    refuses("--scheme bf16", ["one by one", "float model"], source="out")
    refuses("--rule lm_head*=int8", ["one by one"])


def test_fp8_experts_get_the_activations_that_vllm_needs():
    llama_folders.write("model", SPARSE)
    for config in export("--scheme fp8:block=128"), export("--rule *o_proj*=int8", "out", "again"):
        experts = claim(config, "model.layers.0.mlp.experts.0.up_proj")
        assert (experts["weights"]["strategy"], experts["input_activations"]["strategy"]) == (
            "channel",
            "token",
        )
        attention = claim(config, "model.layers.0.self_attn.qkv_proj")
        assert (attention["weights"]["strategy"], attention["input_activations"]) == ("block", None)


def test_a_partial_block_may_end_a_module_but_not_lie_inside_a_fused_one():
    rows = {"q_a_proj": 256, "kv_a_proj_with_mqa": 576, "o_proj": 20, "gate_proj": 192, "up_proj": 192}
    llama_folders.write("model", weights={f"layers.0.{m}.weight": gaussian(n, 256) for m, n in rows.items()})
    config = export("--scheme fp8:block=128 --activations fp8")
    stored = hf_folders.read("out")
    shapes = [tuple(stored[f"layers.0.{m}.weight_scale"].shape) for m in rows]
    assert shapes == [(2, 2), (5, 2), (1, 2), (192, 1), (192, 1)]
    assert claim(config, "layers.0.o_proj")["weights"]["block_structure"] == [128, 128]
    assert claim(config, "layers.0.gate_up_proj")["weights"]["strategy"] == "channel"
    qdist.verify("out", "--against", "model")


def test_each_module_is_read_back_in_its_own_blocks():
    write(["layers.0.fc1", "layers.0.fc2"], shape=(192, 192))
    export("--scheme fp8:block=32 --rule *fc2*=fp8:block=64")
    qdist.verify("out", "--against", "model")
    export("--scheme fp8:block=128 --rule *fc2*=fp8:block=96", output="alike")
    qdist.refuses(
        "convert", "alike", "no", "--to", "hf", "--scheme", "bf16", saying=["two of the block sizes"]
    )


def test_packed_experts_are_refused_only_beside_floats_that_the_loader_joins():
    modules = ["layers.0.mlp.experts.0.up_proj", "layers.0.ngram_embedding.shard_0"]
    write(modules, model_type="qwen4_moe_text")
    refuses("--scheme int8", ["packed experts", "fp8"])
    Path("model").rename("with shards")
    write([modules[0], "layers.0.o_proj"], model_type="qwen4_moe_text")
    assert claim(export("--scheme int8"), modules[0])


@pytest.mark.parametrize(
    ("head", "options", "expected"),
    [
        ("ForConditionalGeneration", "--scheme int8", "none"),
        ("Model", "--rule *fc*=int8", "none"),
        ("ForConditionalGeneration", "--scheme int8 --rule *encoder.*=int8", "int8"),
        ("ForSequenceClassification", "--scheme int8", "int8"),
    ],
)
def test_the_encoder_of_a_model_that_generates_stays_in_floats_unless_named(head, options, expected):
    encoder = ["model.encoder.layers.0.fc1", "model.encoder.layers.0.mlp.experts.0.fc1"]
    decoder = ["decoder.bert.encoder.layer.0.fc1", "model.decoder.layers.0.mlp.experts.0.fc1"]
    write(encoder + decoder, is_encoder_decoder=True, architectures=[f"Bart{head}"])
    config = export(options)
    stored = hf_folders.read("out")
    for name, scheme in (dict.fromkeys(encoder, expected) | dict.fromkeys(decoder, "int8")).items():
        assert claimed_scheme(config, name) == scheme
        assert (f"{name}.weight" in stored) == (scheme == "none")


def test_a_folder_with_its_own_code_has_only_usual_names_quantized():
    write(["layers.0.q_proj", "layers.0.mixer.table"], auto_map={"AutoModel": "modeling.Model"})
    config = export("--scheme int8")
    assert claim(config, "layers.0.q_proj")
    assert not claim(config, "layers.0.mixer.table")
    assert "layers.0.mixer.table.weight" in hf_folders.read("out")


@pytest.mark.parametrize(
    ("model_type", "options", "saying"),
    [
        ("t5", "--scheme int4 --rule *.fc1.*=int8", ["fc2", "one scheme"]),
        ("modernbert", "--scheme int8 --rule *.fc1.*=fp8", ["one scheme", "--activations int8"]),
        ("nomic_bert", "--scheme fp8:block=128", ["across their blocks", "each row"]),
        ("gte", "--rule layers.0.*=fp8", ["layers.1", "some in floats"]),
        ("vit", "--scheme int8 --rule *.fc1.*=none", ["fc1", "rename", "whole layers"]),
        ("bark", "--scheme int8", ["generate()", "dequantize=True"]),
        ("step3p5_vision", "--rule vision*=fp8", ["vision_model", "only in floats"]),
        ("ibert", "--scheme fp8", ["lose their scales", ".qd"]),
    ],
)
def test_what_a_familys_loader_would_get_wrong_is_refused(model_type, options, saying):
    modules = [f"layers.{i}.{m}" for i in range(2) for m in ("fc1", "fc2")]
    write([*modules, "vision_model.layers.0.fc1"], model_type=model_type)
    refuses(f"{options} --dry-run", saying)
