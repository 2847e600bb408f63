"""An installation works away from the checkout, wherever it is moved."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import qdist, safetensors_files
from support.tensors import Tensor

pytestmark = pytest.mark.skipif(qdist.IS_SANITIZED, reason="a sanitized build needs other flags")

BUILD = Path(qdist.BINARY).parent
MANUAL = (qdist.REPOSITORY / "docs/library.md").read_text()
CONSUMER = """
cmake_minimum_required(VERSION 3.18)
project(example C)
find_package(qdist 1 REQUIRED)
add_executable(example example.c)
target_link_libraries(example PRIVATE qdist::qdist)
"""


def output_of(*command, status=0, **variables):
    done = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    first = tmp_path_factory.mktemp("installed") / "first"
    output_of("cmake", "--install", BUILD, "--prefix", first)
    return first.rename(first.with_name("moved"))


def test_the_demo_builds_all_that_is_installed():
    target = re.search(
        r'^build "\$BUILD_DIR" (.*)', (qdist.REPOSITORY / "scripts/demo.sh").read_text(), re.MULTILINE
    )[1]
    output_of("cmake", "-S", qdist.REPOSITORY, "-B", "fresh", "-G", "Unix Makefiles")
    order = Path("fresh/CMakeFiles/Makefile2").read_text()
    needed = set(re.findall(rf"/{target}\.dir/all: .*/(\w+)\.dir/all$", order, re.MULTILINE))
    assert needed >= {"qdist", "qdist_shared", "qdist_static", "man_page"}


def write_example():
    Path("example.c").write_text(re.search(r"```c\n(.*?)```", MANUAL, re.DOTALL)[1])
    safetensors_files.write(
        "model.safetensors", {"w": Tensor.of(np.arange(0, 48, 3, dtype=np.float16).reshape(8, 2))}
    )
    qdist.convert("model.safetensors", "model.qd")


def test_the_program_does_the_main_job(prefix, monkeypatch):
    monkeypatch.setattr(qdist, "BINARY", str(prefix / "bin/qdist"))
    assert str(qdist.REPOSITORY) not in output_of("ldd", qdist.BINARY)
    qdist.synth("model", "--params", "2M")
    qdist.convert("model", "model.qd", "--scheme", "int8", "--report", "report.html", ranks=3)
    assert (
        0
        < max(qdist.column(qdist.verify("model.qd", "--against", "model", ranks=2), "rel_error").values())
        < 0.01
    )
    assert "--gemm-type" in output_of(prefix / "share/qdist/marian/marian-conv", "--help")
    assert "is missing" in output_of(prefix / "share/qdist/marian/extract_stats.py", status=qdist.WRONG_USAGE)
    assert all(os.access(prefix / "share/qdist/slurm" / name, os.X_OK) for name in ("job.sh", "array.sh"))


def test_the_library_is_versioned_and_exports_its_header_alone(prefix):
    (library,) = prefix.rglob("libqdist.so")
    assert re.search(r"SONAME +libqdist\.so\.1\n", output_of("objdump", "-p", library))
    symbols = {
        line.split()[-1].partition("@")[0]
        for line in output_of("nm", "-D", "--defined-only", library).splitlines()
        if " A " not in line
    }
    assert symbols == set(re.findall(r"\b(qdist_\w+)\(", (prefix / "include/qdist.h").read_text()))


def test_the_manuals_example_links_both_ways_by_pkg_config(prefix):
    write_example()
    (description,) = prefix.rglob("qdist.pc")
    folders = {"PKG_CONFIG_PATH": description.parent, "LD_LIBRARY_PATH": description.parents[1]}
    paths = {name: f"{folder}:{os.environ.get(name, '')}" for name, folder in folders.items()}
    shared, static = re.findall(r"`(\$\(pkg-config .*)`", MANUAL)
    for flags in shared, static:
        output_of("sh", "-c", f"cc -std=c11 -Wall -Wextra -Werror example.c {flags}", **paths)
        assert ("libqdist" in output_of("ldd", "a.out", **paths)) == (flags == shared)
        assert output_of("./a.out", "model.qd", "w", **paths) == "28\n31\n"


def test_the_manuals_example_links_by_cmake(prefix):
    write_example()
    Path("CMakeLists.txt").write_text(CONSUMER)
    output_of("cmake", "-B", "built", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", "built")
    assert output_of("built/example", "model.qd", "w") == "28\n31\n"


def test_the_man_page_has_all_that_help_lists(prefix):
    page = output_of("man", "--warnings", "-l", prefix / "share/man/man1/qdist.1", MANWIDTH="200", LC_ALL="C")
    assert "warning" not in page
    options = {
        option
        for command in qdist.listed("Commands")
        for option in re.findall(r"--[\w-]+", qdist.succeeds(command, "--help").stdout)
    }
    names = {
        name for heading in ("Commands", "Formats", "Schemes", "Mixes") for name in qdist.listed(heading)
    }
    assert options | names <= set(re.findall(r"[\w-]+", page))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ver", ["verify"]),
        ("convert a b --sch", ["--scheme"]),
        ("convert a b --scheme q4_k", ["q4_k", "q4_k_m", "q4_k_s"]),
        ("convert a b --to = hf", ["hf", "hf-bin"]),
        ("verify a --q", ["--quiet"]),
        ("convert mod", []),
    ],
)
def test_bash_completes(prefix, line, expected):
    script = """source "$1"; COMP_WORDS=("${@:2}"); COMP_CWORD=$(($# - 2))
        _qdist "$2" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    completion = prefix / "share/bash-completion/completions/qdist"
    assert (
        output_of("bash", "-c", script, "-", completion, prefix / "bin/qdist", *line.split()).split()
        == expected
    )


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="this is not Debian's family")
def test_the_deb_depends_on_what_the_program_loads():
    if re.search(r"=> /(?!lib|usr/lib)", output_of("ldd", qdist.BINARY)):
        pytest.skip("some libraries are not the system's")
    output_of("cpack", "--config", BUILD / "CPackConfig.cmake")
    (package,) = Path().glob("qdist_*.deb")
    assert "./usr/bin/qdist\n" in output_of("dpkg-deb", "--contents", package)
    depends = output_of("dpkg-deb", "--field", package, "Depends")
    for name in (
        "libhdf5-",
        "libjson-c",
        "libarchive",
        "libyaml",
        "libopenblas",
        "liblapacke",
        r"openmpi-bin|mpich(,|$)",
    ):
        assert re.search(name, depends), depends


def test_the_reader_alone_is_configured_without_the_programs_libraries():
    output_of("cmake", "-S", qdist.REPOSITORY, "-B", "alone", "-DQDIST_READER_ONLY=ON")
    found = Path("alone/CMakeCache.txt").read_text()
    assert "LIBARCHIVE_FOUND" in found
    assert not re.search(r"^(MPI|HDF5|\w*BLAS|LAPACK|\w*YAML)", found, re.MULTILINE)
    assert "src/reader/table.c" in Path("alone/compile_commands.json").read_text()


@pytest.mark.parametrize(("is_parallel", "cause"), [(False, "without MPI"), (True, "for another MPI")])
def test_an_unfit_hdf5_is_refused_with_the_remedy(is_parallel, cause):
    cache = (BUILD / "CMakeCache.txt").read_text()
    has_open_mpi = "QDIST_HAS_OPEN_MPI:INTERNAL=1" in cache
    options = [
        "-D" + re.search(r"^MPI_C_COMPILER:.*", cache, re.MULTILINE)[0],
        f"-DCMAKE_MODULE_PATH={Path.cwd()}",
    ]
    library = Path("libhdf5.so").resolve()
    library.write_bytes(b"\0MPI_Init\0" if has_open_mpi else b"\0ompi_mpi_byte\0")
    Path("FindHDF5.cmake").write_text(
        f'set(HDF5_IS_PARALLEL {is_parallel})\nset(HDF5_C_LIBRARIES "{library}")\n'
    )
    said = output_of("cmake", "-S", qdist.REPOSITORY, "-B", "unfit", *options, status=1)
    assert cause in " ".join(said.split())
    assert "libhdf5-" in said
