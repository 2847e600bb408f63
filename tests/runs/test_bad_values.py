"""NaN, infinity and overflow: the message names the tensor and a rule that works."""

import math
import re
import shlex

import pytest

from support import catalog, qdist, safetensors_files
from support.tensors import gaussian

GOOD = gaussian(64, 130, dtype="F32")


def write_with(value, name="spoiled", dtype="F32"):
    spoiled = GOOD.cast(dtype).with_value((-1, -1), value)
    safetensors_files.write("in.safetensors", {"good": GOOD, name: spoiled})
    return spoiled


@pytest.mark.parametrize(("value", "dtype"), [(math.nan, "BF16"), (math.inf, "F16"), (-math.inf, "F32")])
@pytest.mark.parametrize("scheme", ["int8", "int4", "int4:asym", "fp8", "fp8:block=128"])
def test_a_value_that_is_not_finite_is_not_quantized(scheme, value, dtype):
    write_with(value, dtype=dtype)
    saying = ["'spoiled'", "NaN" if math.isnan(value) else "infinit", "--rule 'spoiled=none'"]
    qdist.refuses("convert", "in.safetensors", "out.qd", "--scheme", scheme, saying=saying)


@pytest.mark.parametrize(
    ("scheme", "value", "dtype"),
    [
        ("f16", 65520, "F32"),
        ("f16", -1e5, "BF16"),
        ("bf16", 3.4e38, "F32"),
        ("f32", 1e39, "F64"),
        ("int8", 1e300, "F64"),
    ],
)
def test_a_value_that_overflows_is_refused(scheme, value, dtype):
    write_with(value, dtype=dtype)
    saying = ["'spoiled'", "overflow|large|range", "--rule 'spoiled=none'"]
    qdist.refuses("convert", "in.safetensors", "out.qd", "--scheme", scheme, saying=saying)


def test_a_restore_that_overflows_is_refused():
    write_with(1e5)
    qdist.convert("in.safetensors", "in.qd")
    qdist.refuses("restore", "in.qd", "out", "--dtype", "f16", saying=["'spoiled'", "--dtype"])


@pytest.mark.parametrize("value", [math.nan, -math.inf, 65519])
def test_a_cast_keeps_what_the_narrower_type_can_hold(value):
    spoiled = write_with(value)
    qdist.convert("in.safetensors", "out.safetensors", "--scheme", "f16")
    assert safetensors_files.read("out.safetensors")["spoiled"] == spoiled.cast("F16")


@pytest.mark.parametrize("name", ["layers.0.weight", "it's [0]*", "a=b\tc"])
def test_the_suggested_rule_can_be_pasted_into_a_shell(name):
    spoiled = write_with(math.nan, name)
    convert = ["convert", "in.safetensors", "out.qd", "--scheme", "int8"]
    rule = shlex.split(re.search("--rule '.*'", qdist.refuses(*convert, saying="NaN").error)[0])
    assert qdist.column(qdist.convert(*convert[1:], *rule), "scheme") == {"good": "int8", name: "none"}
    assert catalog.QD.read("out.qd")[name] == spoiled


@pytest.mark.parametrize("rows", [-1, slice(None)], ids=["on the last rank", "on every rank"])
def test_many_ranks_give_one_message(rows):
    safetensors_files.write(
        "in.safetensors", {"spoiled": gaussian(6144, 2048).with_value((rows, 5), math.nan)}
    )
    qdist.refuses(
        "convert", "in.safetensors", "out.qd", "--scheme", "int8", saying=["spoiled", "NaN"], ranks=3
    )
