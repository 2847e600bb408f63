"""An imatrix with the scaled schemes and compressed-tensors' FP4."""

from pathlib import Path

import numpy as np
import pytest

from support import gguf_files, llama_folders, qdist, safetensors_files
from support.archive_reader import Archive
from support.qdist import WRONG_USAGE
from support.tensors import relative_error

DOWN = "model.layers.0.mlp.down_proj.weight"
GUIDED = "--imatrix", "i.gguf"


def write_model(ffn=256, dtype="BF16"):
    """Only DOWN has an entry. Returns its values, and the weights of their errors."""
    settings = llama_folders.config(1, width=128, ffn=ffn)
    tensors = llama_folders.write("model", settings, llama_folders.tensors(settings, dtype))
    sums = np.exp(np.random.default_rng(0).normal(0, 3, ffn))
    gguf_files.write_imatrix("i.gguf", {"blk.0.ffn_down.weight": sums})
    return tensors[DOWN].cast("F32").array, np.sqrt(sums)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ("int4", "BF16"),
        ("int4:group=32:asym", "F16"),
        ("int8", "BF16"),
        ("fp8", "F32"),
        ("nvfp4", "BF16"),
        ("mxfp4", "BF16"),
    ],
)
def test_a_folder_has_less_weighted_error_and_passes_verify(scheme, dtype):
    source, weights = write_model(dtype=dtype)
    errors = []
    for folder, options in ("plain", ()), ("out", GUIDED):
        qdist.convert("model", folder, "--to", "hf", "--scheme", scheme, *options)
        qdist.convert(folder, f"{folder}.safetensors", "--scheme", "f32")
        decoded = safetensors_files.read(f"{folder}.safetensors")[DOWN].array
        errors.append(relative_error(decoded * weights, source * weights))
    assert errors[1] < (0.99 if scheme == "mxfp4" else 0.85) * errors[0]
    qdist.verify("out", "--against", "model")


@pytest.mark.parametrize("scheme", ["int4:group=4096:asym", "int4:group=6", "int8"])
def test_long_and_ragged_groups_are_the_same_however_they_are_computed(scheme):
    source, weights = write_model(ffn=2101)
    qdist.convert("model", "plain.qd", "--scheme", scheme)
    qdist.convert("model", "a.qd", "--scheme", scheme, *GUIDED)
    options = {"env": {"QDIST_ISA": "scalar"}, "ranks": 2 if scheme == "int8" else None}
    qdist.convert("model", "b.qd", "--scheme", scheme, *GUIDED, "--memory", "16M", **options)
    assert Path("a.qd").read_bytes() == Path("b.qd").read_bytes()
    plain, guided = (
        relative_error(Archive(path).values(DOWN) * weights, source * weights)
        for path in ("plain.qd", "a.qd")
    )
    assert guided < 0.95 * plain


def test_groups_down_columns_are_not_guided():
    write_model()
    command = "convert", "model", "out.qd", "--scheme", "int4:axis=0", *GUIDED
    qdist.refuses(*command, saying=["would change nothing", "along rows"], status=WRONG_USAGE)
    gguf_files.write_imatrix(
        "i.gguf", {"blk.0.ffn_down.weight": range(256), "blk.0.ffn_up.weight": range(128)}
    )
    notes = qdist.convert(*command[1:], "--rule", "*up_proj*=int4")["notes"]
    assert any("not guided" in note and "down_proj" in note for note in notes)
