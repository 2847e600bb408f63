"""GPTQ, AWQ and bitsandbytes as sources, and the repacking of integer codes."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import gguf_files, hf_folders, integer_folders, llama_folders, qdist
from support.integer_folders import AWQ, GPTQ, write_sample
from support.tensors import Tensor, gaussian, relative_error

DOWN = "model.layers.0.mlp.down_proj"
ASYMMETRIC, ORDERED = GPTQ | {"sym": False}, GPTQ | {"desc_act": True}
GGUF_NAMES = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}


def assert_decodes(source, values, *options, **how):
    qdist.convert(source, "values", "--to", "hf", "--scheme", "f32", "--force", *options, **how)
    found = hf_folders.read("values")
    for name, wanted in values.items():
        assert np.array_equal(found[name].array, wanted), name
    return found


def gguf_values(values, path="out.gguf"):
    """The file's tensors under the source's names, with the rows of q and k in the source's order."""
    stored, found = gguf_files.values(path), {}
    for name, wanted in values.items():
        kind = name.split(".")[-2].removesuffix("_proj")
        array = stored[f"blk.0.{GGUF_NAMES.get(kind, 'ffn_' + kind)}.weight"]
        if kind in "qk":
            array = array.reshape(4 if kind == "q" else 2, -1, 2, wanted.shape[1]).swapaxes(1, 2)
        found[name] = array.reshape(wanted.shape)
    return found


def layer_types(path="out.gguf"):
    return {kind for name, kind in gguf_files.types(path).items() if "blk" in name and "norm" not in name}


@pytest.mark.parametrize("name", integer_folders.SAMPLES)
def test_values_are_those_of_the_library_that_packed_them(name):
    expected = write_sample(name)
    qdist.convert("in", "out", "--to", "hf", "--rule", f"m.weight={expected.dtype}")
    found = hf_folders.read("out")
    assert list(found) == ["m.weight"]
    if name == "llm-int8":
        np.testing.assert_allclose(found["m.weight"].array, expected.array, rtol=3e-7)
    else:
        assert np.array_equal(found["m.weight"].array, expected.array)
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    qdist.verify("out", "--against", "in")


@pytest.mark.parametrize(
    ("name", "scheme", "n_bytes"),
    [("gptq-4", "int4:group=32", 1152), ("gptq-4-act-order", "g_idx", 1440), ("nf4", "nf4", 242)],
)
def test_inspect_shows_one_weight_and_a_copy_keeps_its_parts(name, scheme, n_bytes):
    expected = write_sample(name)
    (row,) = qdist.inspect("in")["tensors"]
    assert (row["name"], row["shape"], row["scheme"], row["bytes"]) == (
        "m.weight",
        expected.shape,
        scheme,
        n_bytes,
    )
    for output in (["copy", "--to", "hf"], ["none", "--to", "hf", "--scheme", "none"]):
        qdist.convert("in", *output)
        assert hf_folders.read(output[0]) == hf_folders.read("in")
        assert Path(output[0], "config.json").read_text() == Path("in/config.json").read_text()
        qdist.verify(output[0], "--against", "in")
    qdist.convert("in", "copy.qd")
    qdist.verify("copy.qd", "--against", "in")
    qdist.restore("copy.qd", "floats", "--dtype", expected.dtype.lower())
    assert np.array_equal(hf_folders.read("floats")["m.weight"].array, expected.array)


@pytest.mark.parametrize("name", ["gptq-4-asym-ragged", "nf4"])
def test_gpt2_gets_its_conv1d_back(name):
    def rename(tensors):
        tensors |= {f"h.0.mlp.c_fc.{key[2:]}": tensors.pop(key) for key in list(tensors)}

    expected = write_sample(name, rename, model_type="gpt2")
    qdist.convert("in", "out", "--to", "hf", "--rule", f"*={expected.dtype}")
    assert np.array_equal(hf_folders.read("out")["h.0.mlp.c_fc.weight"].array, expected.array.T)


