"""The output depends on the input and the recipe, and on nothing else."""

import os
import re
import shutil
from pathlib import Path

import pytest

from support import catalog, faults, hf_folders, qdist, safetensors_files
from support.folders import snapshot
from support.tensors import gaussian, random_bits, small_model

KERNEL_LEVELS = ["scalar", "avx2", "avx512", "neon"]
RECIPE = [f"--rule={scheme}.*={scheme}" for scheme in catalog.SCHEMES]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A source with tensors for every scheme, converted and restored by one process."""
    folder = tmp_path_factory.mktemp("reference")
    shapes = {
        "tall": gaussian(2200, 1001),
        "f32": gaussian(131, 4544, dtype="F32"),
        "thin": gaussian(4100, 1),
    }
    tensors = {f"{scheme}.{name}": tensor for scheme in catalog.SCHEMES for name, tensor in shapes.items()}
    long_rows = gaussian(2, catalog.SLICE_ELEMENTS + 77, dtype="F16")
    tensors |= {f"{scheme}.long": long_rows for scheme in ("int8", "int4", "fp8:block=128")}
    hf_folders.write(folder / "in", tensors | small_model() | {"packed": random_bits("F6_E3M2", 4, 999)}, 3)
    qdist.convert(folder / "in", folder / "out.qd", *RECIPE)
    qdist.restore(folder / "out.qd", folder / "back")
    yield folder
    shutil.rmtree(folder)


def assert_same_archive_and_restore(reference, *options, **settings):
    reports = [
        qdist.convert(reference / "in", "out.qd", *RECIPE, *options, **settings),
        qdist.restore("out.qd", "back", *options, **settings),
    ]
    assert snapshot("out.qd") == snapshot(reference / "out.qd")
    assert snapshot("back") == snapshot(reference / "back")
    return reports


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 64])
def test_on_any_number_of_ranks(reference, ranks):
    assert [report["ranks"] for report in assert_same_archive_and_restore(reference, ranks=ranks)] == [
        ranks
    ] * 2


@pytest.mark.parametrize("level", KERNEL_LEVELS)
def test_on_every_kernel_level(reference, level):
    used = assert_same_archive_and_restore(reference, env={"QDIST_ISA": level})[0]["isa"]
    if used != level:
        assert level != "scalar"
        pytest.skip(f"this CPU has no {level}; {used} was used")


@pytest.mark.parametrize(("memory", "n_bytes"), [("7.5MB", 7_500_000), ("1G", 1 << 30)])
def test_under_any_memory_limit(reference, memory, n_bytes):
    for report in assert_same_archive_and_restore(reference, "--memory", memory, ranks=2):
        assert report["memory_bytes"] <= n_bytes


def test_too_little_memory_is_refused_with_a_value_that_works(reference):
    arguments = ["convert", reference / "in", "out.qd", *RECIPE, "--memory", "4K"]
    enough = re.search(r"--memory (\d\w+)", qdist.refuses(*arguments, saying="--memory").error)[1]
    qdist.convert(reference / "in", "out.qd", *RECIPE, "--memory", enough)
    assert snapshot("out.qd") == snapshot(reference / "out.qd")


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8"])
def test_one_mebibyte_is_enough_for_row_schemes(scheme):
    """A group must fit, and only int4's are short however long the row."""
    n_columns = 3_000_001 if scheme == "int4" else 53248
    tensors = {"wide": gaussian(2, n_columns, dtype="F32"), "tall": gaussian(2200, 1001)}
    safetensors_files.write("in.safetensors", tensors)
    assert (
        qdist.convert("in.safetensors", "tight.qd", "--scheme", scheme, "--memory", "1M")["memory_bytes"]
        <= 1 << 20
    )
    qdist.convert("in.safetensors", "roomy.qd", "--scheme", scheme)
    assert snapshot("tight.qd") == snapshot("roomy.qd")


@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_in_every_format_with_more_ranks_than_slices(form):
    safetensors_files.write("in.safetensors", {"w": gaussian(64, 64), "b": gaussian(3)})
    qdist.convert("in.safetensors", *form.output("one"))
    qdist.convert("in.safetensors", *form.output("seven"), ranks=7)
    assert snapshot(form.path("seven")) == snapshot(form.path("one"))


def test_one_huge_tensor_spreads_over_all_ranks():
    safetensors_files.write("in.safetensors", {"w": gaussian(7 * 1024, 2048)})
    qdist.convert("in.safetensors", "one.qd", "--scheme", "int8")
    calls = faults.count_calls(
        "qdist-partial", "convert", "in.safetensors", "seven.qd", "--scheme", "int8", ranks=7
    )
    assert [rank for rank in range(7) if not calls["pwrite", rank]] == []
    assert snapshot("seven.qd") == snapshot("one.qd")


def test_wherever_and_whenever_the_source_was_written(reference):
    shutil.copytree(reference / "in", "elsewhere")
    for path in Path("elsewhere").rglob("*"):
        os.utime(path, (1e9, 1e9))
    qdist.convert("elsewhere", "renamed.qd", *RECIPE, env={"TZ": "Asia/Tokyo", "LC_ALL": "C"})
    assert snapshot("renamed.qd") == snapshot(reference / "out.qd")
