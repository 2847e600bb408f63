"""Which tensor gets which scheme: the reasons for leaving one alone, rules and filters."""

import pytest

from support import catalog, qdist, safetensors_files
from support.tensors import gaussian, random_bits, small_model

MATRIX = gaussian(64, 64)
SPARED = {
    "position_ids": (random_bits("I64", 64, 64), "integer"),
    "mask": (random_bits("BOOL", 64, 64), "integer"),
    "fp8.weight": (gaussian(64, 64).cast("F8_E4M3"), "narrow or complex type"),
    "fp4.weight": (random_bits("F4", 64, 64), "narrow or complex type"),
    "fourier.weight": (random_bits("C64", 64, 64), "narrow or complex type"),
    "optimizer_states.0.weight": (MATRIX, "optimizer state"),
    "state.0.exp_avg": (MATRIX, "optimizer state"),
    "state.0.exp_avg_sq": (MATRIX, "optimizer state"),
    "state.0.momentum_buffer": (MATRIX, "optimizer state"),
    "layers.0.input_layernorm.weight": (MATRIX, "norm"),
    "encoder.LayerNorm.weight": (MATRIX, "norm"),
    "h.0.ln_1.weight": (MATRIX, "norm"),
    "h.0.attn.bias": (MATRIX, "bias"),
    "layers.0.mlp.gate.weight": (MATRIX, "router"),
    "layers.0.router.weight": (MATRIX, "router"),
    "layers.0.proj.weight_scale_inv": (MATRIX, "scale"),
    "rotary.cos_cached": (MATRIX, "buffer"),
    "vector": (gaussian(5000), "not a matrix"),
    "scalar": (gaussian(), "not a matrix"),
    "nearly.weight": (gaussian(63, 65), "small"),
    "empty.weight": (gaussian(0, 64), "small"),
}
QUANTIZED = ["embed_tokens.weight", "layers.0.mlp.gate_proj.weight", "norm1.linear.weight", "dense/kernel"]


def schemes(*options):
    safetensors_files.write("in.safetensors", small_model())
    return qdist.column(qdist.convert("in.safetensors", "out.qd", *options), "scheme")


def test_a_scheme_leaves_all_but_weight_matrices_alone_and_says_why():
    spared = {name: tensor for name, (tensor, _) in SPARED.items()}
    safetensors_files.write("in.safetensors", spared | dict.fromkeys(QUANTIZED, MATRIX))
    report = qdist.convert("in.safetensors", "out.qd", "--scheme", "int8")
    assert qdist.column(report, "reason") == {name: reason for name, (_, reason) in SPARED.items()}
    assert qdist.column(report, "scheme") == dict.fromkeys(SPARED, "none") | dict.fromkeys(QUANTIZED, "int8")
    restored = catalog.QD.read("out.qd")
    assert {name: restored[name] for name in spared} == spared


def test_the_default_is_lossless():
    assert schemes() == dict.fromkeys(small_model(), "none")


def test_the_first_matching_rule_wins_and_overrides_the_reasons():
    rules = ["*.attn.weight=none", "layers.?.[am]*.weight=int4:group=32", "*.norm.*=int8", "*.bias=f16"]
    assert schemes("--scheme", "fp8", *(f"--rule={rule}" for rule in rules)) == {
        "embed.weight": "fp8",
        "layers.0.attn.weight": "none",
        "layers.0.attn.bias": "f16",
        "layers.0.mlp.weight": "int4:group=32",
        "layers.0.norm.weight": "int8",
        "lm_head.weight": "fp8",
        "steps": "none",
    }


def test_a_pattern_equal_to_a_name_matches_it():
    safetensors_files.write("in.safetensors", {"w[0]": MATRIX, "a=b": MATRIX, "other": MATRIX})
    report = qdist.convert("in.safetensors", "out.qd", "--rule", "w[0]=int8", "--rule", "a=b=int4:group=32")
    assert qdist.column(report, "scheme") == {"w[0]": "int8", "a=b": "int4:group=32", "other": "none"}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--include", "embed.*", "--include", "steps"], {"embed.weight", "steps"}),
        (["--exclude", "*.weight", "--exclude", "steps"], {"layers.0.attn.bias"}),
        (["--include", "*.attn.*", "--exclude", "*.bias"], {"layers.0.attn.weight"}),
    ],
)
def test_filters_choose_the_tensors(options, kept):
    safetensors_files.write("in.safetensors", small_model())
    qdist.convert("in.safetensors", "out.safetensors", *options)
    assert safetensors_files.read("out.safetensors") == {name: small_model()[name] for name in kept}


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--rule", "lm_head=int8"], ["--rule", "lm_head", "match"]),
        (["--include", "decoder.*"], ["--include", "decoder.*", "match"]),
        (["--exclude", "weight"], ["--exclude", "weight", "match"]),
        (["--exclude", "*"], "no tensor"),
    ],
)
def test_globs_must_match_whole_names_and_leave_something(options, saying):
    safetensors_files.write("in.safetensors", small_model())
    qdist.refuses("convert", "in.safetensors", "out.qd", *options, saying=saying, status=qdist.WRONG_USAGE)


def test_a_rule_cannot_quantize_integers():
    safetensors_files.write("in.safetensors", small_model())
    qdist.refuses(
        "convert", "in.safetensors", "out.qd", "--rule", "*=int8", saying=["steps", "I64", "--rule"]
    )


def test_a_rule_may_quantize_scalars_and_empty_tensors():
    tensors = {"scalar": gaussian(dtype="F32"), "no rows": gaussian(0, 8), "no columns": gaussian(8, 0)}
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "out.qd", "--rule", "*=int8")
    restored = catalog.QD.read("out.qd")
    assert restored.pop("scalar").array == pytest.approx(tensors.pop("scalar").array, rel=0.01)
    assert restored == tensors


def test_the_rule_that_spares_a_tensor_is_said_to_go_first():
    safetensors_files.write("in.safetensors", small_model())
    advice = "--rule 'steps=none' before the other rules"
    qdist.refuses("convert", "in.safetensors", "out.qd", "--rule", "*=f32", saying=advice)
    assert set(schemes("--rule", "steps=none", "--rule", "*=f32").values()) == {"none", "f32"}