@pytest.mark.parametrize(
    "settings",
    [
        ASYMMETRIC,
        AWQ,
        ORDERED,
        ASYMMETRIC | {"bits": 3},
        GPTQ | {"bits": 8},
        ASYMMETRIC | {"checkpoint_format": "gptq_v2"},
    ],
)
def test_bands_and_ranks_do_not_change_values(settings):
    values = {}
    for seed, shape in enumerate([(2144, 1088), (32, 17 * 1024)]):
        parts, values[f"m{seed}.weight"] = integer_folders.module(shape, settings, seed)
        values[seed] = {f"m{seed}.{suffix}": part for suffix, part in parts.items()}
    llama_folders.write("in", {"quantization_config": settings}, values.pop(0) | values.pop(1))
    assert_decodes("in", values, "--memory", "1MiB", ranks=2)
    assert_decodes("in", values)


def test_overrides_give_modules_their_own_bits_and_groups():
    own = {"bits": 8, "group_size": 32, "sym": False}
    config = llama_folders.config(
        1, quantization_config=GPTQ | {"dynamic": {r"+:.*\.mlp\..*": own, "-:x": {}}}
    )
    tensors, values = integer_folders.quantize(
        llama_folders.tensors(config, "F16"), lambda name: GPTQ | own if "mlp" in name else GPTQ
    )
    llama_folders.write("in", config, tensors)
    assert_decodes("in", values)


@pytest.mark.parametrize(
    ("settings", "file", "text"),
    [
        (ORDERED, "quantize_config.json", {"bits": 4, "group_size": 64}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own_which_is_not_carried(settings, file, text):
    assert_decodes("in", integer_folders.llama("in", settings, declared={}, side_files={file: text}))
    qdist.convert("in", "out", "--to", "hf", "--scheme", "int8")
    assert not Path("values", file).exists() and not Path("out", file).exists()


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        (GPTQ, "q4_0"),
        (GPTQ | {"group_size": -1, "desc_act": True}, "q4_0"),
        (ORDERED | {"static_groups": True}, "q4_0"),
        (GPTQ | {"bits": 3}, "q4_0"),
        (GPTQ | {"bits": 8}, "q8_0"),
        (ASYMMETRIC, "q5_0"),
        (AWQ, "q5_0"),
    ],
)
def test_gguf_takes_the_same_values(settings, kind):
    values = integer_folders.llama("in", settings)
    report = qdist.convert("in", "out.gguf")
    assert layer_types() == {kind} and set(qdist.column(report, "rel_error").values()) == {0}
    for name, found in gguf_values(values).items():
        assert np.array_equal(found, values[name]), name
    qdist.verify("out.gguf", "--against", "in")


@pytest.mark.parametrize(
    ("settings", "options", "scheme", "most"),
    [
        (GPTQ, {"dtype": "BF16", "scales": [1.1e-6, -3e-6, 2e-6, 1e-5]}, [], 0.01),
        (GPTQ, {"dtype": "F32"}, ["--scheme", "q4_0"], 2**-11),
        (AWQ, {}, ["--scheme", "q4_1"], 2**-10),
    ],
)
def test_scales_that_f16_rounds_keep_their_codes_and_report_the_loss(settings, options, scheme, most):
    values = integer_folders.llama("in", settings, sizes={"ffn": 256}, **options)
    errors = qdist.column(qdist.convert("in", "out.gguf", *scheme), "rel_error")
    found = gguf_values(values)[f"{DOWN}.weight"]
    assert 0 < errors["blk.0.ffn_down.weight"] < most
    assert errors["blk.0.ffn_down.weight"] == pytest.approx(
        relative_error(found, values[f"{DOWN}.weight"]), 1e-3
    )
    qdist.verify("out.gguf", "--against", "in")


def test_a_scale_beyond_f16_is_refused():
    integer_folders.llama("in", GPTQ, dtype="BF16", scales=1e6)
    qdist.refuses("convert", "in", "out.gguf", saying=["_proj.weight", "too large"])


@pytest.mark.parametrize("middle", [["middle.qd"], ["middle", "--to", "hf"]])
def test_our_own_int4_goes_into_q4_0(middle):
    values = integer_folders.llama("in", GPTQ, dtype="BF16")
    qdist.convert("in", *middle, "--scheme", "int4")
    qdist.convert(middle[0], "out.gguf")
    assert layer_types() == {"q4_0"}
    assert all(np.array_equal(found, values[name]) for name, found in gguf_values(values).items())


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [
        (GPTQ, "int4"),
        (ASYMMETRIC, "int4"),
        (AWQ, "int4"),
        (AWQ, "int4:group=64:asym"),
        (GPTQ | {"bits": 8}, "int8"),
    ],
)
def test_compressed_tensors_takes_the_same_values(settings, scheme):
    values = integer_folders.llama("in", settings, side_files={"quantize_config.json": settings})
    report = qdist.convert("in", "out", "--to", "hf", "--scheme", scheme)
    assert set(qdist.column(report, "rel_error").values()) == {0} and "second time" not in str(
        report["notes"]
    )
    (group,) = json.loads(Path("out/config.json").read_text())["quantization_config"][
        "config_groups"
    ].values()
    assert (group["weights"]["group_size"], group["weights"]["symmetric"]) == (64, settings.get("sym", False))
    assert not Path("out/quantize_config.json").exists()
    assert_decodes("out", values)
    qdist.verify("out", "--against", "in")


