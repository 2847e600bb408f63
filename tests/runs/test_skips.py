"""In CI, only the skips that conftest.py expects stay skips."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import qdist

INSIDE = "import pytest\ndef test_it():\n    pytest.skip({!r})\n"
ON_IMPORT = "import pytest\npytest.skip({!r}, allow_module_level=True)\n"


@pytest.mark.parametrize(
    ("source", "ci", "outcome"),
    [
        (INSIDE.format("no llama.cpp"), "true", "1 failed"),
        (ON_IMPORT.format("no keras"), "true", "1 error"),
        (INSIDE.format("this CPU has no avx512"), "true", "1 skipped"),
        (INSIDE.format("no llama.cpp"), "", "1 skipped"),
    ],
    ids=range(4),
)
def test_an_unexpected_skip_fails(source, ci, outcome):
    shutil.copy(qdist.REPOSITORY / "tests/conftest.py", ".")
    Path("test_it.py").write_text(source)
    environment = os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q"]
    assert outcome in subprocess.run(command, env=environment, capture_output=True, text=True).stdout
