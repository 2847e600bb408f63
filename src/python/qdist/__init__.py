"""Reads tensors, or only some of their rows, straight from a .qd archive."""

from qdist import _library
from qdist._archive import Archive, open
from qdist._library import ArchiveError
from qdist._reader import CacheInfo, Reader
from qdist._tensors import TensorInfo

__all__ = ["Archive", "ArchiveError", "CacheInfo", "Reader", "TensorInfo", "open"]
__version__: str = _library.c.qdist_version().decode()
