"""NaN, infinity and overflow: the message names the tensor and a rule that works."""

import math
import re
import shlex

import ml_dtypes
import numpy as np
import pytest

from support import catalog, llama_folders, qdist, safetensors_files
from support.tensors import Tensor, gaussian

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


NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "options",
    [["qd", "int8"], ["hf", "fp8"], ["gguf", "q8_0"], ["qd", "int4", "--rule", "*norm*=f16"]],
    ids=" ".join,
)
def test_a_quantizing_run_refuses_a_spoiled_norm(options, value):
    tensors = llama_folders.tensors(llama_folders.config())
    llama_folders.write("model", weights=tensors | {NORM: tensors[NORM].with_value(200, value)})
    saying = [NORM, "NaN" if math.isnan(value) else "infinity", "column 200", "earlier checkpoint"]
    qdist.refuses("convert", "model", "out", "--to", options[0], "--scheme", *options[1:], saying=saying)


@pytest.mark.parametrize(
    ("name", "value", "size", "passes"),
    [
        ("attn.mask", -math.inf, 8, True),
        ("attn.mask", math.nan, 8, False),
        ("final_logits_bias", -math.inf, 8, True),
        ("lm_head.bias", -math.inf, 8, True),
        ("lm_head.bias", math.inf, 8, False),
        ("LayerNorm.bias", -math.inf, 8, False),
        ("q_proj.bias", -math.inf, 8, False),
        ("mixer.A_log", math.inf, 8, False),
        ("clip.input_max", math.inf, 8, True),
        ("callbacks.best_score", math.inf, 1, True),
        ("logit_scale", math.inf, 1, False),
        ("optimizer.state.0.exp_avg", math.nan, 8, True),
    ],
)
def test_an_infinity_passes_only_where_it_has_a_meaning(name, value, size, passes):
    tensor = gaussian(size, dtype="F32").with_value(-1, value)
    safetensors_files.write("in.safetensors", {"good": GOOD, name: tensor})
    command = ["convert", "in.safetensors", "out.qd", "--scheme", "int8"]
    if passes:
        qdist.succeeds(*command)
        assert catalog.QD.read("out.qd")[name] == tensor
    else:
        qdist.refuses(*command, saying=name)


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_every_float_type_is_searched_unless_the_run_is_lossless(dtype):
    spoiled = Tensor.of(np.array([1, 2, math.nan, 3]).astype(dtype))
    safetensors_files.write("in.safetensors", {"good": GOOD, "norm": spoiled})
    quantize = ["convert", "in.safetensors", "out.qd", "--scheme", "int8"]
    qdist.refuses(*quantize, "--rule", "no*=none", saying=["'norm'", "NaN", "column 2"])
    qdist.convert("in.safetensors", "out.qd")
    assert catalog.QD.read("out.qd")["norm"] == spoiled
