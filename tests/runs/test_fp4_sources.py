"""MXFP4 and NVFP4 as checkpoints pack them, and GGUF's types of those names."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from support import catalog, fp4_files, gguf_files, hf_folders, llama_folders, qdist, safetensors_files
from support.folders import flip_bit
from support.fp4_files import LAYOUTS
from support.tensors import Tensor, gaussian, relative_error

DOWN = "model.layers.0.mlp.down_proj"
STACK = "model.layers.0.mlp.experts.gate_up_proj"


def write(layout, changes=None, **settings):
    (config, tensors, files), values = fp4_files.packed_llama(layout, llama_folders.config(1, **settings))
    tensors = {name: tensor for name, tensor in (tensors | (changes or {})).items() if tensor}
    llama_folders.write("in", config, tensors, files)
    return values


def floats_as_gguf(values, **settings):
    """What GGUF should hold, by its own names and order of rows."""
    tensors = {name: Tensor.of(array) for name, array in values.items()}
    llama_folders.write("floats", llama_folders.config(1, **settings), tensors)
    qdist.convert("floats", "floats.gguf")
    return gguf_files.values("floats.gguf")


def scaled_values(path):
    values = gguf_files.values(path)
    for name in [name for name in values if name.endswith(".scale")]:
        weight = values[name.removesuffix("scale") + "weight"]
        weight *= values.pop(name).reshape(-1, *[1] * (weight.ndim - 1))
    return values


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name)


def arrays(tensors):
    return {name: tensor.array for name, tensor in tensors.items()}


def type_for(layout):
    return "nvfp4" if layout in ("modelopt", "compressed nvfp4") else "mxfp4"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_float_folder_gets_the_values_and_nothing_else(layout):
    values = write(layout)
    report = qdist.convert("in", "out", "--to", "hf", "--scheme", "bf16", ranks=2)
    assert hf_folders.read("out") == {name: Tensor.of(array).cast("BF16") for name, array in values.items()}
    assert (qdist.column(report, "rel_error")[f"{DOWN}.weight"] > 0) == (type_for(layout) == "nvfp4")
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    assert not Path("out/hf_quant_config.json").exists()
    assert qdist.verify("out", "--against", "in")["ok"]
    shapes = qdist.column(qdist.inspect("in"), "shape")
    assert shapes == {name: list(array.shape) for name, array in values.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_plain_copy_keeps_the_packed_tensors(layout):
    write(layout)
    qdist.convert("in", "copy.qd")
    assert qdist.verify("copy.qd", "--against", "in")["ok"]
    qdist.restore("copy.qd", "back")
    assert hf_folders.read("back") == hf_folders.read("in")
    assert qdist.verify("back", "--against", "in")["ok"]


@pytest.mark.parametrize("layout", ["compressed mxfp4", "modelopt"])
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4:group=32"])
def test_they_are_quantized_anew_for_compressed_tensors(layout, scheme):
    values = write(layout)
    qdist.convert("in", "out", "--to", "hf", "--scheme", scheme)
    config = json.loads(Path("out/config.json").read_text())["quantization_config"]
    assert config["format"] in ("pack-quantized", "float-quantized")
    qdist.convert("out", "out.safetensors", "--scheme", "f32")
    decoded = safetensors_files.read("out.safetensors")
    assert decoded.keys() == values.keys()
    error = relative_error(decoded[f"{DOWN}.weight"].array, values[f"{DOWN}.weight"])
    assert 0 < error < 1.2 * catalog.QUANTIZERS[scheme]
    assert qdist.verify("out", "--against", "in")["ok"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("settings", [{}, {"model_type": "mixtral", "num_local_experts": 3}])
def test_gguf_gets_the_same_values_by_default(layout, settings):
    expected = floats_as_gguf(write(layout, **settings), **settings)
    report = qdist.convert("in", "out.gguf", ranks=2)
    assert set(qdist.column(report, "rel_error").values()) == {0}
    assert list(gguf_files.types("out.gguf").values()).count(type_for(layout)) == 7
    assert_same(scaled_values("out.gguf"), expected)
    assert qdist.verify("out.gguf", "--against", "in")["ok"]

    qdist.convert("out.gguf", "out.safetensors")
    assert_same(arrays(safetensors_files.read("out.safetensors")), expected)
    qdist.convert("out.gguf", "out.qd")
    assert qdist.verify("out.qd", "--against", "out.gguf")["ok"]
    assert_same(arrays(catalog.QD.read("out.qd")), expected)
    qdist.restore("out.qd", "back.gguf")
    assert Path("back.gguf").read_bytes() == Path("out.gguf").read_bytes()

    blocks = next(t for t in gguf.GGUFReader("out.gguf").tensors if t.name == "blk.0.attn_v.weight")
    flip_bit("out.gguf", blocks.data_offset + 5)
    qdist.refuses("verify", "out.gguf", "--against", "in", saying="v_proj")


@pytest.mark.parametrize("layout", ["compressed mxfp4", "modelopt"])
@pytest.mark.parametrize("source", ["in", "in.gguf"])
def test_a_mix_keeps_the_codes_and_a_rule_or_floats_decode_them(layout, source):
    expected = floats_as_gguf(write(layout))
    qdist.convert("in", "in.gguf")
    done = qdist.run("convert", source, "mix.gguf", "--scheme", "q4_k_m", "--rule", "*attn_k.weight=q8_0")
    assert "keep their exact values" in done.stderr
    types, values = gguf_files.types("mix.gguf"), scaled_values("mix.gguf")
    assert (types["token_embd.weight"], types["blk.0.attn_k.weight"]) == ("q4_k", "q8_0")
    assert relative_error(values["blk.0.attn_k.weight"], expected["blk.0.attn_k.weight"]) < 0.01
    for name in "blk.0.attn_v.weight", "blk.0.ffn_down.weight":
        assert types[name] == type_for(layout)
        np.testing.assert_array_equal(values[name], expected[name])
    assert qdist.verify("mix.gguf", "--against", source)["ok"]
    qdist.convert(source, "f32.gguf", "--scheme", "f32")
    assert_same(gguf_files.values("f32.gguf"), expected)


def test_nvfp4_is_decoded_where_llama_cpp_would_ignore_its_global_scale():
    bias = {f"{DOWN}.bias": gaussian(256), f"{DOWN.replace('down', 'up')}.bias": gaussian(512)}
    bias[f"{DOWN.replace('down', 'gate')}.bias"] = gaussian(512)
    values = write("modelopt", bias, mlp_bias=True)
    done = qdist.run("convert", "in", "out.gguf")
    assert "global scale" in done.stderr
    types = gguf_files.types("out.gguf")
    assert (types["blk.0.attn_v.weight"], types["blk.0.ffn_down.weight"]) == ("nvfp4", "bf16")
    assert "blk.0.ffn_down.scale" not in types
    rounded = Tensor.of(values[f"{DOWN}.weight"]).cast("BF16").array.astype(np.float32)
    np.testing.assert_array_equal(gguf_files.values("out.gguf")["blk.0.ffn_down.weight"], rounded)


def test_rows_that_are_not_whole_blocks_are_decoded():
    expected = floats_as_gguf(write("modelopt", ffn=96), ffn=96)
    qdist.convert("in", "out.gguf", "--scheme", "q8_0")
    types = gguf_files.types("out.gguf")
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("nvfp4", "q8_0")
    name = "blk.0.ffn_down.weight"
    assert relative_error(scaled_values("out.gguf")[name], expected[name]) < 0.01


def test_a_scale_that_gguf_lacks_is_not_passed_off_as_exact():
    rng = np.random.default_rng(1)
    parts, values = fp4_files.pack("modelopt", DOWN, (256, 512), rng)
    scales = parts[f"{DOWN}.weight_scale"].array.copy()
    scales[3, 1] = -scales[3, 1]
    values[3, 16:32] *= -1
    write("modelopt", parts | {f"{DOWN}.weight_scale": Tensor.of(scales)})
    report = qdist.convert("in", "out.gguf")
    error = relative_error(scaled_values("out.gguf")["blk.0.ffn_down.weight"], values)
    assert error < 0.01
    assert qdist.column(report, "rel_error")["blk.0.ffn_down.weight"] >= error


def test_a_nan_scale_never_reaches_gguf():
    write("compressed mxfp4", {f"{DOWN}.weight_scale": Tensor.of(np.full((256, 16), 255, np.uint8))})
    qdist.refuses("convert", "in", "out.gguf", saying=[f"{DOWN}.weight", "NaN"])


@pytest.mark.parametrize("extents", [(3, 96, 130), (2, 1056, 2100)])
def test_gpt_oss_experts_get_the_axes_of_the_float_checkpoint(extents):
    tensors, values = fp4_files.gpt_oss_experts(STACK, *extents, np.random.default_rng(0))
    config = b'{"quantization_config": {"quant_method": "mxfp4"}}'
    hf_folders.write("in", tensors, side_files={"config.json": config})
    qdist.convert("in", "out", "--to", "hf", "--scheme", "bf16", "--memory", "1MiB", ranks=2)
    assert hf_folders.read("out") == {STACK: Tensor.of(values).cast("BF16")}
    assert json.loads(Path("out/config.json").read_text()) == {}
    qdist.convert("in", "in.qd")
    qdist.convert("in.qd", "out.qd", "--scheme", "int8")
    assert 0 < relative_error(catalog.QD.read("out.qd")[STACK].array, values) < 0.02
    for copy in "out", "out.qd":
        assert qdist.verify(copy, "--against", "in")["ok"]


@pytest.mark.parametrize("factors", [np.float32(3e-5), np.float32([1e-5, 2e-5, 3e-5])])
def test_modelopt_packs_the_experts_of_llama4_down_their_columns(factors):
    pairs, scales, values = (
        np.ascontiguousarray(part.swapaxes(1, 2))
        for part in fp4_files.nvfp4((3, 520, 608), np.random.default_rng(0))
    )
    parts = {STACK: pairs, f"{STACK}_weight_scale": scales, f"{STACK}_weight_scale_2": np.array(factors)}
    parts[f"{STACK}_input_scale"] = np.ones((), np.float32)
    tensors = {name: Tensor.of(part) for name, part in parts.items()}
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "out.safetensors", "--scheme", "f32", "--memory", "1MiB", ranks=3)
    assert_same(
        arrays(safetensors_files.read("out.safetensors")), {STACK: values * factors.reshape(-1, 1, 1)}
    )
    qdist.verify("out.safetensors", "--against", "in.safetensors")
    qdist.convert("in.safetensors", "copy.safetensors")
    assert safetensors_files.read("copy.safetensors") == tensors


def test_a_stack_has_a_global_scale_for_each_expert():
    pairs, scales, values = fp4_files.nvfp4((3, 8, 48), np.random.default_rng(0))
    factors = np.float32([1e-3, 2e-3, 7e-4])
    parts = {STACK: pairs, f"{STACK}_weight_scale": scales, f"{STACK}_weight_scale_2": factors}
    safetensors_files.write("in.safetensors", {name: Tensor.of(part) for name, part in parts.items()})
    qdist.convert("in.safetensors", "out.safetensors", "--rule", "*=f32")
    assert_same(arrays(safetensors_files.read("out.safetensors")), {STACK: values * factors[:, None, None]})


def test_an_archive_holds_mxfp4_exactly():
    values = write("deepseek")
    report = qdist.convert("in", "out.qd", "--rule", "*_proj.weight=mxfp4")
    assert set(qdist.column(report, "rel_error").values()) == {0}
    assert_same({name: a.astype(np.float32) for name, a in arrays(catalog.QD.read("out.qd")).items()}, values)
    assert qdist.verify("out.qd", "--against", "in")["ok"]


@pytest.mark.parametrize(
    ("layout", "part", "replacement", "saying"),
    [
        ("compressed mxfp4", "weight_scale", None, "no scales"),
        ("compressed mxfp4", "weight_scale", np.zeros((256, 15), np.uint8), "one for each 32"),
        ("compressed mxfp4", "weight_scale", np.zeros((256, 16), np.float32), "are F32"),
        ("compressed mxfp4", "weight", np.zeros((256, 512), np.float32), "twice"),
        ("compressed nvfp4", "weight_global_scale", None, "no global scale"),
        ("modelopt", "weight_scale", None, "no scales"),
        ("modelopt", "weight_scale_2", None, "no global scale"),
        ("modelopt", "weight_scale_2", np.ones(2, np.float32), "one float for each matrix"),
        ("modelopt", "pre_quant_scale", np.ones(512, np.float32), "pre_quant_scale"),
        ("deepseek", "scale", np.zeros((16, 256), np.uint8), "one for each 32"),
    ],
)
def test_a_damaged_layout_is_refused_but_copied(layout, part, replacement, saying):
    write(layout, {f"{DOWN}.{part}": None if replacement is None else Tensor.of(replacement)})
    for output in ["out.gguf"], ["out", "--to", "hf", "--scheme", "bf16"]:
        qdist.refuses("convert", "in", *output, saying=[f"{DOWN}.weight", saying])
    qdist.inspect("in")
    qdist.convert("in", "copy", "--to", "hf")
    assert hf_folders.read("copy") == hf_folders.read("in")


@pytest.mark.parametrize(("scheme", "most_error"), [("mxfp4", 0.12), ("nvfp4", 0.11)])
def test_floats_are_rounded_to_the_nearest_level(scheme, most_error):
    weights = llama_folders.write("in", llama_folders.config(1))[f"{DOWN}.weight"].array.astype(np.float32)
    report = qdist.convert("in", "out.gguf", "--scheme", scheme)
    assert gguf_files.types("out.gguf")["blk.0.ffn_down.weight"] == scheme
    error = relative_error(gguf_files.values("out.gguf")["blk.0.ffn_down.weight"], weights)
    assert qdist.column(report, "rel_error")["blk.0.ffn_down.weight"] == pytest.approx(error, rel=1e-4)
    assert error < most_error
    assert qdist.verify("out.gguf", "--against", "in")["ok"]
