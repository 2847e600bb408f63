"""verify on sound archives, alone and against a source."""

import pytest

from support import catalog, qdist, safetensors_files
from support.tensors import gaussian, small_model

MODEL = small_model() | {"several slices": gaussian(1500, 3001)}


def make_archive(scheme):
    safetensors_files.write("in.safetensors", MODEL)
    return qdist.convert("in.safetensors", "out.qd", "--scheme", scheme)


@pytest.mark.parametrize("scheme", ["none", "f16", "int8", "int4:asym", "fp8:block=128"])
def test_against_measures_the_errors_that_convert_reported(scheme):
    converted = make_archive(scheme)
    verified = qdist.verify("out.qd", "--against", "in.safetensors", "--memory", "8M", ranks=3)
    assert verified["ok"] is True
    assert qdist.column(verified, "rel_error") == pytest.approx(
        qdist.column(converted, "rel_error"), rel=1e-4
    )


@pytest.mark.parametrize("form", [catalog.HF, catalog.H5, catalog.QD], ids=str)
def test_the_same_weights_in_another_format_are_the_same_source(form):
    make_archive("int8")
    form.write(form.path("other"), MODEL)
    assert qdist.verify("out.qd", "--against", form.path("other"))["ok"]


def test_verbose_prints_each_tensors_error():
    make_archive("int8")
    lines = qdist.succeeds("verify", "out.qd", "--against", "in.safetensors", "-v").stdout.splitlines()
    assert [name for name in MODEL if not any(name in line for line in lines)] == []
    assert any("embed.weight" in line and ("0.00" in line or "e-03" in line) for line in lines)


@pytest.mark.parametrize("scheme", ["none", "int4"])
@pytest.mark.parametrize(
    "replacement",
    [MODEL["several slices"].with_value((-1, -1), 0.03125), gaussian(3001, 1500), None],
    ids=["one value", "shape", "missing"],
)
def test_another_source_is_noticed(scheme, replacement):
    make_archive(scheme)
    other = {name: tensor for name, tensor in (MODEL | {"several slices": replacement}).items() if tensor}
    safetensors_files.write("other.safetensors", other)
    qdist.refuses(
        "verify", "out.qd", "--against", "other.safetensors", saying=["several slices", "source|--against"]
    )


def test_a_decoded_archive_matches_the_archive_that_it_was_made_from():
    qdist.synth("made.qd", "--params", "100K")
    qdist.convert("made.qd", "int8.qd", "--scheme", "int8")
    qdist.restore("int8.qd", "decoded.qd")
    assert set(qdist.column(qdist.verify("decoded.qd", "--against", "int8.qd"), "rel_error").values()) == {0}
