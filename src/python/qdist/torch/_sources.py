"""Readers whose arrays can be viewed as torch's dtypes."""

import torch

from qdist._archive import Archive, FilePath, open
from qdist._dtypes import AS_FLOAT32, TYPE_NAMES, as_bits
from qdist._reader import Reader
from qdist._tensors import TensorInfo, TensorList


def tensors_of(source: Archive | FilePath) -> TensorList:
    return (source if isinstance(source, Archive) else open(source))._tensors


def own_dtype(info: TensorInfo) -> torch.dtype:
    is_paired = info.dtype == "F4" and info.shape and info.shape[-1] % 2 == 0
    dtype = getattr(torch, "float4_e2m1fn_x2" if is_paired else TYPE_NAMES.get(info.dtype, ""), None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(
            f"{info.name!r} is {info.dtype} of the shape {info.shape}, which torch {torch.__version__} "
            "cannot hold; read it with qdist.open"
        )
    return dtype


def check_float(dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point type of torch, not {dtype!r}")


def open_reader(
    tensors: TensorList, index: int, dtype: torch.dtype | None, cache_bytes: int = 0
) -> tuple[Reader, torch.dtype]:
    """The reader whose values are closest once cast to `dtype`, and the type that its arrays really have."""
    info = tensors.info(index)
    is_cast = dtype is not None and str(dtype) != f"torch.{TYPE_NAMES.get(info.dtype)}"
    if is_cast and tensors.describe(index).is_float:
        return Reader(tensors, index, AS_FLOAT32, cache_bytes), torch.float32
    return Reader(tensors, index, as_bits(tensors, index), cache_bytes), own_dtype(info)
