"""What each scheme does to values, seen through convert and restore."""

import numpy as np
import pytest

from support import catalog, qdist, safetensors_files
from support.tensors import WIDE_FLOATS, Tensor, gaussian, relative_error


def round_trip(tensors, *options):
    """The report of convert, and the tensors decoded to F32."""
    safetensors_files.write("in.safetensors", tensors)
    report = qdist.convert("in.safetensors", "out.qd", *options)
    qdist.restore("out.qd", "back.safetensors", "--dtype", "f32")
    return report, safetensors_files.read("back.safetensors")


@pytest.mark.parametrize(("scheme", "limit"), catalog.QUANTIZERS.items())
def test_any_shape_and_float_type_meets_the_error_target(scheme, limit):
    tensors = {f"width{width}": gaussian(40000 // width + 3, width) for width in (1, 2, 33, 127, 129, 4544)}
    tensors |= {dtype: gaussian(256, 2048, dtype=dtype) for dtype in WIDE_FLOATS}
    tensors |= {"experts": gaussian(3, 130, 200), "convolution": gaussian(70, 33, 3, 3)}
    report, decoded = round_trip(tensors, "--scheme", scheme)
    assert qdist.column(report, "scheme") == dict.fromkeys(tensors, scheme)
    assert {name: tensor.shape for name, tensor in decoded.items()} == qdist.column(report, "shape")
    errors = {name: relative_error(decoded[name].array, tensor.array) for name, tensor in tensors.items()}
    assert qdist.column(report, "rel_error") == pytest.approx(errors, rel=1e-3, abs=1e-7)
    assert {name: error for name, error in errors.items() if error > limit} == {}


@pytest.mark.parametrize("scheme", catalog.QUANTIZERS)
def test_rows_of_very_different_sizes_each_keep_their_precision(scheme):
    magnitudes = np.repeat(np.float32([0, 1e-3, 1, 1e3]), 128)[:, None]
    source = gaussian(512, 256, dtype="F32").array * magnitudes
    _, decoded = round_trip({"w": Tensor.of(source)}, "--scheme", scheme)
    zeros, *bands = zip(np.split(decoded["w"].array, 4), np.split(source, 4), strict=True)
    assert not zeros[0].any()
    assert max(relative_error(*band) for band in bands) < 1.05 * catalog.QUANTIZERS[scheme]


@pytest.mark.parametrize("scheme", ["int8", "int4", "int4:asym", "fp8"])
def test_the_largest_f16_values_come_back_finite(scheme):
    source = np.tile(np.float16([65504, -65504, 60000, 1]), (64, 32))
    safetensors_files.write("in.safetensors", {"w": Tensor.of(source)})
    qdist.convert("in.safetensors", "out.qd", "--scheme", scheme)
    assert relative_error(catalog.QD.read("out.qd")["w"].array, source) < 0.11


@pytest.mark.parametrize(("scheme", "bits"), [("int8", 8.02), ("int4", 4.26), ("fp8", 8.02)])
def test_an_archive_is_as_small_as_its_scheme_promises(scheme, bits):
    safetensors_files.write("in.safetensors", {"w": gaussian(1024, 2048)})
    report = qdist.convert("in.safetensors", "out.qd", "--scheme", scheme)
    assert 8 * report["bytes"] / report["parameters"] < bits
    assert report["output_bytes"] < report["bytes"] + 40_000


@pytest.mark.parametrize(("scheme", "dtype"), catalog.CASTS.items())
def test_a_cast_rounds_as_numpy_does(scheme, dtype):
    tensors = {name: gaussian(70, 333, dtype="F32").cast(name) for name in WIDE_FLOATS}
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "out.safetensors", "--scheme", scheme)
    expected = {name: tensor.cast("F32").cast(dtype) for name, tensor in tensors.items()}
    assert safetensors_files.read("out.safetensors") == expected


@pytest.mark.parametrize("form", catalog.PLAIN_FORMATS, ids=str)
def test_a_plain_format_refuses_a_quantized_scheme(form):
    safetensors_files.write("in.safetensors", {"w": gaussian(64, 64)})
    arguments = ["in.safetensors", *form.output("out"), "--scheme", "int8"]
    cause = ["config.json"] if form is catalog.HF else [form.name, "int8"]
    status = qdist.FAILED if form is catalog.HF else qdist.WRONG_USAGE
    qdist.refuses("convert", *arguments, saying=[*cause, ".qd"], status=status)


def test_gpt2_matrices_get_a_scale_for_each_output():
    """They are stored as inputs by outputs, so one loud column must not coarsen the others."""
    source = gaussian(128, 384, dtype="F32").array * np.float32([1000] + [1] * 383)
    name = "h.0.attn.c_attn.weight"
    _, decoded = round_trip({name: Tensor.of(source)}, "--scheme", "int8")
    assert relative_error(decoded[name].array[:, 1:], source[:, 1:]) < catalog.QUANTIZERS["int8"]


def test_blocks_spare_the_columns_of_gpt2s_tied_embedding_unless_a_rule_asks():
    tensors = {"h.0.attn.c_attn.weight": gaussian(128, 384), "wte.weight": gaussian(256, 128)}
    report, _ = round_trip(tensors, "--scheme", "fp8:block=128")
    schemes = qdist.column(report, "scheme")
    assert schemes == {"h.0.attn.c_attn.weight": "fp8:block=128", "wte.weight": "fp8:group=32:axis=0"}
    report = qdist.convert("in.safetensors", "ruled.qd", "--rule", "wte.*=fp8:block=128")
    assert qdist.column(report, "scheme")["wte.weight"] == "fp8:block=128"


def test_kernel_axes_share_a_scale_and_stacked_experts_do_not():
    tensors = {
        "convolution": gaussian(64, 16, 3, 3),
        "flat convolution": gaussian(64, 144),
        "experts": gaussian(4, 64, 144),
        "flat experts": gaussian(256, 144),
    }
    safetensors_files.write("in.safetensors", tensors)
    sizes = qdist.column(qdist.convert("in.safetensors", "out.qd", "--scheme", "int8", "--dry-run"), "bytes")
    assert (sizes["convolution"], sizes["experts"]) == (sizes["flat convolution"], sizes["flat experts"])
