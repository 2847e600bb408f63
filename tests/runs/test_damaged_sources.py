"""Quantized sources whose parts are unsound or unusual, and would decode to plausible but wrong values."""

from pathlib import Path

import numpy as np
import pytest

from support import fp4_files, hf_folders, integer_folders, llama_folders, qdist
from support.integer_folders import GPTQ
from support.tensors import NUMPY_TYPES, Tensor, gaussian

DOWN = "model.layers.0.mlp.down_proj"
ORDERED = GPTQ | {"desc_act": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SCALES = np.float32(2.0 ** -np.arange(8).reshape(2, 4))


def refuses(scheme, saying, **how):
    qdist.refuses("convert", "in", "out", "--to", "hf", "--scheme", scheme, saying=[DOWN, *saying], **how)


def write_compressed(scheme, part, change):
    llama_folders.write("floats", llama_folders.config(1))
    qdist.convert("floats", "sound", "--to", "hf", "--scheme", scheme)
    tensors = hf_folders.read("sound")
    changed = change(tensors.pop(f"{DOWN}.{part}"))
    tensors |= {f"{DOWN}.{part}": changed} if changed else {}
    hf_folders.write("in", tensors, 1, {"config.json": Path("sound/config.json").read_bytes()})


def write_fp8(code_type="F8_E4M3", **parts):
    """Gives the values of the codes."""
    settings = llama_folders.config(1, quantization_config=FP8)
    codes = gaussian(256, 512).cast("F8_E4M3").cast(code_type)
    tensors = {f"{DOWN}.{name}": Tensor.of(part) for name, part in parts.items()}
    llama_folders.write("in", settings, llama_folders.tensors(settings) | {f"{DOWN}.weight": codes} | tensors)
    return codes.array.astype(np.float32)


@pytest.mark.parametrize(("scheme", "value", "ranks"), [("bf16", np.nan, 3), ("int4:group=32", np.inf, None)])
def test_a_bad_scale_is_neither_decoded_nor_repacked(scheme, value, ranks):
    write_compressed("int4:group=32", "weight_scale", lambda scales: scales.with_value((255, 15), value))
    refuses(scheme, ["NaN or infinite"], ranks=ranks)


def test_a_nan_exponent_of_fp8_blocks_is_refused():
    write_fp8(weight_scale_inv=np.where(SCALES < 0.01, np.nan, SCALES).astype(NUMPY_TYPES["F8_E8M0"]))
    refuses("bf16", ["NaN or infinite"])


@pytest.mark.parametrize(
    ("layout", "part", "value"),
    [
        ("compressed mxfp4", "weight_scale", 255),
        ("modelopt", "weight_scale", np.nan),
        ("compressed nvfp4", "weight_global_scale", 0),
    ],
)
def test_a_bad_scale_of_fp4_is_refused(layout, part, value):
    (settings, tensors, files), _ = fp4_files.packed_llama(layout, llama_folders.config(1))
    tensors[f"{DOWN}.{part}"] = tensors[f"{DOWN}.{part}"].with_value(0, value)
    llama_folders.write("in", settings, tensors, files)
    refuses("bf16", ["NaN or infinite"])


def test_a_nan_scale_of_groups_out_of_order_is_refused():
    def spoil(tensors):
        tensors[f"{DOWN}.scales"] = tensors[f"{DOWN}.scales"].with_value((7, 255), np.nan)

    integer_folders.llama("in", ORDERED, spoil)
    refuses("f32", ["NaN or infinite"])


def test_desc_act_needs_its_g_idx():
    integer_folders.llama("in", ORDERED, lambda tensors: tensors.pop(f"{DOWN}.g_idx"))
    refuses("f32", ["lacks its g_idx"])


@pytest.mark.parametrize(
    ("part", "change", "saying"),
    [
        ("weight_scale", lambda _: None, "lacks its weight_scale"),
        ("weight_scale", lambda part: Tensor.of(part.array.T), "weight_scale tensor"),
        ("weight_scale", lambda part: Tensor.of(part.array[:, :8]), "8 scales a row"),
        ("weight_zero_point", lambda _: None, "no zero points"),
        ("weight_zero_point", lambda part: Tensor.of(part.array.T), "weight_zero_point tensor"),
    ],
)
def test_compressed_tensors_parts_must_fit_the_config(part, change, saying):
    write_compressed("int4:group=32:asym" if "zero" in part else "int4:group=32", part, change)
    refuses("bf16", [saying])


def test_fp8_with_smoothed_inputs_is_refused():
    write_fp8(weight_scale=SCALES, pre_quant_scale=np.full(512, 2, np.float32))
    refuses("bf16", ["pre_quant_scale"])


def test_fp8_codes_that_were_cast_are_not_taken_for_weights():
    write_fp8("BF16", weight_scale_inv=SCALES)
    refuses("int8", ["not FP8", "--exclude"])
    qdist.convert("in", "out", "--to", "hf", "--scheme", "int8", "--exclude", "*_scale_inv")


def test_modelopts_block_scales_have_four_axes():
    codes = write_fp8(weight_scale=SCALES[:, None, :, None])
    qdist.convert("in", "out", "--to", "hf", "--scheme", "f32")
    expected = codes * SCALES.repeat(128, 0).repeat(128, 1)
    assert np.array_equal(hf_folders.read("out")[f"{DOWN}.weight"].array, expected)


def test_an_older_outputs_description_leaves_with_its_weights():
    llama_folders.write("in", *fp4_files.packed_llama("modelopt", llama_folders.config(1))[0])
    for scheme in ("none", "none", "bf16"):
        qdist.convert("in", "out", "--to", "hf", "--scheme", scheme, "--force")
        assert Path("out/hf_quant_config.json").exists() == (scheme == "none")


def test_a_float_models_own_k_scale_is_not_taken_for_the_caches():
    settings = llama_folders.config(1, model_type="own", auto_map={"AutoModel": "own.Model"})
    learnt = {"model.layers.0.self_attn.k_scale": gaussian(64)}
    llama_folders.write("in", settings, llama_folders.tensors(settings) | learnt)
    qdist.convert("in", "out", "--to", "hf", "--scheme", "int8")
    assert learnt.items() <= hf_folders.read("out").items()
