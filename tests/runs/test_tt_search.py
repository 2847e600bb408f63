"""The scheme `tt` with `ratio`, `error` and `reorder`."""

import re

import numpy as np
import pytest

from support import faults, qdist, safetensors_files, trains
from support.archive_reader import Archive
from support.faults import Fault
from support.tensors import Tensor, gaussian, relative_error

TRAIN = "tt:p=20x20x20:q=4x4x4:rank=7x5"
CODEBOOK = "tt:p=1x500x16:q=64x1x1:rank=64x1"


def write(table):
    safetensors_files.write("in.safetensors", {"w": Tensor.of(np.asarray(table, np.float32))})
    return "in.safetensors"


def fit(scheme, *options, **keywords):
    arguments = ["in.safetensors", "out.qd", "--rule", f"w={scheme}", "--force", *options]
    return qdist.convert(*arguments, **keywords)["tensors"][0]


def with_noise(table, share):
    return table + np.random.default_rng(1).normal(0, share * table.std(), table.shape)


def shuffled_clusters(n_rows, n_columns=64, n_clusters=50):
    generator = np.random.default_rng(0)
    centres = generator.standard_normal((n_clusters, n_columns))
    return with_noise(centres[generator.permutation(n_rows) % n_clusters], 0.1)


@pytest.mark.parametrize("option", ["ratio=100", "error=0.001"])
def test_the_shape_of_a_true_train_is_found(option):
    write(trains.exact_table(TRAIN))
    assert fit(f"tt:{option}")["scheme"] == TRAIN


@pytest.mark.parametrize(
    "train",
    ["tt:p=80x100:q=2x32:rank=3", "tt:p=8x10x10x10:q=2x2x4x4:rank=3x6x5", "tt:p=1x8000:q=64x1:rank=4"],
)
def test_the_ranks_of_given_factors_are_found(train):
    write(with_noise(trains.exact_table(train), 0.01))
    assert fit(re.sub("rank=.*", "error=0.02", train))["scheme"] == train


@pytest.mark.parametrize("given", ["p=10x20x40", "q=2x4x8", "q=64x1x1", "p=90x90", "p=20x20x20:q=4x4x4"])
def test_given_factors_are_kept(given):
    write(trains.noisy_table(8000, 64).array)
    result = fit(f"tt:{given}:ratio=8")
    assert f":{given}:" in result["scheme"]
    assert result["bytes"] <= 8000 * 64 * 4 / 8


