"""FP8 weights whose scales are tensors of their own."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import catalog, gguf_files, hf_folders, llama_folders, qdist, safetensors_files, torch_files
from support.folders import flip_bit, snapshot
from support.tensors import NUMPY_TYPES, Tensor, gaussian, relative_error

ROWS, COLS = 576, 300
CODES = Tensor.of((gaussian(ROWS, COLS, dtype="F32").array * 4000).astype(NUMPY_TYPES["F8_E4M3"]))


def scales_of(*shape, dtype="F32"):
    return Tensor.of(np.abs(gaussian(*shape, dtype="F32").array) + np.float32(0.001)).cast(dtype)


def dequantized(scales, block):
    grid = scales.array.astype(np.float32).reshape(-(-ROWS // block[0]), -1)
    return CODES.array.astype(np.float32) * grid.repeat(block[0], 0).repeat(block[1], 1)[:ROWS, :COLS]


def write_folder(scales, block=None, name="weight_scale_inv"):
    quantization = {"quant_method": "fp8", "weight_block_size": block}
    config = f'{{\n "a": 1e30,\n "quantization_config": {json.dumps(quantization)},\n "z": Infinity\n}}'
    tensors = {"proj.weight": CODES, "norm.weight": gaussian(COLS), f"proj.{name}": scales}
    hf_folders.write("in", tensors, n_shards=3, side_files={"config.json": config.encode()})


@pytest.mark.parametrize(
    ("scales", "configured", "block", "name"),
    [
        (scales_of(5, 3), [128, 128], (128, 128), "weight_scale_inv"),
        (scales_of(9, 5), [64, 64], (64, 64), "weight_scale_inv"),
        (scales_of(5, 3, dtype="BF16"), None, (128, 128), "weight_scale"),
        (scales_of(ROWS, 1, dtype="BF16"), None, (1, COLS), "weight_scale"),
        (scales_of(), None, (ROWS, COLS), "weight_scale"),
        (scales_of(), None, (ROWS, COLS), "qscale_weight"),
        (scales_of(9, 3), [64, 128], (64, 128), "weight_scale_inv"),
    ],
)
def test_any_other_scheme_applies_the_scales(scales, configured, block, name):
    write_folder(scales, configured, name)
    expected = dequantized(scales, block)
    report = qdist.convert("in", "out", "--to", "hf", "--scheme", "bf16", ranks=3)
    rounded = Tensor.of(expected).cast("BF16")
    assert hf_folders.read("out") == {"proj.weight": rounded, "norm.weight": gaussian(COLS)}
    assert Path("out/config.json").read_text() == '{\n "a": 1e30,\n "z": Infinity\n}'
    if scales.dtype == "F32":
        error = qdist.column(report, "rel_error")["proj.weight"]
        assert error == pytest.approx(relative_error(rounded.array, expected), rel=1e-3)

    qdist.convert("in", "out.qd", "--scheme", "int8:group=32")
    assert 0 < relative_error(catalog.QD.read("out.qd")["proj.weight"].array, expected) < 0.0095
    assert qdist.verify("out.qd", "--against", "in")["ok"]


def test_none_keeps_both_tensors_and_the_config():
    write_folder(scales_of(5, 3), [128, 128])
    qdist.convert("in", "out.qd")
    qdist.restore("out.qd", "back")
    assert hf_folders.read("back") == hf_folders.read("in")
    assert snapshot("back/config.json") == snapshot("in/config.json")


def test_an_archive_of_them_is_checked_while_its_scales_are_applied():
    scales = scales_of(5, 3)
    write_folder(scales, [128, 128])
    qdist.convert("in", "out.qd")
    qdist.restore("out.qd", "out.safetensors", "--dtype", "f32")
    assert safetensors_files.read("out.safetensors")["proj.weight"] == Tensor.of(
        dequantized(scales, (128, 128))
    )
    flip_bit("out.qd", Path("out.qd").read_bytes().index(scales.data))
    qdist.refuses(
        "convert", "out.qd", "again.qd", "--scheme", "int4", saying=["weight_scale_inv", "checksum"]
    )


def test_scales_are_never_quantized_as_weights():
    write_folder(scales_of(ROWS, COLS // 30), [1, 30])
    report = qdist.convert("in", "out.qd", "--rule", "proj.weight=none", "--rule", "proj.*=int8")
    assert set(qdist.column(report, "scheme").values()) == {"none"}
    assert qdist.column(report, "reason") == {"proj.weight_scale_inv": "scale"}


def test_scales_that_fit_no_block_are_refused():
    write_folder(scales_of(9, 5), [128, 128])
    qdist.refuses("convert", "in", "out.qd", "--scheme", "int8", saying=["proj.weight", "weight_block_size"])


@pytest.mark.parametrize(
    ("configured", "block"),
    [([128, 128], (128, 128)), ([1, 30], (1, 30)), (None, (1, 32)), (None, (ROWS, COLS))],
)
@pytest.mark.parametrize("dtype", ["F8_E8M0", "U8"])
def test_scales_may_be_bare_exponents(configured, block, dtype):
    shape = -(-ROWS // block[0]), -(-COLS // block[1])
    exponents = np.random.default_rng(0).integers(100, 140, shape, np.uint8)
    exponents.flat[1:2] = 0
    scales = Tensor.of(exponents.view(NUMPY_TYPES[dtype]))
    write_folder(scales, configured, "scale")
    expected = Tensor.of(dequantized(Tensor.of(np.ldexp(1.0, exponents.astype(int) - 127)), block))
    qdist.convert("in", "in.qd")
    for source in "in", "in.qd":
        qdist.convert(source, "out.safetensors", "--scheme", "f32", "--force", "--memory", "1MiB", ranks=2)
        decoded = safetensors_files.read("out.safetensors")
        assert (decoded["proj.weight"], "proj.scale" in decoded) == (expected, False)


def test_a_config_in_the_text_section_counts_and_goes():
    scales = scales_of(9, 5)
    write_folder(scales)
    text = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}, "a": 1}
    Path("in/config.json").write_text(json.dumps({"text_config": text}))
    Path("in/hf_quant_config.json").write_text("{}")
    qdist.convert("in", "out", "--to", "hf", "--scheme", "bf16")
    assert hf_folders.read("out")["proj.weight"] == Tensor.of(dequantized(scales, (64, 64))).cast("BF16")
    assert json.loads(Path("out/config.json").read_text()) == {"text_config": {"a": 1}}
    assert not Path("out/hf_quant_config.json").exists()


@pytest.mark.parametrize("output", [["out.qd"], ["out", "--to", "hf"]])
def test_a_config_cannot_describe_weights_that_are_partly_decoded(output):
    tensors = {f"{m}.{name}": t for m in "ab" for name, t in [("weight", CODES), ("scale", scales_of(5, 3))]}
    config = b'{"quantization_config": {"quant_method": "fp8"}}'
    hf_folders.write("in", tensors, side_files={"config.json": config})
    qdist.refuses("convert", "in", *output, "--rule", "a.weight=bf16", saying="1 of its 2", status=2)
    qdist.convert("in", "out.safetensors", "--rule", "a.weight=bf16")
    assert set(safetensors_files.read("out.safetensors")) == {"a.weight", "b.weight", "b.scale"}
    assert qdist.verify("out.safetensors", "--against", "in")["ok"]
    qdist.convert("in", "renamed.safetensors", "--rule", "a.weight=bf16", "--rename", "^=model.")
    assert qdist.verify("renamed.safetensors", "--against", "in", "--rename", "^=model.")["ok"]


@pytest.mark.parametrize(
    ("width", "suffix", "shape", "block"),
    [
        (128, "_scale_inv", (3, 2, 2), (128, 128)),
        (200, "_scale_inv", (3, 4, 2), (128, 128)),
        (200, "_scale", (3, 400, 1), (1, 256)),
        (200, "_scale_inv", (3, 1, 1), (400, 256)),
        (200, "_weight_scale", (3,), (400, 256)),
        (200, "_weight_scale", (), (400, 256)),
    ],
)
def test_fused_experts_are_joined_with_their_scales_and_then_split(width, suffix, shape, block):
    settings = llama_folders.config(1, ffn=width, model_type="mixtral", num_local_experts=3)
    tensors = llama_folders.fuse_experts(llama_folders.tensors(settings))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    tensors[name] = Tensor.of(tensors[name].array.astype(NUMPY_TYPES["F8_E4M3"]))
    tensors[name + suffix] = scales = scales_of(*shape)
    tensors[f"{name}_activation_scale"] = scales_of(3)
    llama_folders.write("in", settings | {"quantization_config": {"quant_method": "fp8"}}, tensors)
    qdist.convert("in", "out.gguf", "--scheme", "f32")
    grid = scales.array.reshape(shape + (1,) * (3 - len(shape)))
    values = (
        tensors[name].array.astype(np.float32) * grid.repeat(block[0], 1).repeat(block[1], 2)[:, : 2 * width]
    )
    np.testing.assert_array_equal(
        gguf_files.values("out.gguf")["blk.0.ffn_up_exps.weight"], values[:, width:]
    )
    assert qdist.verify("out.gguf", "--against", "in")["ok"]


@pytest.mark.parametrize(
    ("method", "shape"), [("fbgemm_fp8", (3, 1, 64)), ("fbgemm_fp8", (3, 64, 1)), ("fp8", (3, 1, 64))]
)
def test_experts_that_are_inputs_by_outputs_have_a_scale_for_each_column(method, shape):
    codes, scales = Tensor.of(CODES.array[:192, :64].reshape(3, 64, 64)), scales_of(*shape)
    config = json.dumps({"quantization_config": {"quant_method": method}}).encode()
    tensors = {"experts.down_proj": codes, "experts.down_proj_scale": scales}
    hf_folders.write("in", tensors, side_files={"config.json": config})
    qdist.convert("in", "out.safetensors", "--rule", "*=f32")
    values = codes.array.astype(np.float32) * scales.array.reshape(3, 1, 64)
    assert safetensors_files.read("out.safetensors") == {"experts.down_proj": Tensor.of(values)}


@pytest.mark.parametrize("output", ["out.qd", "out.safetensors"])
def test_tied_codes_stay_tied_only_under_the_same_scales(output):
    first, second = scales_of(5, 3), Tensor.of(2 * scales_of(5, 3).array)
    codes = torch_files.view(torch_files.storage("0", ROWS * COLS, "F8_E4M3"), CODES.shape, dtype="F8_E4M3")
    root = {f"{module}.weight": codes for module in ("owner", "same", "other", "bare")}
    for module, key in {"owner": "1", "same": "1", "other": "2"}.items():
        root[f"{module}.weight_scale_inv"] = torch_files.view(torch_files.storage(key, 15), (5, 3))
    torch_files.write_zip("in.pt", root, {"0": CODES.data, "1": first.data, "2": second.data})
    report = qdist.convert("in.pt", output, "--scheme", "f32")
    if output == "out.qd":
        assert qdist.column(report, "tied_to") == dict.fromkeys(
            ["same.weight", "bare.weight"], "owner.weight"
        )
        qdist.convert(output, "out.safetensors")
    values = safetensors_files.read("out.safetensors")
    for module, scales in {"owner": first, "same": first, "other": second, "bare": first}.items():
        np.testing.assert_array_equal(values[f"{module}.weight"].array, dequantized(scales, (128, 128)))
