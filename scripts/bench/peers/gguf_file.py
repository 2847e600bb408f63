"""GGUF files for the comparisons with llama.cpp, through its own Python package."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gpt2(folder: Path, output: Path) -> None:
    """qdist has no row for this architecture, but it is a real model whose width suits the K-quants."""
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    writer = gguf.GGUFWriter(output, "gpt2")
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_ctx"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges(tokenizer["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, array in load_file(folder / "model.safetensors").items():
        if gguf_name := names.get_name(name, try_suffixes=(".weight", ".bias")):
            writer.add_tensor(gguf_name, np.ascontiguousarray(array.T) if name.startswith("h.") else array)
    _finish(writer)


def write_random_imatrix(model: Path, output: Path) -> None:
    """Log-normal, as a model that was never trained has no importance to measure."""
    generator, writer = np.random.default_rng(0), gguf.GGUFWriter(output, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["random"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1:
            writer.add_tensor(
                f"{tensor.name}.in_sum2",
                np.exp(generator.standard_normal((1, int(tensor.shape[0])), np.float32)),
            )
            writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    _finish(writer)


def error_ratios(source: Path, ours: Path, theirs: Path, imatrix: Path | None) -> list[float]:
    """For each quantized tensor, our error over theirs, with each column weighted by the imatrix."""
    sums = {tensor.name: tensor.data for tensor in gguf.GGUFReader(imatrix).tensors} if imatrix else {}
    originals, *files = (
        {t.name: t for t in gguf.GGUFReader(path).tensors} for path in (source, ours, theirs)
    )
    ratios = []
    for name, original in originals.items():
        if files[1][name].tensor_type != original.tensor_type:
            values, weights = (
                gguf.dequantize(original.data, original.tensor_type),
                np.sqrt(sums.get(f"{name}.in_sum2", 1)),
            )
            decoded = (gguf.dequantize(file[name].data, file[name].tensor_type) for file in files)
            our_error, their_error = (
                np.square((d - values) * weights).sum(dtype=np.float64) for d in decoded
            )
            ratios.append(float(np.sqrt(our_error / their_error)))
    return ratios
