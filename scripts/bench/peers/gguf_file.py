"""GGUF files for the comparisons with llama.cpp, through its own Python package."""

from pathlib import Path

import gguf
import numpy as np

from bench.process import BenchError


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_random_imatrix(model: Path, output: Path) -> None:
    """Log-normal, as a model that was never trained has no importance to measure."""
    generator, writer = np.random.default_rng(0), gguf.GGUFWriter(output, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["random"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model).tensors}
    for tensor in tensors.values():
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1:
            sums = np.exp(generator.standard_normal((1, int(tensor.shape[0])), np.float32))
            sums /= sums.mean()
            # qdist refuses an imatrix whose queries could not have come from the layer's norm.
            if tensor.name.endswith("attn_q.weight"):
                sums *= np.square(tensors[tensor.name.replace("attn_q", "attn_norm")].data)
            writer.add_tensor(f"{tensor.name}.in_sum2", sums)
            writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    _finish(writer)


def imatrix_differences(ours: Path, theirs: Path) -> tuple[float, float]:
    """The largest relative difference of a tensor's sums, and of one column's, among the peer's entries."""
    own, peer = ({t.name: t.data for t in gguf.GGUFReader(path).tensors} for path in (ours, theirs))
    if missing := sorted(peer.keys() - own.keys()):
        raise BenchError(f"qdist's imatrix lacks {missing}")
    of_tensors, of_columns = [], []
    for name in peer:
        if name.endswith(".in_sum2"):
            sums = peer[name].astype(np.float64).ravel()
            differences = np.abs(own[name].ravel() - sums)
            of_tensors.append(np.linalg.norm(differences) / np.linalg.norm(sums))
            of_columns.append(np.max(differences[sums > 0] / sums[sums > 0]))
    return float(np.max(of_tensors)), float(np.max(of_columns))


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
