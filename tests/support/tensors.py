"""Tensors as a dtype, a shape and bytes, and seeded ways to make them."""

import hashlib
import math
import zlib

import ml_dtypes
import numpy as np

NUMPY_TYPES = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "U16": np.uint16,
    "I16": np.int16,
    "U32": np.uint32,
    "I32": np.int32,
    "U64": np.uint64,
    "I64": np.int64,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "C64": np.complex64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
BITS = {name: 8 * np.dtype(kind).itemsize for name, kind in NUMPY_TYPES.items()} | SUB_BYTE_BITS
WIDE_FLOATS = ["F16", "BF16", "F32", "F64"]


class Tensor:
    def __init__(self, dtype, shape, data):
        assert 8 * len(data) == math.prod(shape) * BITS[dtype]
        self.dtype, self.shape, self.data = dtype, list(shape), bytes(data)

    @classmethod
    def of(cls, array):
        array = np.asarray(array)
        native = array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else array.dtype
        (dtype,) = (name for name, kind in NUMPY_TYPES.items() if np.dtype(kind) == native)
        return cls(dtype, array.shape, array.astype(native).tobytes())

    @property
    def array(self):
        return np.frombuffer(self.data, NUMPY_TYPES[self.dtype]).reshape(self.shape)

    @property
    def fingerprint(self):
        return {"dtype": self.dtype, "shape": self.shape, "sha256": hashlib.sha256(self.data).hexdigest()}

    def cast(self, dtype):
        return Tensor.of(self.array.astype(NUMPY_TYPES[dtype]))

    def with_value(self, index, value):
        array = self.array.copy()
        array[index] = value
        return Tensor.of(array)

    def __eq__(self, other):
        return (self.dtype, self.shape, self.data) == (other.dtype, other.shape, other.data)

    def __repr__(self):
        return f"<{self.dtype} {self.shape} {self.fingerprint['sha256'][:8]}>"


def _generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def gaussian(*shape, dtype="BF16", seed=0):
    values = _generator(shape, seed).standard_normal(shape, np.float32) * np.float32(0.02)
    return Tensor.of(np.asarray(values).astype(NUMPY_TYPES[dtype]))


def random_bits(dtype, *shape, seed=0):
    """Any bit pattern that the dtype allows, so NaNs with payloads too."""
    n_bytes = math.prod(shape) * BITS[dtype] // 8
    data = _generator(dtype, shape, seed).integers(0, 2 if dtype == "BOOL" else 256, n_bytes, np.uint8)
    return Tensor(dtype, shape, data.tobytes())


def small_model():
    return {
        "embed.weight": gaussian(96, 160),
        "layers.0.attn.weight": gaussian(160, 160),
        "layers.0.attn.bias": gaussian(160, dtype="F32"),
        "layers.0.mlp.weight": gaussian(130, 257, dtype="F16"),
        "layers.0.norm.weight": gaussian(160),
        "lm_head.weight": gaussian(96, 160, dtype="F32", seed=1),
        "steps": random_bits("I64"),
    }


SMALL_MODEL_MATRICES = {"embed.weight", "layers.0.attn.weight", "layers.0.mlp.weight", "lm_head.weight"}


def fingerprints(tensors):
    return {name: tensor.fingerprint for name, tensor in tensors.items()}


def relative_error(decoded, source):
    decoded, source = (np.asarray(array).astype(np.float64).ravel() for array in (decoded, source))
    difference = np.linalg.norm(decoded - source)
    return float(difference and difference / np.linalg.norm(source))
