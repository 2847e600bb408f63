"""The scheme `tt` with a fixed shape."""

import re
from pathlib import Path

import numpy as np
import pytest

from support import catalog, faults, qdist, safetensors_files, trains
from support.archive_reader import Archive
from support.faults import Fault
from support.tensors import Tensor, gaussian, relative_error

SHARED = "tt:p=20x20x20:q=4x4x4:rank=12x8"  # for a table large enough that all ranks fit it together


def write(table, path="in.safetensors"):
    safetensors_files.write(path, {"w": table if isinstance(table, Tensor) else Tensor.of(table)})
    return path


def fit(table, scheme, *options, **keywords):
    report = qdist.convert(write(table), "out.qd", "--rule", f"w={scheme}", "--force", *options, **keywords)
    return report["tensors"][0]


def restored(**options):
    qdist.restore("out.qd", "back.safetensors", "--force", **options)
    return safetensors_files.read("back.safetensors")["w"].array


@pytest.mark.parametrize(
    ("view", "scheme"),
    [
        ((8000, 64), SHARED),
        ((7001, 50), "tt:p=7001x1:q=1x50:rank=5"),
        ((7001, 50), "tt:p=1x220x32:q=50x1x1:rank=20x2"),
        ((5000, 61), "tt:p=8x9x9x9:q=2x4x2x4:rank=6x20x10"),
        ((5000, 61), "tt:p=2x2x5x260:q=2x2x2x8:rank=3x9x10"),
        ((5000, 64), "tt:p=30x30x3x2:q=4x4x2x2:rank=9x8x3"),
        ((8, 40000), "tt:p=8x1:q=1x40000:rank=3"),
    ],
)
def test_the_error_is_that_of_a_tt_svd_and_of_what_is_restored(view, scheme):
    table = trains.noisy_table(*view)
    result = fit(table, scheme, ranks=3)
    assert result["scheme"] == scheme
    assert result["rel_error"] == pytest.approx(trains.svd_error(table.array, scheme), abs=1e-5)
    back = restored()
    assert relative_error(back, table.array) == pytest.approx(result["rel_error"], abs=1e-6)
    assert relative_error(back, Archive("out.qd").values("w")) < 1e-5
    mean_rows = np.broadcast_to(table.array.mean(0, np.float64), view)
    assert result["mean_row_error"] == pytest.approx(relative_error(mean_rows, table.array), abs=1e-5)


def test_ranks_and_memory_change_only_the_rounding():
    table = (trains.exact_table(SHARED) / 10 + gaussian(8000, 64, dtype="F32").array).astype(np.float32)
    fit(table, SHARED)
    expected = Archive("out.qd").values("w")
    for ranks, memory in [(2, "4MiB"), (21, "64MiB")]:
        result = fit(table, SHARED, "--memory", memory, ranks=ranks)
        assert result["rel_error"] == pytest.approx(trains.svd_error(table, SHARED), abs=1e-5)
        assert relative_error(Archive("out.qd").values("w"), expected) < 1e-4


@pytest.mark.parametrize(("cores", "most"), [("f32", 1e-4), ("f16", 2e-3), ("int8", 0.03)])
@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e8])
def test_a_true_train_is_recovered_at_any_magnitude(cores, most, magnitude):
    scheme = "tt:p=5x6x7:q=2x3x4:rank=4x5"
    table = (trains.exact_table(scheme) * magnitude).astype(np.float32)
    if cores == "f16" and magnitude < 1:
        table *= np.float32(1e15)
    assert fit(table, f"{scheme}:cores={cores}")["rel_error"] < most
    assert relative_error(restored(), table) < most
    assert relative_error(Archive("out.qd").values("w"), table) < most


