"""A file operation fails on one rank: one message, no hang, and nothing changed on disk but the work kept."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from support import catalog, faults, hf_folders, qdist
from support.faults import Fault
from support.folders import snapshot
from support.tensors import random_bits, small_model

WORK_FOLDER = "qdist-partial"
RANKS = 2

# Two slices a rank, so that each has work of its own however fast the others are.
TENSORS = {f"block{i}": random_bits("U8", 1024, 2048, seed=i) for i in range(2 * RANKS)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for form in catalog.FORMATS:
        form.write(folder / form.path("source"), TENSORS)
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before
    shutil.rmtree(folder)


def write_older_output(form):
    if form is catalog.HF:
        hf_folders.write("out", small_model(), 3, {"config.json": b"older", "notes.txt": b"mine"})
    else:
        Path(form.path("out")).write_text("older")


def remove_kept_work(result):
    """A message names the work folder exactly when the run has left it."""
    kept = list(Path().rglob(f"*{WORK_FOLDER}"))
    assert bool(kept) == ("--resume" in result.error), result.transcript
    for folder in kept:
        assert str(folder) in result.error
        shutil.rmtree(folder)


def assert_fails_cleanly(fault, *arguments, saying=(), ranks=RANKS):
    before = snapshot(".")
    outcome = faults.run(fault, *arguments, ranks=ranks)
    assert outcome.fired, outcome.result.transcript
    qdist.assert_failed(outcome.result, [os.strerror(fault.errno), *saying])
    remove_kept_work(outcome.result)
    assert snapshot(".") == before, outcome.result.transcript


@pytest.mark.parametrize("rank", range(RANKS))
@pytest.mark.parametrize(("call", "error"), [("pwrite", errno.ENOSPC), ("fsync", errno.EDQUOT)])
@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_a_full_disk(sources, form, call, error, rank):
    write_older_output(form)
    fault = Fault(call, WORK_FOLDER, rank, errno=error, persists=True)
    assert_fails_cleanly(fault, "convert", sources / "source", *form.output("out"), "--force", saying=["out"])


@pytest.mark.parametrize(("call", "error"), [("open", errno.ENOENT), ("pread", errno.EIO)])
@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_an_input_that_one_rank_cannot_read(sources, form, call, error):
    fault = Fault(call, form.path("/source"), rank=1, errno=error, persists=True)
    assert_fails_cleanly(
        fault, "convert", sources / form.path("source"), "out.qd", saying=[form.path("source")]
    )


def test_a_read_error_fails_verify(sources):
    assert_fails_cleanly(
        Fault("pread", "source.qd", rank=1, errno=errno.EIO), "verify", sources / "source.qd"
    )


def test_a_side_file_that_cannot_be_read(sources):
    fault = Fault("pread", "tokenizer.model", errno=errno.EIO)
    assert_fails_cleanly(fault, "convert", sources / "source", "out.qd", saying=["tokenizer.model"])


def test_one_failing_rank_among_many(sources):
    fault = Fault("open", WORK_FOLDER, rank=5, errno=errno.ESTALE, persists=True)
    assert_fails_cleanly(fault, "convert", sources / "source", "out.qd", ranks=7)


@pytest.mark.parametrize(("call", "path"), [("pread", "source.safetensors"), ("pwrite", WORK_FOLDER)])
def test_an_interrupted_call_is_made_again(sources, call, path):
    fault = Fault(call, path, rank=1, errno=errno.EINTR)
    outcome = faults.run(fault, "convert", sources / "source.safetensors", "out.safetensors", ranks=RANKS)
    assert (outcome.fired, outcome.result.status) == (True, 0), outcome.result.transcript
    assert catalog.SAFETENSORS.read("out.safetensors") == TENSORS


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_slow_storage_is_not_a_failure(sources, call):
    fault = Fault(call, WORK_FOLDER, rank=1, delay_ms=1000)
    outcome = faults.run(fault, "convert", sources / "source.safetensors", "out.qd", ranks=RANKS)
    assert (outcome.fired, outcome.result.status) == (True, 0), outcome.result.transcript
    assert snapshot("out.qd") == snapshot(sources / "source.qd")
