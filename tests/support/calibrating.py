"""Small Llamas whose inputs are correlated, texts of ids for them, and what an imatrix says."""

import gguf
import numpy as np

from support import llama_folders, qdist
from support.tensors import Tensor

VOCABULARY, LENGTH = 96, 32
CUT = "--context", LENGTH
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}


def arrays_for(settings, seed=0):
    generator, arrays = np.random.default_rng(seed), {}
    for name, tensor in llama_folders.tensors(settings, "F32").items():
        shape = tensor.array.shape
        values = generator.standard_normal(shape)
        if "embed" in name:
            values = values / 4 + values[:, :8] @ generator.standard_normal((8, shape[1]))
        arrays[name] = np.float32(np.exp(values / 2) if len(shape) == 1 else values / np.sqrt(shape[1]))
    return arrays


def write_model(folder="model", edit=None, seed=0, **sizes):
    """`edit` may change the arrays, which are returned."""
    settings = llama_folders.config(**{"width": 64, "ffn": 96, "vocabulary": VOCABULARY} | sizes)
    arrays = arrays_for(settings, seed)
    if edit:
        edit(arrays)
    llama_folders.write(folder, settings, {name: Tensor.of(array) for name, array in arrays.items()})
    return arrays


def write_text(path="text.npy", n_sequences=4, seed=0):
    ids = np.random.default_rng(seed).integers(VOCABULARY, size=n_sequences * LENGTH, dtype=np.int32)
    np.save(path, ids)
    return ids.reshape(n_sequences, LENGTH)


def command(output="i.gguf", *options, model="model", text="text.npy"):
    return "calibrate", model, "--text", text, *CUT, "-o", output, "--hessians", *options


def calibrate(output="i.gguf", *options, ranks=None, **inputs):
    return qdist.succeeds(*command(output, *options, **inputs), "--json", ranks=ranks).json()


def evaluate(*arguments, text="text.npy", **options):
    rest = "--against", "model", "--text", text, *CUT, "--json"
    return qdist.succeeds("evaluate", *arguments, *rest, **options).json()


def tensors_of(path, mode="r"):
    """With the mode r+, changes to them reach the file."""
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, mode).tensors}