@pytest.mark.parametrize("cores", ["f32", "f16", "int8"])
def test_zero_and_rank_deficient_tables_have_no_nan(cores):
    tables = {"zero": np.zeros((600, 64), np.float32), "ones": np.ones((600, 64), np.float32)}
    tables["spike"] = tables["zero"].copy()
    tables["spike"][17, 3] = 5
    safetensors_files.write("in.safetensors", {name: Tensor.of(table) for name, table in tables.items()})
    qdist.convert("in.safetensors", "out.qd", "--scheme", f"tt:p=2x3x100:q=4x4x4:rank=8:cores={cores}")
    for name, table in tables.items():
        assert Archive("out.qd").values(name) == pytest.approx(table, abs=0.05 * float(table.max()))


def test_a_sample_costs_little_accuracy():
    scheme = "tt:p=64x64x8:q=2x2x4:rank=6x6"
    table = trains.exact_table(scheme)
    table = (table + np.random.default_rng(1).normal(0, table.std() / 3, table.shape)).astype(np.float32)
    exact, sampled = (fit(table, scheme + option, ranks=2)["rel_error"] for option in ("", ":sample"))
    assert exact < sampled < exact + 0.005


def test_many_tables_and_shapes_of_the_defaults():
    tensors = {f"table{i}": gaussian(300 + i, 64, seed=i) for i in range(9)} | {
        "conv": gaussian(64, 16, 3, 3)
    }
    safetensors_files.write("in.safetensors", tensors | {"bias": gaussian(64)})
    report = qdist.convert("in.safetensors", "out.qd", "--scheme", "tt:rank=4", ranks=3)
    for name, tensor in tensors.items():
        scheme = qdist.column(report, "scheme")[name]
        expected = trains.svd_error(tensor.array.astype(np.float32).reshape(tensor.shape[0], -1), scheme)
        assert qdist.column(report, "rel_error")[name] == pytest.approx(expected, abs=1e-5)
    archive = Archive("out.qd")
    assert archive.stored_checksums() == archive.computed_checksums(tensors | {"bias": gaussian(64)})
    verified = qdist.verify("out.qd", "--against", "in.safetensors", ranks=2)
    assert qdist.column(verified, "rel_error") == qdist.column(report, "rel_error")
    assert qdist.column(qdist.inspect("out.qd"), "mean_row_error") == qdist.column(report, "mean_row_error")
    assert any("mean row" in note for note in report["notes"])


def test_the_usual_factors():
    shapes = {"a": [10**7, 64], "b": [50257, 768], "c": [20011, 4099]}
    header, end = {}, 0
    for name, (n_rows, n_columns) in shapes.items():
        start, end = end, end + 2 * n_rows * n_columns
        header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [start, end]}
    safetensors_files.write_raw("in.safetensors", header)
    with Path("in.safetensors").open("ab") as file:
        file.truncate(file.tell() + end)
    assert qdist.column(
        qdist.convert("in.safetensors", "out.qd", "--scheme", "tt", "--dry-run"), "scheme"
    ) == {
        "a": "tt:p=200x200x250:q=4x4x4:rank=32x32",
        "b": "tt:p=36x37x38:q=8x8x12:rank=32x32",
        "c": "tt:p=27x27x28:q=16x16x17:rank=32x32",
    }


@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_any_source_gives_the_same_train(form):
    table = trains.noisy_table(8000, 64).cast("BF16")
    form.write(form.path("in"), {"w": table})
    report = qdist.convert(form.path("in"), "out.qd", "--scheme", SHARED, ranks=2)
    expected = trains.svd_error(table.array.astype(np.float32), SHARED)
    assert report["tensors"][0]["rel_error"] == pytest.approx(expected, abs=1e-5)
    assert restored().dtype == table.array.dtype


