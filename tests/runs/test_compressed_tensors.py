"""What goes into a compressed-tensors folder, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import compressed_configs, hf_folders, llama_folders, qdist, safetensors_files
from support.folders import snapshot
from support.qdist import WRONG_USAGE
from support.tensors import Tensor, gaussian

SPARSE = llama_folders.config(ffn=256, model_type="qwen3_moe", num_local_experts=3)
SCHEMES = ["int8", "int8:group=32", "int4", "int4:group=32:asym", "fp8", "fp8:block=128"]


def export(source, output, *options, **settings):
    return qdist.convert(source, output, "--to", "hf", *options, **settings)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_archives_codes_are_exported_as_they_are_and_read_back(scheme):
    llama_folders.write("model")
    direct = export("model", "direct", "--scheme", scheme, "--memory", "300KiB", ranks=3)
    qdist.convert(
        "model", "model.qd", "--scheme", scheme, "--rule", "lm_head*=none", "--rule", "*embed*=none"
    )
    assert export("model.qd", "exported")["notes"] == []
    assert snapshot("exported") == {
        path.replace("direct", "exported"): value for path, value in snapshot("direct").items()
    }
    measured = qdist.column(qdist.verify("direct", "--against", "model"), "rel_error")
    assert {name: measured[name] for name in qdist.column(direct, "name")} == pytest.approx(
        qdist.column(direct, "rel_error"), rel=1e-3
    )
    qdist.restore("model.qd", "restored")
    export("direct", "decoded", "--scheme", "bf16")
    assert hf_folders.read("decoded") == hf_folders.read("restored")
    assert Path("decoded/config.json").read_bytes() == Path("model/config.json").read_bytes()


def test_zero_points_of_many_slices_are_packed_whole():
    tensors = {"layers.0.a.weight": gaussian(1003, 4100), "layers.0.b.weight": gaussian(21, 90000)}
    llama_folders.write("model", weights=tensors)
    qdist.convert("model", "model.qd", "--scheme", "int4:group=20:asym")
    qdist.restore("model.qd", "expected.safetensors")
    for source, options in ("model", ["--scheme", "int4:group=20:asym"]), ("model.qd", []):
        export(source, "out", "--force", *options, ranks=3)
        qdist.convert("out", "decoded.safetensors", "--scheme", "bf16", "--force")
        assert safetensors_files.read("decoded.safetensors") == safetensors_files.read("expected.safetensors")


def test_a_folder_is_copied_as_it_is_unless_values_are_needed():
    llama_folders.write("model")
    export("model", "packed", "--scheme", "int8", "--activations", "int8")
    qdist.convert("packed", "kept.qd")
    qdist.verify("kept.qd", "--against", "packed")
    qdist.restore("kept.qd", "back")
    assert hf_folders.read("back") == hf_folders.read("packed")
    assert set(qdist.column(qdist.inspect("packed"), "scheme").values()) == {"none", "int8"}
    export("kept.qd", "mixed", "--rule", "*down_proj*=int4")
    groups = config_of("mixed")["config_groups"].values()
    assert [(group["format"], bool(group["input_activations"])) for group in groups] == [
        ("int-quantized", True),
        ("pack-quantized", False),
    ]
    assert "second time" in str(qdist.convert("packed", "out.gguf", "--scheme", "q4_k")["notes"])


def test_only_the_layers_linear_modules_are_quantized_and_the_rest_are_ignored():
    extras = {"visual.blocks.0.qkv.weight": gaussian(128, 128), "words.weight": gaussian(96, 256)}
    tensors = llama_folders.tensors(SPARSE) | extras
    llama_folders.write("model", SPARSE, llama_folders.fuse_experts(tensors))
    report = export(
        "model", "out", "--scheme", "int4", "--rule", "*.1.self_attn.o_proj*=none", "--rule", "lm_head*=int8"
    )
    stored = hf_folders.read("out")
    floats = {
        name.removesuffix(".weight")
        for name, tensor in stored.items()
        if name.endswith(".weight") and len(tensor.shape) == 2
    }
    routers = {"model.layers.0.mlp.gate", "model.layers.1.mlp.gate"}
    assert floats == routers | {
        "lm_head",
        "model.embed_tokens",
        "words",
        "visual.blocks.0.qkv",
        "model.layers.1.self_attn.o_proj",
    }
    assert all(compressed_configs.claim(config_of("out"), name) is None for name in floats)
    assert "despite a --rule" in str(report["notes"])
    llama_folders.write("split", SPARSE, tensors)
    export("split", "same", "--scheme", "int4", "--rule", "*.1.self_attn.o_proj*=none")
    assert hf_folders.read("same") == stored


def test_experts_that_only_vllm_loads_are_reported():
    llama_folders.write("model", SPARSE)
    assert "--rule '*.experts.*=fp8'" in str(
        export("model", "out", "--scheme", "fp8:block=128", "--activations", "fp8", "--dry-run")["notes"][0]
    )


def test_conv1d_stays_in_floats():
    llama_folders.write(
        "model", weights={"h.0.attn.c_attn.weight": gaussian(128, 384), "wte.weight": gaussian(96, 128)}
    )
    assert "nothing is quantized" in str(export("model", "out", "--scheme", "int8")["notes"])
    assert hf_folders.read("out") == hf_folders.read("model")


def test_codes_that_runtimes_cannot_load_are_exported_as_floats():
    llama_folders.write("model")
    qdist.convert(
        "model",
        "model.qd",
        "--scheme",
        "int4",
        "--rule",
        "*0.self_attn.k*=int8",
        "--rule",
        "*1.mlp.down*=int4:group=100",
    )
    assert "decoded to floats" in str(export("model.qd", "out")["notes"])
    qdist.restore("model.qd", "restored")
    stored, restored = hf_folders.read("out"), hf_folders.read("restored")
    for name in "0.self_attn.q_proj", "0.self_attn.k_proj", "1.mlp.down_proj":
        assert stored[f"model.layers.{name}.weight"] == restored[f"model.layers.{name}.weight"]
    assert "model.layers.1.self_attn.k_proj.weight_packed" in stored


def test_deepseeks_fp8_becomes_blocks_without_a_second_rounding():
    name, codes = (
        "layers.0.o_proj.weight",
        Tensor.of(gaussian(256, 128, dtype="F32").array * 1000).cast("F8_E4M3"),
    )
    scales = Tensor.of(np.float32([[0.3], [0.7]]))
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    llama_folders.write("model", settings, {name: codes, f"{name}_scale_inv": scales})
    export("model", "out", "--scheme", "fp8:block=128")
    assert hf_folders.read("out") == {name: codes, f"{name}_scale": scales}
    assert config_of("out")["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ("--scheme int4", ["down_proj", "192 columns", "int4:group=64", "int4:group=32"]),
        ("--scheme fp8:block=128", ["192", "fp8:block=64"]),
        ("--scheme int8:axis=0", ["axis=0"]),
        ("--scheme fp8:group=64", ["vLLM", "fp8"]),
        ("--scheme int8:group=64 --activations int8", ["--activations", "each row"]),
        ("--scheme int8 --activations fp8", ["--scheme fp8"]),
        ("--scheme int4:group=64:asym", ["experts", "symmetric"]),
        ("--scheme int8 --rule *v_proj*=fp8", ["v_proj", "q_proj", "as one"]),
        ("--scheme int8 --rule *experts.2.*=none", ["experts.2", "as one"]),
        ("--scheme int4,int8 --max-error 0.05", ["--max-error", "--rule"]),
        ("--scheme int8 --rule *o_proj*=q4_k", ["q4_k", ".qd"]),
    ],
)
def test_what_a_runtime_would_reject_or_misread_is_refused(options, saying):
    llama_folders.write("model", SPARSE | {"intermediate_size": 192})
    qdist.refuses(
        "convert", "model", "out", "--to", "hf", *options.split(), saying=saying, status=WRONG_USAGE
    )


def test_activations_go_with_the_sources_codes_and_inspect_shows_what_is_stored():
    llama_folders.write("model")
    export("model", "w8a8", "--scheme", "int8", "--activations", "INT8")
    export("w8a8", "w8a16", "--scheme", "int8:group=64")
    assert config_of("w8a16")["config_groups"]["group_0"]["input_activations"] is None
    report = qdist.inspect("w8a8")
    assert {"name": "config.json", "bytes": Path("w8a8/config.json").stat().st_size} in report["files"]
    assert {(t["scheme"], t["rel_error"]) for t in report["tensors"]} == {("none", 0), ("int8", None)}


def test_other_tools_packed_weights_are_refused():
    packed = {
        "layers.0.a.qweight": Tensor.of(np.zeros((16, 128), np.int32)),
        "layers.0.b.weight": gaussian(128, 128),
    }
    llama_folders.write("model", weights=packed)
    qdist.refuses(
        "convert", "model", "out", "--to", "hf", "--scheme", "int8", saying=["a.qweight", "float model"]
    )
