"""An archive as a mapping."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from qdist._dtypes import choose_decoding
from qdist._files import SideFiles
from qdist._reader import Reader
from qdist._tensors import TensorInfo, TensorList

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_ReadersByRequest = dict[tuple[str, np.dtype[Any] | None], Reader]


class Archive(Mapping[str, NDArray[Any]]):
    """Maps names to arrays, in the archive's order. Each access decodes a new array. It comes from `open`."""

    def __init__(self, tensors: TensorList) -> None:
        self._path = tensors.path
        # One attribute, so that closing is one step and no other thread can add a reader after it.
        self._state: tuple[TensorList, _ReadersByRequest] | None = (tensors, {})

    def _open_state(self) -> tuple[TensorList, _ReadersByRequest]:
        state = self._state
        if state is None:
            raise ValueError(f"{self._path!r} is closed")
        return state

    @property
    def _tensors(self) -> TensorList:
        return self._open_state()[0]

    def close(self) -> None:
        """Arrays, readers and calls under way in other threads are not affected."""
        self._state = None

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Archive, (self._tensors,)

    def __repr__(self) -> str:
        return f"<{'' if self._state else 'closed '}qdist.Archive {self._path!r}>"

    # Mapping's own comparison would decode every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[str]:
        return (self._tensors.name(index) for index in range(len(self)))

    def __contains__(self, name: object) -> bool:
        try:
            self._tensors.find(name)
        except KeyError:
            return False
        return True

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.read(name)

    @property
    def files(self) -> Mapping[str, bytes]:
        """The side files, such as "config.json"."""
        return SideFiles(self._tensors)

    @property
    def fingerprint(self) -> int:
        """A hash of the archive's checksums: equal for copies, and different for any other archive."""
        return self._tensors.fingerprint

    def info(self, name: str) -> TensorInfo:
        """Decodes nothing."""
        tensors = self._tensors
        return tensors.info(tensors.find(name))

    def read(self, name: str, *, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """The whole tensor. `dtype` may be float32 or the tensor's own.

        By default it is the tensor's own, but float32 for BF16 and the F8 types, which NumPy lacks.
        """
        return self.reader(name, dtype=dtype).read()

    def rows(self, name: str, ids: ArrayLike, *, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """`self.read(name)[ids]`, decoding only those rows. A negative id raises IndexError."""
        _, readers = self._open_state()
        key = name, None if dtype is None else np.dtype(dtype)
        if key not in readers:
            readers[key] = self.reader(name, dtype=dtype)
        return readers[key].rows(ids)

    def reader(self, name: str, *, dtype: DTypeLike | None = None, cache_bytes: int = 0) -> Reader:
        """A reader for repeated lookups and pooling, which keeps up to `cache_bytes` of frequent rows."""
        tensors = self._tensors
        index = tensors.find(name)
        return Reader(tensors, index, choose_decoding(tensors, index, dtype), cache_bytes)


def open(path: FilePath, *, verify: bool = True) -> Archive:
    """Maps a .qd archive. With `verify`, each slice is checked against its checksum when it is first read."""
    return Archive(TensorList(os.fsdecode(path), verify))
