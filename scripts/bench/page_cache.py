"""Empties the page cache of given files, and tells how much of them it holds."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

from bench.process import BenchError, files_in

LIBC = ctypes.CDLL(None, use_errno=True)


def page_flags(file: Path) -> bytes:
    """A byte for each page, whose lowest bit says that it is cached. Mapping a file reads none of it."""
    mapped = np.memmap(file, mode="r")
    flags = ctypes.create_string_buffer(-(-mapped.size // mmap.PAGESIZE))
    if LIBC.mincore(ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(mapped.size), flags) != 0:
        raise BenchError(f"mincore of {file}: {os.strerror(ctypes.get_errno())}")
    return flags.raw


def cached_share(path: Path) -> float:
    flags = b"".join(page_flags(file) for file in files_in(path) if file.stat().st_size)
    return float(np.mean(np.frombuffer(flags, np.uint8) & 1))


def evict(path: Path) -> None:
    for file in files_in(path):
        with file.open("rb") as opened:
            # Dirty pages would stay.
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(path) > 0.01:
        raise BenchError(f"{path} stays in the page cache; give --disk-dir a folder on a disk")
