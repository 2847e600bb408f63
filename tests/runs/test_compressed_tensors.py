"""What goes into a compressed-tensors folder, and what is refused."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

from support import compressed_configs, faults, fp4_files, hf_folders, llama_folders, qdist, safetensors_files
from support.folders import snapshot
from support.qdist import WRONG_USAGE
from support.tensors import Tensor, gaussian, relative_error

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
        ("--scheme nvfp4", ["experts", "global scales", "--runtime vllm", "=mxfp4"]),
        ("--scheme mxfp4 --rule *v_proj*=nvfp4", ["v_proj", "q_proj", "as one"]),
        ("--scheme mxfp4 --activations fp8", ["--scheme fp8"]),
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


FP4_ERRORS = {"nvfp4": 0.085, "mxfp4": 0.116}
Q, K, V, OUTPUT = (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkvo")


def fp4_values(stored, name):
    pairs, scales = stored[f"{name}_packed"].array, stored[f"{name}_scale"].array
    levels = fp4_files.LEVELS[np.stack([pairs & 15, pairs >> 4], -1)].reshape(len(pairs), -1)
    if scales.dtype == np.uint8:
        return np.ldexp(levels, scales.repeat(32, 1).astype(int) - 127)
    return levels * scales.astype(np.float32).repeat(16, 1) / global_scale(stored, name)


def global_scale(stored, name):
    (value,) = stored[f"{name}_global_scale"].array
    return value


def times(tensor, factor):
    return Tensor.of(tensor.array.astype(np.float32) * np.float32(factor)).cast(tensor.dtype)


@pytest.mark.parametrize("scheme", FP4_ERRORS)
def test_fp4_has_the_same_bytes_on_any_ranks_and_is_read_back(scheme):
    shapes = {Q: (2100, 1056), K: (8, 1056), OUTPUT: (3, 40000)}
    tensors = llama_folders.write("model", weights={name: gaussian(*shape) for name, shape in shapes.items()})
    planned = export("model", "out", "--scheme", scheme, "--dry-run")
    report = export("model", "out", "--scheme", scheme)
    assert planned["output_bytes"] == report["output_bytes"]
    export("model", "shared", "--scheme", scheme, "--memory", "300KiB", ranks=3)
    stored = hf_folders.read("out")
    assert hf_folders.read("shared") == stored
    assert config_of("out")["format"] == f"{scheme}-pack-quantized"
    measured = qdist.column(qdist.verify("out", "--against", "model", ranks=2), "rel_error")
    export("out", "decoded", "--scheme", "bf16")
    for name, decoded in hf_folders.read("decoded").items():
        np.testing.assert_array_equal(decoded.array.astype(np.float32), fp4_values(stored, name))
        error = relative_error(fp4_values(stored, name), tensors[name].array)
        assert error < FP4_ERRORS[scheme]
        assert [qdist.column(report, "rel_error")[name], measured[name]] == pytest.approx(
            [error] * 2, rel=1e-3
        )


def test_fused_modules_share_a_global_scale_that_suits_the_largest():
    tensors = llama_folders.tensors(SPARSE)
    gate, up = (f"model.layers.0.mlp.experts.1.{kind}_proj.weight" for kind in ("gate", "up"))
    latent = [f"model.layers.2.self_attn.{kind}.weight" for kind in ("q_a_proj", "kv_a_proj_with_mqa")]
    tensors |= {name: gaussian(64, 256) for name in latent}
    tensors |= {name: times(tensors[name], 50) for name in (K, up, latent[1])}
    llama_folders.write("model", SPARSE, tensors)
    report = export("model", "out", "--scheme", "nvfp4", "--runtime", "vllm", ranks=2)
    assert "only vLLM" in report["notes"][0]
    assert max(qdist.column(report, "rel_error").values()) < FP4_ERRORS["nvfp4"]
    stored = hf_folders.read("out")
    for members in [Q, K, V], [gate, up], latent, [OUTPUT], [gate.replace("experts.1", "experts.2")]:
        (shared,) = {global_scale(stored, name) for name in members}
        assert 896 < shared * max(float(abs(tensors[name].array).max()) for name in members) <= 1792
    assert compressed_configs.claim(config_of("out"), gate)["input_activations"] is None
    qdist.verify("out", "--against", "model")


@pytest.mark.parametrize("scheme", FP4_ERRORS)
def test_fp4_takes_zeros_and_extremes_and_refuses_what_is_not_finite(scheme):
    factors = {"zeros": 0, "tiny": 1e-30, "huge": 1e37}
    tensors = {f"layers.{i}.a.weight": times(gaussian(64, 64), f) for i, f in enumerate(factors.values())}
    llama_folders.write("model", weights=tensors)
    export("model", "out", "--scheme", scheme)
    qdist.verify("out", "--against", "model")
    for name, tensor in tensors.items():
        values, expected = fp4_values(hf_folders.read("out"), name), tensor.array.astype(np.float64)
        assert np.linalg.norm(values - expected) <= 1.05 * FP4_ERRORS[scheme] * np.linalg.norm(expected)
    for value, saying in (np.nan, "NaN"), (-np.inf, "infinity"):
        llama_folders.write(
            saying, weights={Q: gaussian(64, 64), K: gaussian(64, 64).with_value((5, 7), value)}
        )
        arguments = ["convert", saying, "bad", "--to", "hf", "--scheme", scheme]
        qdist.refuses(*arguments, saying=[K, saying, "row 5"])


@pytest.mark.parametrize(
    ("scheme", "width", "saying"), [("mxfp4", 48, "use nvfp4 or int8"), ("nvfp4", 40, "use int8")]
)
def test_fp4_needs_whole_groups(scheme, width, saying):
    llama_folders.write("model", weights={Q: gaussian(64, 64), OUTPUT: gaussian(64, width)})
    arguments = ["convert", "model", "out", "--to", "hf", "--scheme", scheme]
    qdist.refuses(*arguments, saying=[OUTPUT, f"{width} columns", saying], status=WRONG_USAGE)
    report = qdist.convert(*arguments[1:], "--rule", "*o_proj*=int8")
    assert qdist.column(report, "scheme") == {Q: scheme, OUTPUT: "int8"}


@pytest.mark.parametrize("scheme", FP4_ERRORS)
def test_verify_notices_other_weights_and_damaged_fp4_scales(scheme):
    tensors = llama_folders.write("model", llama_folders.config(1))
    export("model", "out", "--scheme", scheme)
    tuned = Tensor.of(tensors[K].array + gaussian(*tensors[K].shape, seed=1).array / 30).cast("BF16")
    llama_folders.write("tuned", llama_folders.config(1), tensors | {K: tuned})
    qdist.refuses("verify", "out", "--against", "tuned", saying=K)
    stored, settings = hf_folders.read("out"), json.loads(Path("out/config.json").read_text())
    damages = [{f"{K}_scale": stored[f"{K}_scale"].with_value((3, 2), 1)}]
    if scheme == "nvfp4":
        damages += [{f"{K}_global_scale": times(stored[f"{K}_global_scale"], f)} for f in (1.2, 1e9, 1e-9)]
    for number, damage in enumerate(damages):
        llama_folders.write(f"damaged{number}", settings, stored | damage)
        qdist.refuses("verify", f"damaged{number}", "--against", "model", saying=K)


@pytest.mark.parametrize("share", [0.25, 0.75], ids=["in the survey", "in the stream"])
def test_nvfp4_resumes(share):
    llama_folders.write("model", weights={name: gaussian(4096, 2048, seed=name) for name in (Q, K, V)})
    command = ["convert", "model", "out", "--to", "hf", "--scheme", "nvfp4"]
    n_reads = faults.count_calls(".safetensors", *command)["pread", 0]
    Path("out").rename("whole")
    stop = faults.Fault("pread", ".safetensors", first=int(share * n_reads), signal=signal.SIGUSR1)
    assert faults.run(stop, *command).result.status == qdist.STOPPED
    report = qdist.convert(*command[1:], "--resume", ranks=2)
    assert (report["resumed_slices"] > 0) == (share > 0.5)
    assert hf_folders.read("out") == hf_folders.read("whole")
    assert qdist.convert(*command[1:], "--resume")["was_complete"]


def write_fp4_source(layout, changes=None):
    """Its modules of one parent have the global scale of the first."""
    (settings, tensors, side_files), _ = fp4_files.packed_llama(layout, llama_folders.config(1))
    firsts = {}
    for name in [name for name in tensors if name.endswith(("weight_global_scale", "weight_scale_2"))]:
        tensors[name] = firsts.setdefault(name.rsplit(".", 2)[0], tensors[name])
    llama_folders.write("model", settings, tensors | (changes or {}), side_files)
    return "nvfp4" if firsts else "mxfp4"


@pytest.mark.parametrize(
    ("layout", "way"),
    [
        *((layout, "model") for layout in fp4_files.LAYOUTS),
        ("deepseek", "model.gguf"),
        ("modelopt", "model.gguf"),
        ("compressed nvfp4", "model.qd"),
    ],
)
def test_a_sources_fp4_codes_are_kept(layout, way):
    scheme = write_fp4_source(layout)
    if way != "model":
        qdist.convert("model", way)
    report = export(way, "out", "--scheme", scheme, "--memory", "300KiB")
    assert "second time" not in str(report["notes"])
    source, stored = hf_folders.read("model"), hf_folders.read("out")
    export("model", "floats", "--scheme", "f32")
    for name, tensor in hf_folders.read("floats").items():
        if name.endswith("_proj.weight"):
            assert stored[f"{name}_packed"].data == (source.get(f"{name}_packed") or source[name]).data
            np.testing.assert_allclose(fp4_values(stored, name), tensor.array, rtol=3e-7)
    assert not any("input" in name for name in stored if "_proj" in name)
    qdist.verify("out", "--against", "model")


@pytest.mark.parametrize("scheme", FP4_ERRORS)
def test_an_archives_fp4_values_are_kept(scheme):
    llama_folders.write("model", weights={Q: gaussian(256, 256), K: times(gaussian(256, 256), 70)})
    qdist.convert("model", "model.qd", "--scheme", scheme)
    qdist.restore("model.qd", "restored")
    report = export("model.qd", "out", "--scheme", scheme)
    assert set(qdist.column(report, "rel_error").values()) == {0}
    for name, tensor in hf_folders.read("restored").items():
        np.testing.assert_array_equal(fp4_values(hf_folders.read("out"), name), tensor.cast("F32").array)


def test_a_global_scale_keeps_its_last_bit():
    divisor = next(x for x in np.float32(range(30000, 31000)) if 1 / (1 / x) != x)
    write_fp4_source("compressed nvfp4", {f"{OUTPUT}_global_scale": Tensor.of(np.float32([divisor]))})
    export("model", "out", "--scheme", "nvfp4")
    assert global_scale(hf_folders.read("out"), OUTPUT) == divisor


def test_llama_4s_experts_keep_the_codes_that_modelopt_packs_down_their_columns():
    tensors, expected, random = {}, {}, np.random.default_rng(0)
    factors, experts = np.float32([2**-15, 2**-17]), "model.layers.0.feed_forward.experts"
    for stack, shape in {"gate_up_proj": (2, 96, 64), "down_proj": (2, 64, 48)}.items():
        pairs, scales, values = fp4_files.nvfp4(shape, random)
        parts = {"": pairs.swapaxes(1, 2), "_weight_scale": scales.swapaxes(1, 2), "_weight_scale_2": factors}
        tensors |= {f"{experts}.{stack}{end}": Tensor.of(part.copy()) for end, part in parts.items()}
        expected[stack] = values[1] * factors[1]
    llama_folders.write("model", {"model_type": "llama4_text"}, tensors)
    export("model", "out", "--scheme", "nvfp4")
    gate, up, down = (
        fp4_values(hf_folders.read("out"), f"{experts}.1.{kind}_proj.weight")
        for kind in ("gate", "up", "down")
    )
    np.testing.assert_equal({"gate_up_proj": np.concatenate([gate, up]), "down_proj": down}, expected)
    qdist.verify("out", "--against", "model")


@pytest.mark.parametrize(
    ("layout", "part", "value", "saying", "status"),
    [
        ("modelopt", "_scale_2", 0.5, ["_proj", "one global scale", "--scheme bf16"], WRONG_USAGE),
        ("compressed nvfp4", "_global_scale", 0, [K, "not positive"], qdist.FAILED),
        ("compressed nvfp4", "_scale", np.nan, [K, "NaN"], qdist.FAILED),
        ("compressed mxfp4", "_scale", 255, [K, "NaN"], qdist.FAILED),
    ],
)
def test_fp4_codes_that_cannot_be_kept_are_refused(layout, part, value, saying, status):
    (_, tensors, _), _ = fp4_files.packed_llama(layout, llama_folders.config(1))
    scheme = write_fp4_source(layout, {K + part: Tensor.of(np.full_like(tensors[K + part].array, value))})
    qdist.refuses("convert", "model", "out", "--to", "hf", "--scheme", scheme, saying=saying, status=status)
