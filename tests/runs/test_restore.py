"""Restoring an archive, and converting one again."""

import pytest

from support import catalog, hf_folders, qdist, safetensors_files
from support.tensors import (
    SMALL_MODEL_MATRICES,
    WIDE_FLOATS,
    gaussian,
    random_bits,
    relative_error,
    small_model,
)


def make_archive(tensors, *options):
    safetensors_files.write("in.safetensors", tensors)
    return qdist.convert("in.safetensors", "in.qd", *options)


@pytest.mark.parametrize("form", catalog.PLAIN_FORMATS, ids=str)
def test_restore_gives_back_the_sources_form(form):
    form.write(form.path("in"), small_model())
    qdist.convert(form.path("in"), "in.qd")
    assert qdist.restore("in.qd", "back", ranks=2)["format"] == form.name
    assert form.read("back") == small_model()


def test_restore_gives_back_safetensors_metadata():
    metadata = {"format": "pt", "note": 'ü "quoted"\n', "": ""}
    safetensors_files.write("in.safetensors", small_model(), metadata)
    qdist.convert("in.safetensors", "in.qd")
    qdist.restore("in.qd", "back")
    assert safetensors_files.read_metadata("back") == metadata


@pytest.mark.parametrize("scheme", ["f16", "int8", "int4", "fp8:block=128"])
def test_restored_tensors_are_the_decoded_values_in_the_sources_dtypes(scheme):
    make_archive(small_model(), "--scheme", scheme)
    qdist.restore("in.qd", "wide.safetensors", "--dtype", "f32")
    wide = safetensors_files.read("wide.safetensors")
    expected = {name: wide[name].cast(tensor.dtype) for name, tensor in small_model().items()}
    assert catalog.QD.read("in.qd") == expected


@pytest.mark.parametrize(("option", "dtype"), catalog.CASTS.items())
def test_dtype_applies_to_floats_of_16_bits_or_more(option, dtype):
    floats = {name: gaussian(33, dtype="F32").cast(name) for name in WIDE_FLOATS}
    others = {name: random_bits(name, 4, 4) for name in ("I32", "BOOL", "F8_E4M3", "C64", "F4")}
    make_archive(floats | others)
    qdist.restore("in.qd", "back.safetensors", "--dtype", option)
    expected = {name: tensor.cast("F32").cast(dtype) for name, tensor in floats.items()}
    assert safetensors_files.read("back.safetensors") == expected | others


def test_restore_takes_filters_and_another_format():
    make_archive(small_model())
    qdist.restore("in.qd", "back", "--to", "hf", "--include", "*.attn.*", "--exclude", "*.bias")
    assert hf_folders.read("back") == {"layers.0.attn.weight": small_model()["layers.0.attn.weight"]}


def test_restore_into_an_archive_decodes():
    make_archive(small_model(), "--scheme", "int8")
    qdist.restore("in.qd", "plain.qd")
    assert set(qdist.column(qdist.inspect("plain.qd"), "scheme").values()) == {"none"}
    assert catalog.QD.read("plain.qd") == catalog.QD.read("in.qd")


@pytest.mark.parametrize("arguments", [["restore", "in.safetensors", "out"], ["verify", "in.safetensors"]])
def test_only_archives_are_restored_or_verified(arguments):
    safetensors_files.write("in.safetensors", small_model())
    qdist.refuses(*arguments, saying=["in.safetensors", "archive"])


@pytest.mark.parametrize("scheme", ["none", "int4"])
def test_quantized_tensors_are_copied_where_the_scheme_stays(scheme):
    first = make_archive(small_model(), "--scheme", "int4")
    second = qdist.convert("in.qd", "out.qd", "--scheme", scheme)
    assert second["notes"] == []
    assert qdist.column(second, "scheme") == qdist.column(first, "scheme")
    assert qdist.column(second, "rel_error") == pytest.approx(qdist.column(first, "rel_error"), rel=1e-5)
    assert catalog.QD.read("out.qd") == catalog.QD.read("in.qd")
    assert qdist.verify("out.qd", "--against", "in.safetensors")["ok"]


def test_quantized_tensors_are_decoded_where_the_output_cannot_hold_them():
    make_archive(small_model(), "--scheme", "int4")
    qdist.convert("in.qd", "out.safetensors")
    assert safetensors_files.read("out.safetensors") == catalog.QD.read("in.qd")


@pytest.mark.parametrize(
    ("first", "second"), [("int8", "int4"), ("fp8:block=128", "int8"), ("int4", "fp8:block=128")]
)
def test_another_scheme_rounds_a_second_time_with_a_note(first, second):
    tensors = small_model() | {"several slices": gaussian(1500, 3001)}
    make_archive(tensors, "--scheme", first)
    report = qdist.convert("in.qd", "out.qd", "--scheme", second, ranks=2)
    assert any("second time" in note for note in report["notes"])
    restored = catalog.QD.read("out.qd")
    limit = catalog.QUANTIZERS[first] + catalog.QUANTIZERS[second]
    for name in SMALL_MODEL_MATRICES | {"several slices"}:
        assert qdist.column(report, "scheme")[name] == second
        assert relative_error(restored[name].array, tensors[name].array) < limit
