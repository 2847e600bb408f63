"""GGUF's types under 4.5 bits, the options that choose types, and the imatrices that those types need."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from support import gguf_files, llama_folders, qdist, safetensors_files
from support.gguf_files import LOW_BIT_SCHEMES
from support.qdist import WRONG_USAGE
from support.tensors import gaussian, relative_error

MIXTRAL = llama_folders.config(ffn=256, model_type="mixtral", num_local_experts=4, num_experts_per_tok=2)

# On Gaussian weights.
ERRORS = {
    "q2_k": 0.275,
    "q3_k": 0.151,
    "iq4_nl": 0.075,
    "iq4_xs": 0.076,
    "iq3_s": 0.152,
    "iq3_xxs": 0.19,
    "iq2_s": 0.26,
    "iq2_xs": 0.3,
    "iq2_xxs": 0.345,
    "iq1_m": 0.445,
    "iq1_s": 0.477,
    "tq1_0": 0.44,
    "tq2_0": 0.44,
    "mxfp4": 0.114,
}


def floats(*shape, seed=0):
    return gaussian(*shape, dtype="F32", seed=seed).array


def write_model(folder="model", settings=None, seed=0):
    """Returns sums that suit it."""
    settings = settings or llama_folders.config()
    llama_folders.write(folder, settings, llama_folders.tensors(settings, seed=seed))
    qdist.convert(folder, f"{folder}.gguf")
    return gguf_files.plausible_sums(f"{folder}.gguf")


def in_each_type(array):
    """Converts a copy of it to each type, and returns the report."""
    gguf_files.write("in.gguf", {f"{scheme}.weight": array for scheme in ERRORS})
    rules = [f"--rule={scheme}.weight={scheme}" for scheme in ERRORS]
    report = qdist.convert("in.gguf", "out.qd", *rules, ranks=2)
    qdist.convert("out.qd", "out.gguf")
    assert gguf_files.types("out.gguf") == {f"{scheme}.weight": scheme for scheme in ERRORS}
    return report


def test_the_package_finds_the_errors_that_qdist_reports():
    array = floats(35, 768)
    report = in_each_type(array)
    errors = {name: relative_error(values, array) for name, values in gguf_files.values("out.gguf").items()}
    assert qdist.column(report, "rel_error") == pytest.approx(errors, rel=1e-3)
    assert {name: error for name, error in errors.items() if error > ERRORS[name.partition(".")[0]]} == {}
    qdist.verify("out.gguf", "--against", "in.gguf")


def test_zeros_stay_zeros_and_rows_of_any_size_keep_their_error():
    array = floats(48, 256) * np.float32([0, 0.05, 1e4]).repeat(16)[:, None]
    in_each_type(array)
    for name, values in gguf_files.values("out.gguf").items():
        assert not values[:16].any(), name
        for rows in slice(16, 32), slice(32, 48):
            assert relative_error(values[rows], array[rows]) < 1.1 * ERRORS[name.partition(".")[0]], name


def test_rows_below_the_reach_of_f16_scales_are_no_worse_than_zeros():
    array = floats(16, 256) * np.float32([2e-4, 5e-5, 1e-6, 5e-8]).repeat(4)[:, None]
    in_each_type(array)
    for name, values in gguf_files.values("out.gguf").items():
        errors = [relative_error(values[row : row + 4], array[row : row + 4]) for row in range(0, 16, 4)]
        assert errors[0] < 0.7, name
        assert max(errors) <= 1.001, name


def test_verify_lets_a_nearly_dead_row_vanish():
    array = floats(64, 256).copy()
    array[9] *= 1e-3
    gguf_files.write("in.gguf", {"output.weight": array})
    qdist.convert("in.gguf", "out.gguf", "--scheme", "q6_k")
    blocks = np.array(gguf.GGUFReader("out.gguf").tensors[0].data)
    blocks[9] = 0
    gguf_files.write("theirs.gguf", {"output.weight": (blocks, "q6_k")})
    qdist.verify("theirs.gguf", "--against", "in.gguf")


def test_any_blocks_decode_as_in_the_package():
    generator, arrays = np.random.default_rng(0), {}
    for scheme in LOW_BIT_SCHEMES:
        n_values, n_bytes = gguf.GGML_QUANT_SIZES[gguf_files.type_of(scheme)]
        arrays[scheme] = generator.integers(0, 256, (1024, 256 // n_values * n_bytes), np.uint8), scheme
    gguf_files.write("in.gguf", arrays)
    with np.errstate(invalid="ignore"):
        finite = {name: np.isfinite(values).all(1) for name, values in gguf_files.values("in.gguf").items()}
    gguf_files.write("in.gguf", {name: (blocks[finite[name]], name) for name, (blocks, _) in arrays.items()})
    qdist.convert("in.gguf", "out.safetensors")
    decoded = {name: tensor.array for name, tensor in safetensors_files.read("out.safetensors").items()}
    np.testing.assert_equal(decoded, gguf_files.values("in.gguf"))


@pytest.mark.parametrize("scheme", ["tq1_0", "tq2_0"])
def test_a_ternary_model_gets_llama_cpps_bytes(scheme):
    array = np.float32(np.random.default_rng(0).choice([-1, 0, 0, 1], (40, 512)) * 0.0234375)
    gguf_files.write("in.gguf", {"w.weight": array})
    assert qdist.column(qdist.convert("in.gguf", "out.gguf", "--scheme", scheme), "rel_error") == {
        "w.weight": 0
    }
    (tensor,) = gguf.GGUFReader("out.gguf").tensors
    np.testing.assert_array_equal(tensor.data, gguf.quantize(array, gguf_files.type_of(scheme)))


@pytest.mark.parametrize("scheme", ["q2_k", "iq2_xxs", "iq1_s", "tq2_0"])
def test_verify_finds_a_lost_block_and_another_model(scheme):
    for path, seed in ("in.gguf", 0), ("other.gguf", 1):
        gguf_files.write(path, {"output.weight": floats(64, 256, seed=seed)})
    qdist.convert("in.gguf", "out.gguf", "--scheme", scheme, "--pure")
    qdist.assert_failed(qdist.run("verify", "out.gguf", "--against", "other.gguf"), "differs")
    blocks = np.array(gguf.GGUFReader("out.gguf").tensors[0].data)
    blocks[9] = 0
    gguf_files.write("damaged.gguf", {"output.weight": (blocks, scheme)})
    qdist.assert_failed(qdist.run("verify", "damaged.gguf", "--against", "in.gguf"), "row 9, column 0")


def test_a_types_name_is_a_mix_only_for_gguf():
    gguf_files.write_imatrix("i.gguf", write_model())

    def schemes(output, *options):
        report = qdist.convert("model", output, "--scheme", *options, "--imatrix", "i.gguf", "--dry-run")
        return set(qdist.column(report, "scheme").values()) - {"none", "f32"}

    assert schemes("a.gguf", "q4_0") == {"q4_0", "q6_k"}
    assert schemes("a.gguf", "IQ2_S") == {"iq2_xs", "iq3_s", "q5_k"}
    assert schemes("a.gguf", "iq2_s", "--pure") == schemes("a.qd", "iq2_s") == {"iq2_s"}
    assert schemes("a.gguf", "q4_k_m", "--pure") == schemes("a.qd", "q4_k") == {"q4_k"}
    assert schemes("a.qd", "q3_k_l") == {"q3_k", "q5_k", "q6_k"}


@pytest.mark.parametrize(
    ("mix", "file_type"), [("iq3_xs", 22), ("iq2_s", 28), ("q2_k_s", 21), ("q4_k_s", 14)]
)
def test_the_file_type_names_the_mix_and_survives_a_copy(mix, file_type):
    gguf_files.write_imatrix("i.gguf", write_model())
    qdist.convert("model", "out.gguf", "--scheme", mix, "--imatrix", "i.gguf")
    assert gguf_files.entries("out.gguf")["general.file_type"] == file_type
    qdist.convert("out.gguf", "copy.gguf")
    assert Path("copy.gguf").read_bytes() == Path("out.gguf").read_bytes()


@pytest.mark.parametrize("options", ["--scheme iq2_m", "--scheme q2_k_s", "--rule *up_proj*=iq1_s"])
def test_the_smallest_types_need_an_imatrix_for_each_matrix(options):
    sums = write_model()
    command = "convert", "model", "out.gguf", *options.split()
    qdist.refuses(*command, saying=["--calibrate", "--imatrix"], status=WRONG_USAGE)
    sums["blk.1.ffn_up.weight"] *= 0
    gguf_files.write_imatrix("i.gguf", sums)
    qdist.refuses(*command, "--imatrix", "i.gguf", saying=["layers.1.mlp.up_proj", "--rule"], ranks=2)


def test_types_come_from_another_file_and_rules_win():
    gguf_files.write_imatrix("i.gguf", write_model())
    qdist.convert(
        "model", "mix.gguf", "--scheme", "iq3_xs", "--imatrix", "i.gguf", "--rule", "blk.0.attn_v*=f16"
    )
    llama_folders.write("tuned", llama_folders.config(vocabulary=100))
    command = "convert", "tuned", "out.gguf", "--types-from", "mix.gguf"
    qdist.refuses(*command, saying="--imatrix", status=WRONG_USAGE)
    qdist.succeeds(*command, "--imatrix", "i.gguf", "--rule", "lm_head.*=q8_0", ranks=2)
    assert gguf_files.types("out.gguf") == gguf_files.types("mix.gguf") | {"output.weight": "q8_0"}
    assert gguf_files.entries("out.gguf")["general.file_type"] == 22
    qdist.verify("out.gguf", "--against", "tuned")


def test_types_of_another_model_are_refused():
    llama_folders.write("model")
    for name, settings in ("short", {"n_layers": 1}), ("narrow", {"ffn": 256}):
        llama_folders.write(name, llama_folders.config(**settings))
        qdist.convert(name, f"{name}.gguf", "--scheme", "q5_0", "--pure")
    command = "convert", "model", "out.gguf", "--types-from"
    qdist.refuses(*command, "narrow.gguf", saying=["narrow.gguf", "ffn_down", "256 columns"])
    qdist.refuses(*command, "short.gguf", saying=["short.gguf", "blk.1.", "--scheme"])
    qdist.refuses(*command, "model/config.json", saying=["--types-from", "config.json"])
    qdist.refuses(
        "convert", "model", "out.qd", "--types-from", "short.gguf", saying="GGUF", status=WRONG_USAGE
    )
    qdist.succeeds(*command, "short.gguf", "--scheme", "q8_0")
    assert [gguf_files.types("out.gguf")[f"blk.{i}.ffn_up.weight"] for i in (0, 1)] == ["q5_0", "q8_0"]


@pytest.mark.parametrize("write", [gguf_files.write_imatrix, gguf_files.write_older_imatrix])
def test_an_imatrix_of_zeros_or_of_another_model_is_refused(write):
    def sums_of(folder, n_layers, seed=0):
        return write_model(folder, llama_folders.config(n_layers, ffn=32), seed)

    own = sums_of("model", 5)
    command = "convert", "model", "out.gguf", "--scheme", "q4_k_m", "--imatrix", "i"
    for sums, saying in [
        ({name: 0 * array for name, array in own.items()}, ["all its sums are 0"]),
        (sums_of("deeper", 6), ["6 layers", "another model"]),
        (sums_of("shallower", 4), ["4 layers", "another model"]),
        (sums_of("same_shapes", 5, seed=1), ["norm", "another model"]),
    ]:
        write("i", sums)
        qdist.refuses(*command, saying=saying)
    for factor in 1.2, 512:  # early files count batches for tokens
        write("i", {name: factor * array for name, array in own.items()})
        qdist.succeeds(*command, "--force")


@pytest.mark.parametrize("source", ["model", "model.gguf"])
def test_unseen_experts_are_named_and_quantized_without_the_imatrix(source):
    sums = write_model(settings=MIXTRAL)
    for kind in "gate", "up", "down":
        sums[f"blk.0.ffn_{kind}_exps.weight"][[1, 3]] = [[0], [1]]  # the older form has ones
        sums[f"blk.1.ffn_{kind}_exps.weight"][2] = 0
    gguf_files.write_imatrix("i.gguf", sums)
    notes = qdist.convert(source, "out.gguf", "--scheme", "iq2_xxs", "--pure", "--imatrix", "i.gguf")["notes"]
    assert [note.partition(": ")[2] for note in notes if "never saw" in note] == ["layer 0: 1, 3; layer 1: 2"]
    qdist.refuses("convert", source, "plain.qd", "--scheme", "iq2_m", saying="--imatrix", status=WRONG_USAGE)
    assert "without --imatrix" in str(qdist.convert("model.gguf", "plain.qd", "--scheme", "iq2_xxs")["notes"])
    qdist.convert("plain.qd", "plain.gguf")
    guided, plain = (
        gguf_files.values(f"{stem}.gguf")["blk.0.ffn_up_exps.weight"] for stem in ("out", "plain")
    )
    assert [np.array_equal(a, b) for a, b in zip(guided, plain, strict=True)] == [False, True, False, True]
