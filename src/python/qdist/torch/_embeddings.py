"""Inference-only modules that decode the rows which they are asked for."""

import operator
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from qdist._archive import Archive, FilePath
from qdist._dtypes import AS_FLOAT32
from qdist._library import POOL_MODES
from qdist._reader import CacheInfo, Reader, as_bags
from qdist._tensors import TensorInfo
from qdist.torch._sources import check_float, open_reader, own_dtype, tensors_of


class Table(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """What Embedding and EmbeddingBag share."""

    _reader: Reader
    _output_like: torch.Tensor

    def __init__(
        self, info: TensorInfo, padding_idx: int | None, max_norm: None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        check_float(dtype)
        if max_norm is not None:
            raise ValueError(
                "max_norm rewrites rows, and an archive is read-only; renormalize the table first"
            )
        if len(info.shape) != 2 or not info.dtype.startswith(("F16", "BF16", "F32", "F64", "F8")):
            raise ValueError(f"{info.name!r} is {info.dtype} {info.shape}, but a table is a matrix of floats")
        self.num_embeddings, self.embedding_dim = info.shape
        if padding_idx is not None:
            if not -self.num_embeddings <= operator.index(padding_idx) < self.num_embeddings:
                raise ValueError(f"padding_idx is {padding_idx}, but there are {self.num_embeddings} rows")
            padding_idx %= self.num_embeddings
        self.padding_idx = padding_idx
        if dtype is None:
            dtype = torch.float32 if info.dtype.startswith("F8") else own_dtype(info)
        # As a buffer it follows .to() and .half() on the model, and so does the output.
        self.register_buffer("_output_like", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)

    def cache_info(self) -> CacheInfo:
        return self._reader.cache_info()

    def extra_repr(self) -> str:
        info = self._reader.info
        return f"{self.num_embeddings}, {self.embedding_dim}, name={info.name!r}, scheme={info.scheme!r}"


def _to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        raise RuntimeError("qdist's modules cannot be traced: the trace would hold these rows as constants")
    if tensor.is_nested:
        raise TypeError("qdist's modules take no nested tensors; pass flat ids, with offsets for bags")
    array: NDArray[Any] = tensor.numpy(force=True)
    return array


class Embedding(Table):
    """`torch.nn.Embedding` for inference, over the matrix `name`. It decodes only the rows asked for."""

    def __init__(
        self,
        source: Archive | FilePath,
        name: str,
        *,
        padding_idx: int | None = None,
        max_norm: None = None,
        dtype: torch.dtype | None = None,
        cache_bytes: int = 0,
    ) -> None:
        tensors = tensors_of(source)
        index = tensors.find(name)
        super().__init__(tensors.info(index), padding_idx, max_norm, dtype)
        self._reader, self._read_dtype = open_reader(tensors, index, self._output_like.dtype, cache_bytes)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self._reader.rows(_to_numpy(input))
        return torch.from_numpy(rows).view(self._read_dtype).to(self._output_like)


class EmbeddingBag(Table):
    """`torch.nn.EmbeddingBag` for inference, over the matrix `name`. It adds in float32."""

    def __init__(
        self,
        source: Archive | FilePath,
        name: str,
        *,
        mode: Literal["sum", "mean"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        max_norm: None = None,
        dtype: torch.dtype | None = None,
        cache_bytes: int = 0,
    ) -> None:
        if mode not in POOL_MODES:
            raise ValueError(
                f"mode must be 'sum' or 'mean', not {mode!r}; reduce an Embedding's rows instead"
            )
        tensors = tensors_of(source)
        index = tensors.find(name)
        super().__init__(tensors.info(index), padding_idx, max_norm, dtype)
        self.mode, self.include_last_offset = mode, include_last_offset
        self._reader = Reader(tensors, index, AS_FLOAT32, cache_bytes)

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if per_sample_weights is not None:
            if self.mode != "sum":
                raise ValueError("per_sample_weights needs mode='sum', as in torch")
            if per_sample_weights.requires_grad and torch.is_grad_enabled():
                raise RuntimeError("per_sample_weights would get no gradient; run under torch.no_grad()")
        ids, starts, weights = as_bags(
            _to_numpy(input),
            None if offsets is None else _to_numpy(offsets),
            None if per_sample_weights is None else _to_numpy(per_sample_weights.float()),
        )
        has_end = self.include_last_offset and offsets is not None
        bounds = starts if has_end else np.append(starts, ids.size)
        # The library checks offsets too, but only after they have been used here.
        if not bounds.size or (starts[:1] != 0).any() or (np.diff(bounds) < 0).any() or bounds[-1] > ids.size:
            raise ValueError(f"offsets must start at 0, and never fall or pass the {ids.size} ids")

        kept: slice | NDArray[np.intp] = slice(bounds[-1])
        if self.padding_idx is not None:
            kept = np.flatnonzero(ids[kept] != self.padding_idx)
            bounds = np.searchsorted(kept, bounds)
        pooled = self._reader.pool(
            ids[kept], bounds[:-1], mode=self.mode, weights=None if weights is None else weights[kept]
        )
        return torch.from_numpy(pooled).to(self._output_like)
