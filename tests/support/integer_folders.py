"""Folders of GPTQ and AWQ with random codes, and of the modules that other libraries packed."""

import json
from pathlib import Path

import numpy as np

from support import hf_folders, llama_folders, safetensors_files, tokenizer_files
from support.tensors import NUMPY_TYPES, Tensor

SAMPLES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("data/integers/*.safetensors"))}
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}


def _words(fields, bits, order=None):
    """Packs each row."""
    if order:
        fields = fields.reshape(len(fields), -1, 8)[..., order].reshape(fields.shape)
    stream = np.unpackbits(fields.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(len(fields), -1), axis=1, bitorder="little").view("<i4")


def module(shape, settings, seed=0, dtype="F16", scales=None):
    """Its parts by suffix, and its values."""
    random, (n_rows, n_cols), bits = np.random.default_rng(seed), shape, settings["bits"]
    g_idx = np.arange(n_cols, dtype=np.int32) // (
        n_cols if settings["group_size"] < 0 else settings["group_size"]
    )
    groups = (n_rows, g_idx[-1] + 1)
    if settings.get("desc_act") and not settings.get("static_groups"):
        random.shuffle(g_idx)
    codes = random.integers(0, 1 << bits, shape, np.int16)
    zeros = np.full(groups, 1 << bits - 1, np.int16)
    if not settings.get("sym"):
        zeros = random.integers(0, 1 << bits, groups, np.int16)
    scales = random.uniform(0.08, 0.16, groups) / (1 << bits) if scales is None else scales
    scales = np.broadcast_to(scales, groups).astype(NUMPY_TYPES[dtype])
    if settings["quant_method"] == "awq":
        parts = {"qweight": _words(codes.T, 4, AWQ_ORDER), "qzeros": _words(zeros.T, 4, AWQ_ORDER)}
    else:
        parts = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits), "g_idx": g_idx}
        if settings.get("checkpoint_format") != "gptq_v2":
            parts["qzeros"] = (
                _words(zeros.T - 1 & 7, 3)
                if bits == 3
                else parts["qzeros"] - np.int32(0xFFFFFFFF // ((1 << bits) - 1))
            )
    values = (codes - zeros[:, g_idx]) * scales.astype(np.float32)[:, g_idx]
    return {suffix: Tensor.of(part) for suffix, part in (parts | {"scales": scales.T}).items()}, values


def quantize(floats, settings_of, **options):
    """Replaces the layers' projections. Gives the tensors, and the values of those weights."""
    tensors, values = {}, {}
    for seed, (name, tensor) in enumerate(floats.items()):
        if not name.endswith("_proj.weight"):
            tensors[name] = tensor
            continue
        parts, values[name] = module(tensor.shape, settings_of(name), seed, **options)
        tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    return tensors, values


def llama(folder, settings, edit=None, declared=None, side_files=None, sizes=None, **options):
    """Writes a Llama, whose tensors `edit` may change first, and gives the values of its packed weights."""
    config = llama_folders.config(**{"n_layers": 1} | (sizes or {}))
    tensors, values = quantize(llama_folders.tensors(config, "F16"), lambda _: settings, **options)
    if edit:
        edit(tensors)
    if declared != {}:
        config["quantization_config"] = settings | (declared or {})
    files = {"tokenizer.json": tokenizer_files.byte_level()} | (side_files or {})
    llama_folders.write(
        folder, config, tensors, {name: json.dumps(text).encode() for name, text in files.items()}
    )
    return values


def write_sample(name, edit=None, folder="in", **config):
    """Gives the tensor that its library decodes it to."""
    tensors = safetensors_files.read(SAMPLES[name])
    expected = tensors.pop("expected")
    if edit:
        edit(tensors)
    config["quantization_config"] = json.loads(
        safetensors_files.read_metadata(SAMPLES[name])["quantization_config"]
    )
    hf_folders.write(folder, tensors, 1, {"config.json": json.dumps(config).encode()})
    return expected