def test_groups_out_of_order_are_rounded_again_only_on_request():
    values = integer_folders.llama("in", ORDERED)
    arguments = ["in", "out", "--to", "hf", "--scheme"]
    qdist.refuses("convert", *arguments, "int4", saying=["g_idx", "int4:group=32"], status=qdist.WRONG_USAGE)
    for scheme in ("int4:group=32", "int8", "fp8"):
        assert "second time" in str(qdist.convert(*arguments, scheme, "--force")["notes"])
        qdist.verify("out", "--against", "in")
    qdist.convert("in", "out.gguf")
    assert layer_types() == {"f16"}
    assert all(
        np.array_equal(found, values[name].astype("f2")) for name, found in gguf_values(values).items()
    )


def test_compressed_tensors_out_of_order_stay_packed_without_a_scheme():
    write_sample("compressed-act-order")
    qdist.convert("in", "out", "--to", "hf", "--scheme", "none")
    assert hf_folders.read("out") == hf_folders.read("in")
    assert Path("out/config.json").read_text() == Path("in/config.json").read_text()


@pytest.mark.parametrize("g_idx", [np.arange(96) // 32, np.full(96, -1)])
def test_compressed_tensors_in_order_keep_their_codes(g_idx):
    write_sample(
        "compressed-act-order", lambda t: t.update({"m.weight_g_idx": Tensor.of(g_idx.astype("i4"))})
    )
    assert qdist.column(qdist.inspect("in"), "scheme") == {"m.weight": "int4:group=32"}


def test_only_zero_biases_that_the_model_lacks_are_dropped():
    def add_biases(tensors):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors[name.replace("scales", "bias")] = Tensor.of(np.zeros(tensors[name].shape[1], "f2"))
        tensors[f"{DOWN}.bias"] = tensors[f"{DOWN}.bias"].with_value(-1, 1)

    values = integer_folders.llama("in", GPTQ, add_biases, sizes={"model_type": "qwen2"})
    kept = {name.split(".")[-2] for name in assert_decodes("in", values) if name.endswith(".bias")}
    assert kept == {"q_proj", "k_proj", "v_proj", "down_proj"}
    qdist.verify("values", "--against", "in")


def test_a_rule_for_some_modules_is_refused_and_one_for_none_copies_them():
    integer_folders.llama("in", GPTQ)
    arguments = ["in", "out", "--to", "hf", "--rule"]
    qdist.refuses("convert", *arguments, "*.mlp.*=f16", saying="3 of its 7", status=qdist.WRONG_USAGE)
    qdist.convert(*arguments, "lm_head.*=bf16")
    assert hf_folders.read("out").keys() == hf_folders.read("in").keys()


def test_decoded_weights_lose_the_file_name_of_autogptq():
    write_sample("gptq-4")
    name = "gptq_model-4bit-32g.safetensors"
    Path("in/model.safetensors").rename(Path("in", name))
    qdist.convert("in", "copy", "--to", "hf")
    qdist.convert("in", "out", "--to", "hf", "--scheme", "f16")
    assert Path("copy", name).exists() and list(hf_folders.read("out")) == ["m.weight"]


def changed(suffix, change):
    def edit(tensors):
        name = f"{DOWN}.{suffix}"
        tensor = change(tensors.pop(name))
        tensors |= {name: tensor} if tensor else {}

    return edit


@pytest.mark.parametrize(
    ("settings", "how", "saying"),
    [
        (ORDERED, {"edit": changed("g_idx", lambda t: t.with_value(70, 8))}, [DOWN, "column 70 in group 8"]),
        (GPTQ, {"edit": changed("g_idx", lambda t: t.with_value(3, -1))}, [DOWN, "group -1"]),
        (GPTQ, {"edit": changed("g_idx", lambda t: Tensor.of(t.array[1:]))}, [DOWN, "g_idx", "511"]),
        (GPTQ, {"edit": changed("qzeros", lambda t: None)}, [DOWN, "lacks its qzeros"]),
        (GPTQ, {"edit": changed("scales", lambda t: Tensor.of(t.array[1:]))}, [DOWN, "its scales"]),
        (GPTQ, {"edit": changed("qweight", lambda t: t.cast("I16"))}, [DOWN, "I16"]),
        (AWQ, {"edit": changed("qweight", lambda t: Tensor.of(t.array[:, 1:]))}, [DOWN, "its qweight"]),
        (ORDERED, {"declared": {"desc_act": False}}, "set desc_act"),
        (ASYMMETRIC, {"declared": {"sym": True}}, "zero point"),
        (GPTQ, {"declared": {"checkpoint_format": "gptq_v2"}}, "zero point of 7"),
        (GPTQ, {"declared": {"group_size": 32}}, "its scales"),
        (GPTQ, {"declared": {"bits": 5}}, "5 bits"),
        (GPTQ, {"declared": {"checkpoint_format": "marlin"}}, ["config.json", "'marlin'"]),
        (AWQ, {"declared": {"version": "gemv_fast"}}, "'gemv_fast'"),
    ],
)
def test_parts_that_disagree_are_refused(settings, how, saying):
    integer_folders.llama("in", settings, **how)
    qdist.refuses("convert", "in", "out.gguf", saying=saying)
    qdist.inspect("in")


def test_marlin_is_refused_by_its_config_alone():
    config = llama_folders.config(1, quantization_config=GPTQ | {"is_marlin_format": True})
    llama_folders.write("in", config)
    qdist.refuses("convert", "in", "out", "--to", "hf", "--scheme", "int8", saying="'marlin'")


@pytest.mark.parametrize(
    ("suffix", "tensor", "saying"),
    [
        ("", gaussian(100, 1), "do not fill"),
        (".absmax", gaussian(269, dtype="F32"), "its absmax"),
        (".nested_absmax", gaussian(1, dtype="F32"), "its nested_absmax"),
        (".quant_state.bitsandbytes__nf4", Tensor("U8", [2], b"{}"), "quant_state"),
    ],
)
def test_damaged_nf4_is_refused(suffix, tensor, saying):
    write_sample("nf4-nested", lambda tensors: tensors.update({f"m.weight{suffix}": tensor}))
    qdist.refuses("convert", "in", "out.qd", "--scheme", "int8", saying=["m.weight", saying])
