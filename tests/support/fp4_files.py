"""FP4 weights as checkpoints pack them, and their values in numpy."""

import numpy as np

from support import llama_folders
from support.tensors import NUMPY_TYPES, Tensor

LEVELS = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

COMPRESSED = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
CONFIGS = {
    "compressed mxfp4": COMPRESSED | {"format": "mxfp4-pack-quantized"},
    "compressed nvfp4": COMPRESSED | {"format": "nvfp4-pack-quantized"},
    "deepseek": {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
    "modelopt": None,
}
LAYOUTS = list(CONFIGS)


def _random_codes(shape, rng):
    pairs = rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
    return pairs, LEVELS[np.stack([pairs & 15, pairs >> 4], -1)].reshape(shape)


def mxfp4(shape, rng):
    """Codes, exponents and values."""
    pairs, levels = _random_codes(shape, rng)
    exponents = rng.integers(118, 122, (*shape[:-1], shape[-1] // 32), np.uint8)
    return pairs, exponents, np.ldexp(levels, exponents.repeat(32, -1).astype(int) - 127)


def nvfp4(shape, rng):
    """Codes, scales and the values without the global scale."""
    pairs, levels = _random_codes(shape, rng)
    scales = rng.uniform(100, 448, (*shape[:-1], shape[-1] // 16)).astype(NUMPY_TYPES["F8_E4M3"])
    return pairs, scales, levels * scales.astype(np.float32).repeat(16, -1)


def pack(layout, module, shape, rng):
    """A random module's tensors, and its weight's values."""
    if layout == "compressed mxfp4":
        pairs, scales, values = mxfp4(shape, rng)
        parts = {"weight_packed": pairs, "weight_scale": scales}
    elif layout == "deepseek":
        pairs, scales, values = mxfp4(shape, rng)
        parts = {"weight": pairs.view(np.int8), "scale": scales.view(NUMPY_TYPES["F8_E8M0"])}
    else:
        pairs, scales, values = nvfp4(shape, rng)
        divisor = np.float32([rng.uniform(1e4, 4e4)])
        values *= 1 / divisor
        if layout == "modelopt":
            parts = {"weight": pairs, "weight_scale_2": (1 / divisor).reshape(()), "input_scale": divisor}
        else:
            parts = {"weight_packed": pairs, "weight_global_scale": divisor, "input_global_scale": divisor}
        parts["weight_scale"] = scales
    return {f"{module}.{name}": Tensor.of(part) for name, part in parts.items()}, values


def packed_llama(layout, settings):
    """The arguments of llama_folders.write after the folder, and the values of the weights."""
    rng = np.random.default_rng(0)
    tensors, values = {}, {}
    for name, tensor in llama_folders.tensors(settings).items():
        if name.endswith("_proj.weight"):
            parts, values[name] = pack(layout, name.removesuffix(".weight"), tensor.shape, rng)
        else:
            parts, values[name] = {name: tensor}, tensor.array.astype(np.float32)
        tensors |= parts
    if layout != "modelopt":
        return (settings | {"quantization_config": CONFIGS[layout]}, tensors, {}), values
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = Tensor.of(np.float32([1]))
    return (settings, tensors, {"hf_quant_config.json": b'{"quantization": {"quant_algo": "NVFP4"}}'}), values


def gpt_oss_experts(name, n_experts, n_inputs, n_outputs, rng):
    """The blocks and scales of a stack, and its values as the float checkpoint has them."""
    pairs, exponents, values = mxfp4((n_experts, n_outputs, n_inputs), rng)
    blocks = pairs.reshape(n_experts, n_outputs, -1, 16)
    tensors = {f"{name}_blocks": Tensor.of(blocks), f"{name}_scales": Tensor.of(exponents)}
    return tensors, np.ascontiguousarray(values.transpose(0, 2, 1))
