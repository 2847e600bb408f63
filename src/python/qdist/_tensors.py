"""A mapped archive and its list of tensors."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qdist import _library
from qdist._library import ArchiveError, Handle, c


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """What the archive says about a tensor."""

    name: str
    dtype: str
    """The original's, spelt as in safetensors: "F32", "BF16", "I64"."""
    shape: tuple[int, ...]
    scheme: str
    stored_bytes: int
    """0 for a tied name."""
    rel_error: float
    """The Frobenius norm of (decoded - original) over the original's."""
    tied_to: str | None
    """The earlier name whose values this one has."""


class TensorList:
    """Keeps the file mapped for the archive and the readers that share it. Pickles as a reference to it."""

    def __init__(self, path: str, verify: bool, expected_fingerprint: int | None = None) -> None:
        # For Python's own OSError. Without O_NONBLOCK a named pipe would wait for a writer.
        open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)).close()
        pointer = ctypes.c_void_p()
        c.qdist_open(os.fsencode(path), _library.OpenOptions(flags=_library.VERIFY if verify else 0), pointer)
        self.handle = Handle(pointer, c.qdist_close)
        self.path, self.verify = str(Path(path).resolve()), verify
        self.fingerprint: int = c.qdist_fingerprint(self.handle)
        if expected_fingerprint not in (None, self.fingerprint):
            raise ArchiveError(
                f"{path!r} is no longer the archive that was pickled; put it back, or open it again"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorList, (self.path, self.verify, self.fingerprint)

    def __deepcopy__(self, _memo: object) -> "TensorList":
        """Copies share the mapping, which is read-only, and whose path may be gone."""
        return self

    def __len__(self) -> int:
        return int(c.qdist_tensor_count(self.handle))

    def find(self, name: object) -> int:
        # C would stop at a NUL, and find another tensor.
        if not isinstance(name, str) or "\0" in name:
            raise KeyError(name)
        index = ctypes.c_size_t()
        try:
            c.qdist_find_tensor(self.handle, name.encode(), index)
        except (KeyError, UnicodeEncodeError):
            raise KeyError(name) from None
        return index.value

    def describe(self, index: int) -> _library.TensorInfo:
        """The result points into the archive, so it must not outlive this list."""
        description = _library.TensorInfo()
        c.qdist_describe_tensor(self.handle, index, description)
        return description

    def name(self, index: int) -> str:
        return str(self.describe(index).name.decode())

    def info(self, index: int) -> TensorInfo:
        description = self.describe(index)
        return TensorInfo(
            name=description.name.decode(),
            dtype=description.dtype.decode(),
            shape=tuple(description.shape[: description.n_dims]),
            scheme=description.scheme.decode(),
            stored_bytes=description.stored_bytes,
            rel_error=description.rel_error,
            tied_to=None if description.owner == index else self.name(description.owner),
        )
