"""--max-error gives each tensor the first scheme of a list that meets the bound."""

from pathlib import Path

import numpy as np
import pytest

from support import qdist, safetensors_files, trains
from support.archive_reader import Archive
from support.tensors import Tensor, gaussian, relative_error

TRAIN = "tt:p=8x8x8:q=4x4x4:rank=3x3"
LIST = f"{TRAIN},int4,int8"


def levels(seed):
    """Values that int4 holds exactly."""
    codes = np.random.default_rng(seed).integers(-8, 8, (64, 128))
    codes[:, 0] = -8
    return Tensor.of(codes.astype(np.float32))


@pytest.fixture(autouse=True)
def tensors():
    tensors = {
        "train": Tensor.of(trains.exact_table(TRAIN).astype(np.float32)),
        "levels": levels(0),
        "gaussian": gaussian(512, 64),
        "too_wide_for_the_train": gaussian(64, 256),
        "mask": gaussian(512, 64).with_value((3, 3), -np.inf),
        "bias": gaussian(64),
    }
    safetensors_files.write("in.safetensors", tensors)
    return tensors


def convert(output, *options, **keywords):
    return qdist.convert(
        "in.safetensors", output, "--scheme", LIST, "--max-error", 0.02, *options, **keywords
    )


@pytest.mark.parametrize("ranks", [None, 3])
def test_each_tensor_gets_the_first_that_will_do(tensors, ranks):
    report = convert("out.qd", ranks=ranks)
    assert qdist.column(report, "scheme") == {
        "train": TRAIN,
        "levels": "int4",
        "gaussian": "int8",
        "too_wide_for_the_train": "int8",
        "mask": "none",
        "bias": "none",
    }
    assert qdist.column(report, "reason")["mask"] == "no scheme meets the error bound"
    archive = Archive("out.qd")
    assert archive.tensor("mask") == tensors.pop("mask")
    for name, tensor in tensors.items():
        assert relative_error(archive.values(name), tensor.array) <= 0.02


def test_a_dry_run_gives_an_upper_bound():
    bound = convert("out.qd", "--dry-run")
    assert all(tensor["rel_error"] is None for tensor in bound["tensors"] if "reason" not in tensor)
    assert bound["is_upper_bound"]
    assert not Path("out.qd").exists()
    assert "is_upper_bound" not in convert("out.qd")
    assert Path("out.qd").stat().st_size <= bound["output_bytes"]


def test_rules_take_lists_and_plain_formats_take_casts():
    arguments = ["--rule", "levels=f16, f32", "--rule", "train=bf16,f16", "--max-error", 0]
    report = qdist.convert("in.safetensors", "out.safetensors", *arguments)
    back = safetensors_files.read("out.safetensors")
    assert (back["levels"].dtype, back["train"].dtype) == ("F16", "F32")
    assert set(qdist.column(report, "rel_error").values()) == {0}


def test_the_output_is_checked_before_the_trials():
    Path("out.qd").write_text("older")
    arguments = ["--scheme", LIST, "--max-error", 0.02, "--progress", "lines"]
    assert (
        "trial"
        not in qdist.refuses("convert", "in.safetensors", "out.qd", *arguments, saying="--force").stderr
    )


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        (["out.qd", "--scheme", "int4,int8"], "add --max-error"),
        (["out.qd", "--max-error", "0.1"], "--scheme"),
        (["out.qd", "--scheme", "int4", "--max-error", "5%"], "such as 0.05"),
        (["out.qd", "--scheme", "int4,", "--max-error", "0.1"], "unknown scheme"),
        (["out.safetensors", "--scheme", "f16,int8", "--max-error", "0.1"], "cannot hold"),
    ],
)
def test_wrong_usage(arguments, saying):
    qdist.refuses("convert", "in.safetensors", *arguments, saying=saying, status=qdist.WRONG_USAGE)
