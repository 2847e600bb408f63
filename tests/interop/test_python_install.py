"""A wheel, and a git URL, give a package that works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import qdist, safetensors_files
from support.tensors import gaussian

PROGRAM = """
import importlib.metadata, sys, qdist
print(qdist.__file__, qdist.__version__, importlib.metadata.version("qdist"), sep="\\n")
print(qdist.open("a.qd").rows("table", [2]).tobytes().hex())
assert "torch" not in sys.modules
for library in "libmpi", "libhdf5":
    assert library not in open("/proc/self/maps").read()
"""


def python(*arguments, **variables):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_pip_install(origin):
    site = Path("site").resolve()
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    absent = " ".join(f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("MPI", "HDF5", "Python"))
    # Optimizing the kernels would double the time.
    variables = {"CMAKE_ARGS": absent, "SKBUILD_CMAKE_BUILD_TYPE": "Debug"}
    package = f"git+{qdist.REPOSITORY.as_uri()}"
    if origin == "wheel":
        python("-m", "pip", "wheel", *offline, qdist.REPOSITORY, **variables)
        (package,) = Path().glob("*.whl")
    elif not (shutil.which("git") and (qdist.REPOSITORY / ".git").exists()):
        pytest.skip("this needs git and a checkout")
    python("-m", "pip", "install", *offline, "--target", site, package, **variables)

    (metadata,) = site.glob("qdist-*.dist-info")
    assert set(site.iterdir()) == {metadata, site / "qdist"}
    assert "Tag: py3-none-linux_" in (metadata / "WHEEL").read_text()
    for file in "py.typed", "torch/__init__.py":
        assert (site / "qdist" / file).is_file()

    table = gaussian(8, 4, dtype="F32")
    safetensors_files.write("a.safetensors", {"table": table})
    qdist.convert("a.safetensors", "a.qd")
    module, version, packaged_version, row = python("-c", PROGRAM, PYTHONPATH=str(site)).splitlines()
    assert Path(module).is_relative_to(site)
    assert version == packaged_version
    assert version in qdist.succeeds("--version").stdout.split()
    assert row == table.array[2].tobytes().hex()
