"""One tensor's values: whole, by row, or pooled."""

import ctypes
import math
import operator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qdist import _library
from qdist._dtypes import Decoding
from qdist._library import Handle, c
from qdist._tensors import TensorInfo, TensorList


@dataclass(frozen=True, kw_only=True)
class CacheInfo:
    """A reader's row cache. All zeros if it has none."""

    hits: int
    misses: int
    rows: int
    max_rows: int
    max_bytes: int

    @property
    def hit_rate(self) -> float:
        return self.hits / (self.hits + self.misses or 1)


def as_indices(values: ArrayLike, what: str) -> NDArray[np.int64]:
    """Always a copy, so that no other thread can change an index after the library has checked it."""
    array = np.asarray(values)
    # NumPy makes floats of an empty list.
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers of at most 64 bits, not {array.dtype}")
    if array.size and array.dtype.kind == "u" and int(array.max()) >= 2**63:
        raise IndexError(f"{array.max()} is out of range for {what}")
    return array.astype(np.int64, order="C")


def as_bags(
    ids: ArrayLike, offsets: ArrayLike | None, weights: ArrayLike | None
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32] | None]:
    """Flat ids, where each bag starts, and flat weights."""
    ids = as_indices(ids, "ids")
    if offsets is None and ids.ndim == 2:
        offsets = np.arange(ids.shape[0]) * ids.shape[1]
    elif offsets is None or ids.ndim != 1 or np.ndim(offsets) != 1:
        raise ValueError("bags are 1-D ids with 1-D offsets, or 2-D ids without offsets")
    if weights is not None:
        weights = np.asarray(weights).astype(np.float32, order="C", casting="same_kind")
        if weights.shape != ids.shape:
            raise ValueError(f"the weights have the shape {weights.shape}, but the ids have {ids.shape}")
        weights = weights.ravel()
    return ids.ravel(), as_indices(offsets, "offsets"), weights


class Reader:
    """One tensor, ready to be decoded. It comes from `Archive.reader`, and outlives the archive's closing."""

    def __init__(self, tensors: TensorList, index: int, decoding: Decoding, cache_bytes: int = 0) -> None:
        if not 0 <= operator.index(cache_bytes) < 2**64:
            raise ValueError(f"cache_bytes must be from 0 to 2**64 - 1, not {cache_bytes}")
        self._tensors, self._index, self._decoding, self._cache_bytes = tensors, index, decoding, cache_bytes
        self._info = tensors.info(index)
        self._bits = tensors.describe(index).dtype_bits
        flags = _library.OWN_DTYPE if decoding.is_own else 0
        options = _library.ReaderOptions(flags=flags, cache_bytes=cache_bytes)
        pointer = ctypes.c_void_p()
        c.qdist_reader_open(tensors.handle, index, options, pointer)
        self._handle = Handle(pointer, c.qdist_reader_close)

    def _array_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """F4 and F6 values stay packed in bytes: along the last axis if that fills them, or else flat."""
        if self._bits % 8 == 0:
            return shape
        if shape and shape[-1] * self._bits % 8 == 0:
            return (*shape[:-1], shape[-1] * self._bits // 8)
        return ((math.prod(shape) * self._bits + 7) // 8,)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._tensors, self._index, self._decoding, self._cache_bytes)

    def __repr__(self) -> str:
        return f"<qdist.Reader of {self._info.name!r} in {self._tensors.path!r}>"

    @property
    def info(self) -> TensorInfo:
        return self._info

    def read(self) -> NDArray[Any]:
        """The whole tensor, in a new array."""
        result = np.empty(self._array_shape(self._info.shape), self._decoding.dtype)
        c.qdist_read_all(self._handle, result.ctypes.data, result.nbytes)
        return result

    def rows(self, ids: ArrayLike) -> NDArray[Any]:
        """`self.read()[ids]`, decoding only those rows. A negative id raises IndexError."""
        ids = as_indices(ids, "ids")
        result = np.empty(ids.shape + self._array_shape(self._info.shape[1:]), self._decoding.dtype)
        c.qdist_read_rows(self._handle, ids.ctypes.data, ids.size, result.ctypes.data, result.nbytes)
        return result

    def pool(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: Literal["sum", "mean"] = "sum",
        weights: ArrayLike | None = None,
    ) -> NDArray[np.float32]:
        """One row for each bag: the sum of its rows times their weights, for "mean" over their number.

        Bag b is `ids[offsets[b]:offsets[b + 1]]`, and the last one runs to the end. Without offsets, each row
        of 2-D ids is a bag. An empty bag gives zeros.
        """
        if mode not in _library.POOL_MODES:
            raise ValueError(f"mode must be 'sum' or 'mean', not {mode!r}")
        if self._decoding.dtype != np.float32:
            raise TypeError(f"pooling {self._info.name!r} needs a reader opened with dtype='float32'")
        ids, offsets, weights = as_bags(ids, offsets, weights)
        bags = _library.Bags(
            ids=ids.ctypes.data,
            n_ids=ids.size,
            offsets=offsets.ctypes.data,
            n_bags=offsets.size,
            weights=None if weights is None else weights.ctypes.data,
            mode=_library.POOL_MODES[mode],
        )
        result = np.empty((offsets.size, *self._info.shape[1:]), np.float32)
        c.qdist_pool(self._handle, bags, result.ctypes.data, result.nbytes)
        return result

    def cache_info(self) -> CacheInfo:
        cache = _library.CacheInfo()
        c.qdist_describe_cache(self._handle, cache)
        return CacheInfo(
            hits=cache.n_hits,
            misses=cache.n_misses,
            rows=cache.n_rows,
            max_rows=cache.max_rows,
            max_bytes=cache.n_bytes,
        )
