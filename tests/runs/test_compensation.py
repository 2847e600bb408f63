"""An imatrix with Hessians makes a conversion pass each column's rounding error on to the others."""

from pathlib import Path

import numpy as np
import pytest

from support import calibrating, gguf_files, hf_folders, qdist
from support.calibrating import CUT

NAME, ENTRY = "model.layers.0.self_attn.v_proj.weight", "blk.0.attn_v.weight"
EMPTY_ROW, DEAD_COLUMN = 3, 7


def prepare(width):
    """Returns the first layer's values and their inputs."""

    def add_zeros(arrays):
        arrays[NAME][EMPTY_ROW] = arrays["model.layers.0.input_layernorm.weight"][DEAD_COLUMN] = 0

    arrays = calibrating.write_model(edit=add_zeros, n_layers=1, width=width, ffn=32, head_dim=8)
    states = arrays["model.embed_tokens.weight"][calibrating.write_text(n_sequences=16).ravel()]
    states /= np.sqrt(np.mean(states**2, axis=1, keepdims=True) + 1e-6)
    return arrays[NAME], states * arrays["model.layers.0.input_layernorm.weight"]


def write_imatrices():
    calibrating.calibrate("with.gguf")
    sums = calibrating.tensors_of("with.gguf")[f"{ENTRY}.in_sum2"]
    gguf_files.write_imatrix("without.gguf", {ENTRY: sums})


def quantized(scheme, imatrix):
    output = "out.qd" if scheme.startswith("int") else "out.gguf"
    qdist.convert("model", output, "--rule", f"{NAME}={scheme}", "--imatrix", imatrix, "--force")
    if output == "out.gguf":
        return gguf_files.values(output)[ENTRY]
    qdist.restore(output, "back", "--force")
    return hf_folders.read("back")[NAME].array


@pytest.mark.parametrize(
    ("width", "schemes"),
    [
        (512, ["q2_k", "q6_k", "iq4_xs", "iq2_xs", "nvfp4", "int8"]),
        (480, ["q5_1", "int4:group=32:asym", "int4:group=96", "int4"]),
    ],
)
def test_the_outputs_error_falls(width, schemes):
    weights, inputs = prepare(width)
    write_imatrices()
    for scheme in schemes:
        plain, compensated = (quantized(scheme, imatrix) for imatrix in ("without.gguf", "with.gguf"))
        errors = [np.linalg.norm(inputs @ (weights - values).T) for values in (plain, compensated)]
        # These pass errors on only from one span of 256 columns to the next.
        assert errors[1] < (0.8 if scheme in ("iq2_xs", "nvfp4") else 0.3) * errors[0], scheme
        assert not compensated[EMPTY_ROW].any()


def test_the_codes_are_those_of_gptq():
    """With S as a plain root of the sums, which is near enough for the heavier columns."""
    weights, _ = prepare(256)
    calibrating.calibrate()
    ours, tensors = np.float64(quantized("int8", "i.gguf")), calibrating.tensors_of("i.gguf")
    order, factor = tensors["hessian.0.order"][0], np.zeros((256, 256))
    factor[np.triu_indices(256)] = tensors["hessian.0.factor"][0]
    root = factor * np.sqrt(tensors[f"{ENTRY}.in_sum2"][0, order] + 1e-9)
    inverse = np.linalg.cholesky(np.linalg.inv((root.T @ root)[::-1, ::-1])).T
    steps = np.array([np.diff(np.unique(row)).min(initial=1) for row in ours])
    targets, values, misses = np.float64(weights[:, order[::-1]]), ours[:, order[::-1]], []
    for i in range(128):
        misses.append(np.abs(np.clip(targets[:, i] / steps, -127, 127) - values[:, i] / steps))
        targets[:, i:] -= np.outer((targets[:, i] - values[:, i]) / inverse[i, i], inverse[i, i:])
    assert np.mean(np.array(misses) < 0.55) > 0.99


def test_several_blocks_of_a_hessian_give_the_same_bytes_on_any_ranks():
    calibrating.write_model(n_layers=1, width=32, ffn=4096 + 96)
    calibrating.write_text(n_sequences=2)
    command = "--scheme", "q4_0", "--calibrate", "text.npy", *CUT
    qdist.convert("model", "one.gguf", *command)
    qdist.convert("model", "three.gguf", *command, "--memory", "48MiB", ranks=3)
    assert Path("one.gguf").read_bytes() == Path("three.gguf").read_bytes()


def test_a_tall_matrix_fits_the_usual_memory():
    calibrating.write_model(n_layers=1, width=256, ffn=32, vocabulary=8192)
    calibrating.write_text()
    report = qdist.convert(
        "model", "out.gguf", "--scheme", "q4_0", "--calibrate", "text.npy", *CUT, "--dry-run"
    )
    assert report["memory_bytes"] < 32 << 20


def test_a_damaged_hessian_is_refused():
    prepare(64)
    calibrating.calibrate("sound.gguf")
    for name, index, value in [
        ("hessian.0.factor", 5, np.nan),
        ("hessian.0.factor", 5, 0.99),
        ("hessian.0.factor", -1, 0),
        ("hessian.0.order", 5, -1),
        ("hessian.0.order", slice(2), 0),
        (f"{ENTRY}.hessian", 0, 99),
    ]:
        Path("i.gguf").write_bytes(Path("sound.gguf").read_bytes())
        calibrating.tensors_of("i.gguf", "r+")[name][0, index] = value
        command = "convert", "model", "out.gguf", "--rule", f"{NAME}=q4_0", "--imatrix", "i.gguf"
        qdist.refuses(*command, saying=["hessian", "calibrate"])


def test_a_nan_is_found_in_its_place():
    def spoil(arrays):
        arrays[NAME][2, 300] = np.nan

    prepare(512)
    calibrating.calibrate()
    calibrating.write_model("bad", spoil, n_layers=1, width=512, ffn=32, head_dim=8)
    command = "convert", "bad", "out.gguf", "--scheme", "q4_k", "--imatrix", "i.gguf"
    qdist.refuses(*command, saying=[NAME, "NaN", "row 2, column 300"])