def test_a_train_is_a_source_like_any_other():
    fit(trains.noisy_table(40000, 64), "tt:rank=6")
    dense = restored(ranks=3)
    assert np.array_equal(restored(env={"QDIST_ISA": "scalar"}), dense)
    qdist.convert("out.qd", "copy.qd", ranks=3)
    assert np.array_equal(Archive("copy.qd").values("w"), Archive("out.qd").values("w"))
    assert qdist.verify("copy.qd", "--against", "in.safetensors")["ok"]
    for scheme, most in [("fp8:block=128", 0.03), ("tt:rank=7", 1e-3)]:
        qdist.convert("out.qd", "again.qd", "--scheme", scheme, "--force", ranks=2)
        assert relative_error(Archive("again.qd").values("w"), dense) < most
    qdist.convert("again.qd", "int4.qd", "--scheme", "int4")
    report = qdist.convert("int4.qd", "last.qd", "--scheme", "tt:rank=7")
    assert report["tensors"][0]["rel_error"] < 0.12


def test_a_flipped_bit_in_a_core_is_named():
    fit(trains.noisy_table(500, 64), "tt:rank=4")
    archive = Archive("out.qd")
    content = bytearray(archive.content)
    content[archive.tensors["w"]["parts"][2]["offset"] + 5] ^= 1
    Path("out.qd").write_bytes(content)
    qdist.refuses("verify", "out.qd", saying=["'w'", "checksum"])
    qdist.refuses("restore", "out.qd", "back.safetensors", saying=["'w'", "checksum"])


@pytest.mark.parametrize(
    ("scheme", "saying"),
    [
        ("tt:p=10x10x10", ["less than its 8000 rows", "p=20x20x20 would do"]),
        ("tt:q=4x4x3", ["64 columns", "q=4x4x4 would do"]),
        ("tt:rank=100", ["rank=80x80 would do"]),
        ("tt:p=8000x8000:q=8x8:rank=2", ["too large"]),
    ],
)
def test_an_impossible_shape_is_refused_with_one_that_would_do(scheme, saying):
    write(trains.noisy_table(8000, 64))
    qdist.refuses("convert", "in.safetensors", "out.qd", "--scheme", scheme, saying=["'w'", *saying])


@pytest.mark.parametrize(
    "options",
    [
        "p=8",
        "p=2x2x2x2x2",
        "p=2x2:q=2x2x2",
        "rank=0",
        "rank=4x4:p=9x9",
        "rank=4:ratio=9",
        "cores=int4",
        "p=9,9",
    ],
)
def test_wrong_options_are_wrong_usage(options):
    arguments = ["convert", "in.safetensors", "out.qd", "--scheme", f"tt:{options}"]
    qdist.refuses(*arguments, saying="--scheme", status=qdist.WRONG_USAGE)


def test_too_little_memory_is_refused_with_enough():
    arguments = [
        "convert",
        write(trains.noisy_table(8000, 64)),
        "out.qd",
        "--scheme",
        "tt:p=80x100:q=8x8:rank=9",
    ]
    message = qdist.refuses(*arguments, "--memory", "2MiB", saying=["'w'", "--memory"]).error
    qdist.succeeds(*arguments, "--memory", re.search(r"--memory (\d+MiB)", message)[1])


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_nan_is_named_with_its_place(ranks):
    write(trains.noisy_table(8000, 64).with_value((7990, 5), np.nan))
    saying = ["in.safetensors: tensor 'w': cannot quantize the NaN at row 7990, column 5", "--rule 'w=none'"]
    qdist.refuses("convert", "in.safetensors", "out.qd", "--scheme", SHARED, saying=saying, ranks=ranks)


def test_a_read_error_on_one_rank_in_any_pass_stops_all():
    arguments = ["convert", write(trains.noisy_table(8000, 64)), "out.qd", "--scheme", SHARED]
    n_reads = faults.count_calls("in.safetensors", *arguments, ranks=3)["pread", 1]
    Path("out.qd").unlink()
    # The last read only looks whether the input has changed.
    for first in (1, n_reads // 2, n_reads - 1, n_reads):
        outcome = faults.run(Fault("pread", "in.safetensors", 1, first, errno=5), *arguments, ranks=3)
        qdist.assert_failed(outcome.result, ["in.safetensors", "Input/output error"])
        assert ("'w'" in outcome.result.error) == (first < n_reads)
        assert not Path("out.qd").exists()
