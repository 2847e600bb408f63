"""Sources that are quantized in ways that qdist copies and does not decode."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import hf_folders, llama_folders, qdist
from support.tensors import Tensor, gaussian

WEIGHT = "model.layers.0.mlp.down_proj.weight"
OUTPUTS = [["out.gguf"], ["out", "--to", "hf", "--scheme", "int8"]]


def write(quantization, changes=None):
    settings = llama_folders.config(n_layers=1, quantization_config=quantization)
    return llama_folders.write("in", settings, llama_folders.tensors(settings) | (changes or {}))


@pytest.mark.parametrize("output", [*OUTPUTS, ["out.qd", "--scheme", "int8"], ["o.pt", "--scheme", "f16"]])
def test_nibbles_under_a_float_type_are_never_rounded(output):
    changes = {WEIGHT: gaussian(32768, 1), f"{WEIGHT}.absmax": gaussian(2048, dtype="F32")}
    tensors = write({"quant_method": "bitsandbytes"}, changes)
    qdist.refuses("convert", "in", *output, saying=[WEIGHT, "bitsandbytes"])
    qdist.convert("in", "copy.qd")
    qdist.restore("copy.qd", "back")
    assert hf_folders.read("back") == tensors


def test_the_peaks_of_nibbles_are_never_cast():
    codes = Tensor.of(np.zeros((65536, 1), np.uint8))
    tensors = write(
        {"quant_method": "bitsandbytes"}, {WEIGHT: codes, f"{WEIGHT}.absmax": gaussian(2048, dtype="F32")}
    )
    qdist.refuses("convert", "in", "in.qd", "--rule", "*.absmax=f16", saying=[WEIGHT, "bitsandbytes"])
    qdist.convert("in", "in.qd")
    qdist.refuses("restore", "in.qd", "back", "--dtype", "f16", saying=[WEIGHT, "bitsandbytes"])
    qdist.restore("in.qd", "back")
    assert hf_folders.read("back")[f"{WEIGHT}.absmax"] == tensors[f"{WEIGHT}.absmax"]


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(
    ("quantization", "saying"),
    [
        ({"quant_method": "fp_quant"}, "fp_quant"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotations"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, "bitmask"),
    ],
)
def test_floats_that_mean_something_else_are_refused(quantization, saying, output):
    write(quantization, {f"{WEIGHT}_scale": gaussian(256, 1)})
    qdist.refuses("convert", "in", *output, saying=["config.json", saying])


def test_floats_beside_their_scales_are_the_weights():
    calibration = {
        f"{WEIGHT}_scale": gaussian(256, 1),
        f"{WEIGHT}_zero_point": Tensor.of(np.zeros((256, 1), "i1")),
    }
    tensors = write({"quant_method": "compressed-tensors", "quantization_status": "frozen"}, calibration)
    qdist.convert("in", "out", "--to", "hf", "--scheme", "bf16")
    assert hf_folders.read("out") == {
        name: tensor for name, tensor in tensors.items() if name not in calibration
    }
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    qdist.convert("in", "in.qd")
    assert set(qdist.column(qdist.verify("in.qd", "--against", "in"), "rel_error")) == set(tensors)
