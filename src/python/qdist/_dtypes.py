"""Which type an array gets."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qdist._tensors import TensorList

_IN_NUMPY = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}

# NumPy with ml_dtypes, and torch, agree on these names.
TYPE_NAMES = _IN_NUMPY | {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class Decoding(NamedTuple):
    """Whether the library gives the tensor's own dtype or F32, and the type of the array that takes it."""

    is_own: bool
    dtype: np.dtype[Any]


AS_FLOAT32 = Decoding(False, np.dtype(np.float32))


def as_bits(tensors: TensorList, index: int) -> Decoding:
    """The tensor's own bytes as unsigned integers, which can carry the types that NumPy lacks."""
    return Decoding(True, np.dtype(f"u{(tensors.describe(index).dtype_bits + 7) // 8}"))


def choose_decoding(tensors: TensorList, index: int, dtype: DTypeLike | None) -> Decoding:
    description = tensors.describe(index)
    own = description.dtype.decode()
    if own in _IN_NUMPY:
        default = Decoding(True, np.dtype(_IN_NUMPY[own]))
    else:
        default = AS_FLOAT32 if description.is_float else as_bits(tensors, index)
    if dtype is None:
        return default

    wanted = np.dtype(dtype)
    if wanted == default.dtype:
        return default
    if wanted == np.float32 and description.is_float:
        return AS_FLOAT32
    if wanted.name == TYPE_NAMES.get(own) and wanted.isnative:
        return Decoding(True, wanted)
    raise TypeError(
        f"{tensors.name(index)!r} is {own} and cannot be read as {wanted}; leave dtype out, and call astype"
    )
