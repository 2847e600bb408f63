"""An archive's side files."""

import ctypes
from collections.abc import Iterator, Mapping

from qdist import _library
from qdist._library import c
from qdist._tensors import TensorList


class SideFiles(Mapping[str, bytes]):
    """Maps relative paths to contents, which are read and checked at each access."""

    def __init__(self, tensors: TensorList) -> None:
        self._tensors = tensors
        self._indices_and_sizes: dict[str, tuple[int, int]] = {}
        info = _library.FileInfo()
        for index in range(c.qdist_file_count(tensors.handle)):
            c.qdist_describe_file(tensors.handle, index, info)
            self._indices_and_sizes[info.name.decode()] = index, info.n_bytes

    def __repr__(self) -> str:
        return f"<side files {list(self)}>"

    def __len__(self) -> int:
        return len(self._indices_and_sizes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices_and_sizes)

    def __contains__(self, name: object) -> bool:
        return name in self._indices_and_sizes

    def __getitem__(self, name: str) -> bytes:
        index, n_bytes = self._indices_and_sizes[name]
        buffer = ctypes.create_string_buffer(n_bytes)
        c.qdist_read_file(self._tensors.handle, index, buffer, n_bytes)
        return buffer.raw
