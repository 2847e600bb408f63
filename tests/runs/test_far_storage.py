"""Storage that makes calls wait: reading ahead, writing behind, and sparing the page cache."""

import ctypes
import errno
import mmap
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from support import faults, qdist, safetensors_files
from support.faults import EVERY_RANK, Fault
from support.folders import snapshot
from support.tensors import gaussian

# With it, a job of 8 MiB overlaps, and one of 128 MiB is large.
MEMORY = ["--memory", "8MiB"]
INT4 = ["--scheme", "int4:asym"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("far")
    tensors = {f"layers.{i}.weight": gaussian(1500 + i, 1024, seed=i) for i in range(4)}
    tensors |= {f"experts.{i}.weight": gaussian(64, 128, seed=i) for i in range(60)}
    safetensors_files.write(folder / "in.safetensors", tensors)
    qdist.convert(folder / "in.safetensors", folder / "in.pt")
    qdist.convert(folder / "in.safetensors", folder / "in.qd", "--scheme", "int8:group=32")
    return folder


def slow(call, path):
    return Fault(call, path, rank=EVERY_RANK, persists=True, delay_ms=1)


@pytest.mark.parametrize(
    ("source", "output", "options", "ranks"),
    [
        ("in.safetensors", "out.qd", INT4, 1),
        ("in.pt", "out.qd", INT4, 2),
        ("in.qd", "out.pt", ["--scheme", "f32"], 4),
    ],
)
def test_slow_calls_change_no_byte(sources, source, output, options, ranks):
    qdist.convert(sources / source, f"near-{output}", *options)
    Path("far").mkdir()
    os.link(sources / source, f"far/{source}")
    command = ["convert", f"far/{source}", f"far/near-{output}", *options, *MEMORY]
    result = faults.run(slow("any", "far/"), *command, ranks=ranks).result
    assert result.status == 0, result.transcript
    assert Path(f"far/near-{output}").read_bytes() == Path(f"near-{output}").read_bytes()


@pytest.mark.parametrize("source", ["in.safetensors", "in.pt"])
def test_far_tensors_are_read_together(sources, source):
    command = ["convert", sources / source, "out.npz", "--force", *MEMORY]
    near = faults.count_calls(source, *command)["pread", 0]
    assert near - faults.run(slow("pread", source), *command).calls["pread", 0] > 20


def test_slow_writes_are_fewer(sources):
    command = ["convert", sources / "in.safetensors", "out.qd", "--scheme", "int8", "--force"]
    command += ["--include", "layers.*", "--memory", "11MiB"]
    near = faults.count_calls("partial/new", *command)["pwrite", 0]
    assert faults.run(slow("pwrite", "partial/new"), *command).calls["pwrite", 0] < near


def test_a_stop_while_both_threads_work_resumes_to_the_same_bytes(sources):
    Path("far").mkdir()
    os.link(sources / "in.safetensors", "far/in")
    command = ["convert", "far/in", "far/out.qd", *INT4, *MEMORY]
    stop = Fault("pwrite", "partial/new", first=20, signal=signal.SIGUSR1, slow_path="far/")
    assert faults.run(stop, *command).result.status == qdist.STOPPED
    assert qdist.convert(*command[1:], "--resume")["resumed_slices"] > 0
    qdist.convert(command[1], "whole.qd", *INT4)
    assert snapshot("far/out.qd") == snapshot("whole.qd")


@pytest.mark.parametrize("output", ["out.qd", "out.safetensors"])
@pytest.mark.parametrize(
    ("call", "path", "saying"),
    [("pread", "in.safetensors", "cannot read"), ("pwrite", "partial/new", "cannot write")],
)
def test_a_failure_in_a_thread_fails_the_job(sources, output, call, path, saying):
    command = ["convert", sources / "in.safetensors", output, "--scheme", "f16", *MEMORY]
    failure = Fault(call, path, first=20, errno=errno.EIO, slow_path=path)
    outcome = faults.run(failure, *command)
    qdist.assert_failed(outcome.result, [saying, "Input/output error"])
    assert not Path(output).exists()


def cached_share(path):
    mapped = np.memmap(path, mode="r")
    flags = ctypes.create_string_buffer(mapped.size // mmap.PAGESIZE + 1)
    assert (
        ctypes.CDLL(None).mincore(ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(mapped.size), flags)
        == 0
    )
    return np.mean(np.frombuffer(flags.raw, np.uint8) & 1)


def evict(path):
    with Path(path).open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(path) > 0.1:
        pytest.skip("the temporary folder is in memory")


def test_a_large_job_leaves_the_page_cache_as_it_was():
    matrix = gaussian(2048, 2048)
    safetensors_files.write("in.safetensors", {f"w{i}": matrix for i in range(10)})
    qdist.convert("in.safetensors", "warm.qd", *MEMORY)
    assert cached_share("in.safetensors") > 0.9
    evict("in.safetensors")
    slowed = faults.run(
        slow("pread", "in.safetensors"), "convert", "in.safetensors", "cold.qd", *MEMORY, ranks=2
    )
    assert slowed.result.status == 0, slowed.result.transcript
    assert max(map(cached_share, ["in.safetensors", "warm.qd", "cold.qd"])) < 0.1
    assert snapshot("cold.qd") == snapshot("warm.qd")