def test_a_ratio_gets_about_the_best_ranks():
    table = with_noise(trains.exact_table("tt:p=8x8x8:q=4x4x4:rank=12x9"), 0.3)
    write(table)
    result = fit("tt:p=8x8x8:q=4x4x4:ratio=15")
    errors = []
    for last in range(1, 33):
        first = min(32, (512 * 64 // 15 - 32 * last) // (32 + 32 * last))
        if first:
            errors.append(trains.svd_error(table, f"tt:p=8x8x8:q=4x4x4:rank={first}x{last}"))
    assert result["rel_error"] == pytest.approx(min(errors), abs=0.005)


@pytest.mark.parametrize("option", ["ratio=9", "error=0.2:cores=int8", "ratio=60:cores=f16:reorder"])
def test_the_choice_is_the_same_on_any_number_of_ranks(option):
    table = shuffled_clusters(4200)
    write(table)
    alone, together = fit(f"tt:{option}"), fit(f"tt:{option}", ranks=3)
    assert alone["scheme"] == together["scheme"]
    assert alone["rel_error"] == pytest.approx(together["rel_error"], abs=1e-3)
    assert relative_error(Archive("out.qd").values("w"), table) == pytest.approx(
        together["rel_error"], abs=1e-4
    )


def test_a_large_table_is_judged_by_a_sample():
    train = "tt:p=52x53x54:q=4x4x4:rank=3x4"
    generator = np.random.default_rng(0)
    shapes = [(52, 4, 3), (53, 3, 4, 4), (54, 4, 4)]
    cores = [generator.standard_normal(shape, np.float32) for shape in shapes]
    write(np.einsum("xja,yakb,zbl->xyzjkl", *cores, optimize=True).reshape(-1, 64))
    result = fit("tt:p=52x53x54:q=4x4x4:error=0.01", ranks=2)
    assert result["scheme"] == train
    assert result["rel_error"] < 1e-3


def test_an_error_is_met_with_few_bytes_or_the_tensor_is_left():
    table = trains.noisy_table(3000, 64).array
    write(table)
    result = fit("tt:error=0.15")
    assert result["rel_error"] <= 0.15
    assert result["bytes"] <= 4 * 7 * (3000 + 64)
    left = fit("tt:error=0.001:cores=int8")
    assert (left["scheme"], left["reason"]) == ("none", "no scheme meets the error bound")


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_search_takes_part_in_a_list(ranks):
    tensors = {
        "train": Tensor.of(trains.exact_table(TRAIN).astype(np.float32)),
        "noise": gaussian(512, 64),
        "infinite_mask": gaussian(512, 64).with_value((3, 3), np.inf),
        "too_small": gaussian(64, 64, dtype="F16"),
    }
    safetensors_files.write("in.safetensors", tensors)
    options = ["--scheme", "tt:ratio=90,int4,int8", "--max-error", 0.02]
    assert qdist.column(qdist.convert("in.safetensors", "out.qd", *options, ranks=ranks), "scheme") == {
        "train": TRAIN,
        "noise": "int8",
        "infinite_mask": "none",
        "too_small": "int8",
    }


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize("option", ["ratio=4", "error=0.05:cores=int8:reorder", "p=2x3x100:rank=4:reorder"])
def test_zero_and_rank_deficient_tables(option, ranks):
    tables = {name: np.zeros((600, 64), np.float32) for name in ("zero", "ones", "spike", "tiny", "huge")}
    tables["ones"] += 1
    tables["spike"][17, 3] = 5
    tables["tiny"] += 1e-25
    tables["huge"] += 1e25
    safetensors_files.write("in.safetensors", {name: Tensor.of(table) for name, table in tables.items()})
    report = qdist.convert("in.safetensors", "out.qd", "--scheme", f"tt:{option}", ranks=ranks)
    archive = Archive("out.qd")
    for name, table in tables.items():
        assert qdist.column(report, "scheme")[name].startswith("tt:")
        assert np.abs(archive.values(name) - table).max() <= 0.05 * table.max()


@pytest.mark.parametrize("options", ["", ":reorder", ":p=20x20x20:cores=int8:reorder", ":q=64x1x1"])
def test_an_impossible_ratio_is_refused_with_one_that_would_do(options):
    arguments = ["convert", write(trains.noisy_table(8000, 64).array), "out.qd", "--scheme"]
    message = qdist.refuses(
        *arguments, f"tt:ratio=1e6{options}", "--dry-run", saying=["'w'", "would do"]
    ).error
    ratio = int(re.search(r"ratio=(\d+) would do", message)[1])
    assert fit(f"tt:ratio={ratio}{options}")["bytes"] <= 8000 * 64 * 4 / ratio
    qdist.refuses(*arguments, f"tt:ratio={ratio + 1}{options}", "--force", saying="would do")


@pytest.mark.parametrize(
    "scheme", ["tt:ratio=3:cores=int8", "tt:error=0.2", "tt:ratio=50:reorder", f"{CODEBOOK}:reorder"]
)
def test_too_little_memory_is_refused_with_enough(scheme):
    arguments = ["convert", write(trains.noisy_table(8000, 64).array), "out.qd", "--scheme", scheme]
    message = qdist.refuses(*arguments, "--memory", "2MiB", saying=["'w'", "--memory"]).error
    mebibytes = int(re.search(r"--memory (\d+)MiB", message)[1])
    report = qdist.convert(*arguments[1:], "--memory", f"{mebibytes}MiB")
    assert report["tensors"][0]["scheme"].startswith("tt:")
    assert report["memory_bytes"] <= mebibytes << 20


def test_a_dry_run_gives_an_upper_bound():
    arguments = [write(trains.noisy_table(3000, 64).array), "out.qd", "--scheme", "tt:ratio=10"]
    bound = qdist.convert(*arguments, "--dry-run")
    assert bound["is_upper_bound"]
    assert qdist.convert(*arguments)["output_bytes"] <= bound["output_bytes"]


@pytest.mark.parametrize("ranks", [None, 3])
def test_reordering_finds_clusters_and_rows_keep_their_numbers(ranks):
    table = shuffled_clusters(7993)
    write(table)
    assert fit(CODEBOOK)["rel_error"] > 0.9
    result = fit(f"{CODEBOOK}:reorder", ranks=ranks)
    assert result["rel_error"] < 0.25
    assert result["bytes"] == 4 * (64 * 64 + 500 * 64 + 16) + -(-7993 * 13 // 8)
    qdist.restore("out.qd", "back.safetensors")
    for values in (Archive("out.qd").values("w"), safetensors_files.read("back.safetensors")["w"].array):
        assert relative_error(values, table) == pytest.approx(result["rel_error"], abs=1e-5)


def test_a_table_of_several_regions_is_reordered_by_all_ranks():
    table = shuffled_clusters(70001, n_columns=4, n_clusters=7)
    write(table)
    result = fit("tt:p=1x1100x64:q=4x1x1:rank=4x1:reorder", ranks=3)
    assert result["rel_error"] < 0.06
    assert relative_error(Archive("out.qd").values("w"), table) == pytest.approx(
        result["rel_error"], abs=1e-5
    )


def test_a_search_leaves_out_an_order_that_does_not_pay():
    generator = np.random.default_rng(0)
    write(generator.standard_normal((2000, 3)) @ generator.standard_normal((3, 64)))
    assert fit("tt:error=0.01:reorder")["scheme"] == "tt:p=2000x1:q=1x64:rank=3"


def test_a_compressed_source_cannot_be_reordered():
    np.savez_compressed("in.npz", w=trains.noisy_table(3000, 64).array)
    qdist.refuses(
        "convert", "in.npz", "out.qd", "--scheme", "tt:reorder", saying=["'w'", "compressed", ".qd first"]
    )


@pytest.mark.parametrize("scheme", ["tt:ratio=50", f"{CODEBOOK}:reorder"])
def test_a_failure_on_one_rank_stops_all(scheme):
    table = trains.noisy_table(8000, 64)
    arguments = ["convert", write(table.array), "out.qd", "--scheme", scheme]
    outcome = faults.run(Fault("pread", "in.safetensors", 1, 3, errno=5), *arguments, ranks=3)
    qdist.assert_failed(outcome.result, ["in.safetensors", "'w'", "Input/output error"])
    write(table.with_value((7990, 5), np.nan).array)
    qdist.refuses(*arguments, saying=["'w'", "NaN at row 7990, column 5"], ranks=3)
