"""qdist.h for ctypes, which releases the GIL around every call."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from importlib import resources
from typing import Any, ClassVar

VERIFY = 1
OWN_DTYPE = 1
POOL_MODES = {"sum": 0, "mean": 1}


class ArchiveError(Exception):
    """The file is damaged, too new for this version, or no archive."""

    # For tracebacks.
    __module__ = "qdist"


class _Struct(ctypes.Structure):
    _fields_: ClassVar[Sequence[tuple[str, Any]]] = (("struct_bytes", c_size_t),)

    def __init__(self, **fields: object) -> None:
        super().__init__(struct_bytes=ctypes.sizeof(self), **fields)


class OpenOptions(_Struct):
    _fields_ = (("flags", c_uint64),)


class TensorInfo(_Struct):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("scheme", c_char_p),
        ("n_dims", c_size_t),
        ("shape", POINTER(c_uint64)),
        ("n_rows", c_uint64),
        ("row_values", c_uint64),
        ("view_rows", c_uint64),
        ("view_cols", c_uint64),
        ("stored_bytes", c_uint64),
        ("rel_error", c_double),
        ("owner", c_size_t),
        ("dtype_bits", c_uint32),
        ("is_float", c_uint32),
    )


class FileInfo(_Struct):
    _fields_ = (("name", c_char_p), ("n_bytes", c_uint64))


class ReaderOptions(_Struct):
    _fields_ = (("flags", c_uint64), ("cache_bytes", c_uint64))


class Bags(_Struct):
    _fields_ = (
        ("ids", c_void_p),
        ("n_ids", c_size_t),
        ("offsets", c_void_p),
        ("n_bags", c_size_t),
        ("weights", c_void_p),
        ("mode", c_uint64),
    )


class CacheInfo(_Struct):
    _fields_ = (
        ("n_hits", c_uint64),
        ("n_misses", c_uint64),
        ("n_rows", c_uint64),
        ("max_rows", c_uint64),
        ("n_bytes", c_uint64),
    )


class Handle:
    """Closes a C handle once nothing refers to it. A call refers to its arguments, so none is cut short."""

    def __init__(self, pointer: c_void_p, close: Callable[[c_void_p], None]) -> None:
        self._as_parameter_ = pointer
        # At exit, a daemon thread may still be inside a call.
        weakref.finalize(self, close, pointer).atexit = False


c = ctypes.CDLL(str(resources.files("qdist") / "libqdist.so"))

_EXCEPTIONS: dict[int, type[Exception]] = {2: ValueError, 3: KeyError, 4: IndexError}


def _raise_failure(status: Any, _function: Any, _arguments: Any) -> Any:
    if status:
        message = c.qdist_message().decode(errors="backslashreplace")
        # It quotes names from the archive, and a traceback goes to a terminal.
        printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message)
        raise _EXCEPTIONS.get(status, ArchiveError)(printable)


def _declare(name: str, result: Any, *arguments: Any) -> None:
    function = getattr(c, name)
    function.restype, function.argtypes = result, arguments
    if result is _STATUS:
        function.errcheck = _raise_failure


_STATUS = c_int
_declare("qdist_version", c_char_p)
_declare("qdist_message", c_char_p)
_declare("qdist_open", _STATUS, c_char_p, POINTER(OpenOptions), POINTER(c_void_p))
_declare("qdist_close", None, c_void_p)
_declare("qdist_fingerprint", c_uint64, c_void_p)
_declare("qdist_tensor_count", c_size_t, c_void_p)
_declare("qdist_find_tensor", _STATUS, c_void_p, c_char_p, POINTER(c_size_t))
_declare("qdist_describe_tensor", _STATUS, c_void_p, c_size_t, POINTER(TensorInfo))
_declare("qdist_file_count", c_size_t, c_void_p)
_declare("qdist_describe_file", _STATUS, c_void_p, c_size_t, POINTER(FileInfo))
_declare("qdist_read_file", _STATUS, c_void_p, c_size_t, c_void_p, c_size_t)
_declare("qdist_reader_open", _STATUS, c_void_p, c_size_t, POINTER(ReaderOptions), POINTER(c_void_p))
_declare("qdist_reader_close", None, c_void_p)
_declare("qdist_read_all", _STATUS, c_void_p, c_void_p, c_size_t)
_declare("qdist_read_rows", _STATUS, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)
_declare("qdist_pool", _STATUS, c_void_p, POINTER(Bags), c_void_p, c_size_t)
_declare("qdist_describe_cache", _STATUS, c_void_p, POINTER(CacheInfo))
