"""For each sink, a source that it accepts, with enough slices to be interrupted."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support import (
    fbtt_files,
    hdf5_files,
    hf_folders,
    llama_folders,
    marian_files,
    nemo_files,
    qdist,
    safetensors_files,
)
from support.tensors import Tensor, gaussian

N_SLICES = 6


def _write_folder(path, tensors):
    hf_folders.write(path, tensors, side_files={"config.json": b"{}", "tokenizer.model": b"words"})


def _write_one_matrix(path, tensors):
    rows = np.concatenate([tensor.array for tensor in tensors.values()])
    safetensors_files.write(path, {"w": Tensor.of(rows)})


def _write_keras(path, tensors):
    weights = io.BytesIO()
    hdf5_files.write(weights, tensors)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("metadata.json", '{"keras_version": "3"}')
        file.writestr("config.json", "{}")
        file.writestr("model.weights.h5", weights.getvalue())


def _write_nemo(path, tensors):
    safetensors_files.write(f"{path}.plain", tensors)
    qdist.convert(f"{path}.plain", f"{path}.pt", "--force")
    weights = Path(f"{path}.pt").read_bytes()
    nemo_files.pack(path, {nemo_files.CONFIG: b"target: a.Model\n", nemo_files.WEIGHTS: weights})


def _write_fbtt(path, tensors):
    module = fbtt_files.with_cache(fbtt_files.random_module([3, 4], [2, 4], [5]), n_columns=8)
    safetensors_files.write(path, fbtt_files.tensors_of(fbtt_files.under("emb", module)) | tensors)


def _write_marian(path, tensors):
    arrays = {f"{name}_W": tensor.array for name, tensor in tensors.items()}
    marian_files.save(path, {name: np.resize(a, (max(len(a), 64), a.shape[1])) for name, a in arrays.items()})


def _write_llama(path, tensors):
    rows = np.concatenate([tensor.array for tensor in tensors.values()]).reshape(-1, 256)
    settings = llama_folders.config(n_layers=1, ffn=256, vocabulary=len(rows), tie_word_embeddings=True)
    weights = llama_folders.tensors(settings | {"vocab_size": 1}, "F16", seed=rows[0].tobytes().hex())
    llama_folders.write(path, settings, weights | {"model.embed_tokens.weight": Tensor.of(rows)})


SOURCES = {
    "llama": _write_llama,
    "folder": _write_folder,
    "matrix": _write_one_matrix,
    "keras": _write_keras,
    "nemo": _write_nemo,
    "fbtt": _write_fbtt,
    "marian": _write_marian,
}


@dataclass(frozen=True)
class Sink:
    name: str
    source: str = "folder"
    options: tuple = ()

    def command(self, folder, output="out"):
        """`folder` is one that write_sources has filled."""
        return ["convert", Path(folder, f"input-{self.source}"), output, "--to", self.name, *self.options]

    def __str__(self):
        return self.name


ONLY_READ = {"deepspeed", "verl", "meta"}
ARCHIVE = Sink("qd", options=("--scheme", "int8"))
HF = Sink("hf", options=("--shard-size", "10MB"))
SINKS = [
    ARCHIVE,
    HF,
    *map(Sink, ["safetensors", "hf-bin", "h5", "pt", "dcp", "zarr", "npz"]),
    Sink("hf", "llama", ("--scheme", "int4:asym")),
    Sink("gguf", "llama", ("--scheme", "q4_k_m")),
    Sink("npy", "matrix"),
    Sink("keras", "keras"),
    Sink("megatron", "llama"),
    Sink("nemo", "nemo"),
    Sink("nemo-dir", "nemo"),
    Sink("fbtt", "fbtt", ("--fbtt", "rows=11:q=2x4")),
    Sink("marian", "marian", ("--scheme", "packed8avx2")),
    Sink("marian-upstream", "marian", ("--scheme", "packed8avx512")),
]


def write_sources(folder, seed=0, row_counts=(1024, 1024, 1024), n_columns=4096):
    """Those of two seeds have the same headers and sizes."""
    tensors = {
        f"layers.{i}.weight": gaussian(n_rows, n_columns, dtype="F16", seed=(seed, i))
        for i, n_rows in enumerate(row_counts)
    }
    for name, write in SOURCES.items():
        write(Path(folder, f"input-{name}"), tensors)
