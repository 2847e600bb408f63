"""Imports the Python package that the build laid out beside the program."""

import importlib
import sys
from pathlib import Path

import pytest

from support.qdist import BINARY, IS_SANITIZED

if IS_SANITIZED:
    pytest.skip("Python cannot load a sanitized library", allow_module_level=True)

sys.path.insert(0, str(Path(BINARY).parent / "python"))
qdist = importlib.import_module("qdist")
