"""GGUF files and importance matrices, through llama.cpp's own Python package."""

import re
import struct
from pathlib import Path

import gguf
import numpy as np

BLOCK_SCHEMES = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"]
CODEBOOK_SCHEMES = ["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"]
LOW_BIT_SCHEMES = ["q2_k", "q3_k", "iq4_nl", "iq4_xs", *CODEBOOK_SCHEMES, "tq1_0", "tq2_0"]
FP4_SCHEMES = ["mxfp4", "nvfp4"]
ALL_SCHEMES = BLOCK_SCHEMES + LOW_BIT_SCHEMES + FP4_SCHEMES


def type_of(scheme):
    return gguf.GGMLQuantizationType[scheme.upper()]


def write(path, arrays, architecture="llama", prepare=None, **options):
    """An array may be paired with the scheme that the package is to quantize it to, or whose blocks it is."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if prepare:
        prepare(writer)
    for name, array in arrays.items():
        if isinstance(array, tuple):
            data, kind = array[0], type_of(array[1])
            writer.add_tensor(
                name, data if data.dtype == np.uint8 else gguf.quantize(data, kind), raw_dtype=kind
            )
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def values(path):
    return {
        t.name: gguf.dequantize(t.data, t.tensor_type).reshape(t.shape[::-1])
        for t in gguf.GGUFReader(path).tensors
        if t.tensor_type != gguf.GGMLQuantizationType.I32
    }


def types(path):
    return {t.name: t.tensor_type.name.lower() for t in gguf.GGUFReader(path).tensors}


def entries(path):
    return {
        key: field.contents()
        for key, field in gguf.GGUFReader(path).fields.items()
        if not key.startswith("GGUF.")
    }


def write_imatrix(path, sums):
    def describe(writer):
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["text"])
        writer.add_uint32("imatrix.chunk_count", 1)
        writer.add_uint32("imatrix.chunk_size", 1)

    arrays = {f"{name}.in_sum2": np.atleast_2d(np.float32(array)) for name, array in sums.items()}
    arrays |= {
        f"{name}.counts": np.ones((len(np.atleast_2d(array)), 1), np.float32) for name, array in sums.items()
    }
    write(path, arrays, prepare=describe)


def plausible_sums(model_path, spread=1.0):
    """Log-normal sums for each matrix of the layers. Those of attention's inputs suit the layer's norm."""
    generator, tensors = np.random.default_rng(0), {t.name: t for t in gguf.GGUFReader(model_path).tensors}
    sums = {}
    for name, tensor in tensors.items():
        if "blk." not in name or not name.endswith("weight") or len(tensor.shape) < 2 or "conv" in name:
            continue
        rows = np.exp(
            spread * generator.standard_normal((int(np.prod(tensor.shape[2:])), int(tensor.shape[0])))
        )
        sums[name] = rows / rows.mean()
        norm = tensors.get(re.sub(r"attn_(q|k|v|qkv|q_a|kv_a_mqa)\.", "attn_norm.", name))
        if norm is not None and norm is not tensor and norm.n_elements == tensor.shape[0]:
            sums[name] *= np.square(norm.data)
    return sums


def write_older_imatrix(path, sums):
    records = (
        struct.pack("<i", len(name))
        + name.encode()
        + struct.pack("<ii", 1, array.size)
        + np.float32(array).tobytes()
        for name, array in sums.items()
    )
    Path(path).write_bytes(struct.pack("<i", len(sums)) + b"".join(records))
