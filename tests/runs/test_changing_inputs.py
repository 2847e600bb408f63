"""An input that changes while a job reads it. A rank is frozen at a chosen call while the test changes it."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from support import (
    faults,
    gguf_files,
    hdf5_files,
    hf_folders,
    llama_folders,
    qdist,
    safetensors_files,
    trains,
)
from support.faults import Fault
from support.folders import snapshot
from support.tensors import gaussian

TENSORS = {f"w{i}.weight": gaussian(256, 512, seed=i, dtype="F32") for i in range(4)}
CONVERT = ["convert", "in", "out.qd", "--scheme", "int8"]
WORK = Path("out.qd.qdist-partial")
AFTER_A_SLICE = Fault("pread", "/in/model.safetensors", first=-3, signal=signal.SIGSTOP)


def run_with(event, fault, *command, ranks=None):
    """A negative `first` counts from the last call of an undisturbed run."""
    if fault.first < 0:
        counted = ["counted.qd" if word == "out.qd" else word for word in command]
        n_calls = faults.count_calls(fault.path, *counted)[fault.call, 0]
        fault = Fault(fault.call, fault.path, first=n_calls + 1 + fault.first, signal=fault.signal)

    def meanwhile(_, pid):
        try:
            faults.wait_for_state(pid, "T")
            time.sleep(0.02)  # a tick of the clock that stamps files
            event(pid)
        finally:
            os.kill(pid, signal.SIGCONT)

    outcome = faults.run(fault, *command, ranks=ranks, once_fired=meanwhile)
    assert outcome.fired
    return outcome.result


def rewrite(path, shares=(0.1, 0.9)):
    """In place, with the same size and times, and away from the middle, which a watch samples."""
    before = Path(path).stat()
    with Path(path).open("r+b") as file:
        for share in shares:
            file.seek(int(before.st_size * share) // 4 * 4)
            file.write(b"    ")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    shutil.copy2(path, "other")
    rewrite("other")
    Path("other").replace(path)


def write_folder(n_shards=1):
    side_files = {"config.json": b'{"n": "' + b"1" * 99 + b'"}', "notes.txt": b"begun\n"}
    hf_folders.write("in", TENSORS, n_shards, side_files=side_files)


@pytest.mark.parametrize("options", [[], ["--force"]], ids=["plain", "force"])
@pytest.mark.parametrize("change", [rewrite, replace, os.remove, lambda path: os.truncate(path, 1 << 20)])
def test_weights_that_change_between_slices(change, options):
    write_folder()
    result = run_with(lambda _: change("in/model.safetensors"), AFTER_A_SLICE, *CONVERT, *options)
    qdist.assert_failed(result, ["in", "during the run"])
    assert not Path("out.qd").exists()
    assert WORK.exists() == (change is replace)


@pytest.mark.parametrize(
    "name", ["model.safetensors.index.json", "config.json", "model-00001-of-00002.safetensors"]
)
def test_any_file_of_a_folder_counts_until_the_commit(name):
    write_folder(2)
    at_the_end = Fault("fsync", "partial/new", first=2, signal=signal.SIGSTOP)
    qdist.assert_failed(run_with(lambda _: rewrite(f"in/{name}"), at_the_end, *CONVERT), "during the run")
    assert not Path("out.qd").exists()


@pytest.mark.parametrize("write", [safetensors_files.write, hdf5_files.write], ids=["safetensors", "hdf5"])
def test_a_change_while_another_rank_starts_to_read(write):
    write("in", {f"w{i}": gaussian(1024, 1024, seed=i, dtype="F32") for i in range(3)})
    first_write = Fault("pwrite", "partial/new", rank=1, signal=signal.SIGSTOP)
    result = run_with(lambda _: rewrite("in", (0.1, 0.4, 0.9)), first_write, *CONVERT, ranks=2)
    qdist.assert_failed(result, "during the run")


def test_a_change_between_the_trials_and_the_writing():
    write_folder()
    laying_out = Fault("open", "partial/new", signal=signal.SIGSTOP)
    result = run_with(lambda _: rewrite("in/model.safetensors"), laying_out, *CONVERT, "--max-error", "0.1")
    qdist.assert_failed(result, "during the run")


def test_a_table_that_changes_while_it_is_fitted():
    safetensors_files.write("input", {"table": trains.noisy_table(8000, 64)})
    fitting = Fault("pread", "/input", first=-4, signal=signal.SIGSTOP)
    result = run_with(
        lambda _: rewrite("input"), fitting, "convert", "input", "out.qd", "--scheme", "tt:rank=4"
    )
    qdist.assert_failed(result, "during the run")


def test_a_killed_run_is_not_resumed_into_a_mix():
    write_folder()
    shutil.copy("in/model.safetensors", "first")
    kill = Fault("rename", "partial/new", signal=signal.SIGKILL)
    rewrite("in/model.safetensors", [0.9])
    faults.run(kill, *CONVERT)
    shutil.copy("first", "in/model.safetensors")
    qdist.assert_failed(qdist.run(*CONVERT, "--resume"), ["w3.weight", "has changed"])


def test_a_stop_does_not_vouch_for_a_link_that_was_switched_for_a_while():
    for seed, name in enumerate("ab"):
        safetensors_files.write(name, {f"w{i}": gaussian(1024, 1024, seed=(seed, i)) for i in range(4)})
    Path("in").symlink_to("a")

    def point_at(name):
        Path("in").unlink()
        Path("in").symlink_to(name)

    def switch_and_stop(pid):
        point_at("b")
        os.kill(pid, signal.SIGUSR1)

    writing = Fault("pwrite", "partial/new", first=-8, signal=signal.SIGSTOP)
    assert run_with(switch_and_stop, writing, *CONVERT).status == qdist.STOPPED
    point_at("a")
    assert "rechecking" in qdist.run(*CONVERT).stderr


def write_imatrix(path, power):
    sums = {f"blk.{i}.ffn_down.weight": np.arange(1.0, 513) ** power for i in range(2)}
    gguf_files.write_older_imatrix(path, sums)


def test_an_imatrix_that_is_another_for_a_while():
    """A run is killed after it has used the second, and resumed with the first."""
    llama_folders.write("in")
    write_imatrix("imatrix", 1)
    command = ["convert", "in", "out.gguf", "--scheme", "q4_k", "--imatrix", "imatrix"]
    laying_out = Fault("open", "partial/new", signal=signal.SIGSTOP)
    result = run_with(lambda _: write_imatrix("imatrix", 2), laying_out, *command)
    qdist.assert_failed(result, ["imatrix", "during the run"])

    write_imatrix("imatrix", 1)
    before_each_sync = Fault("fsync", "partial/", persists=True, signal=signal.SIGSTOP)

    def swap_and_kill(_, pid):
        faults.wait_for_state(pid, "T")
        journal = Path("out.gguf.qdist-partial/journal")
        write_imatrix("imatrix", 2)
        while journal.stat().st_size < 1000:
            os.kill(pid, signal.SIGCONT)
            faults.wait_for_state(pid, "T")
        os.kill(pid, signal.SIGKILL)

    faults.run(before_each_sync, *command, once_fired=swap_and_kill)
    write_imatrix("imatrix", 1)
    qdist.assert_failed(qdist.run(*command), ["down_proj", "has changed"])


def write_near_the_end(path):
    with Path(path).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"    ")


@pytest.mark.parametrize("change", [write_near_the_end, os.utime])
def test_a_write_to_bytes_not_yet_read_fails_and_a_rerun_continues(change):
    write_folder()
    result = run_with(lambda _: change("in/model.safetensors"), AFTER_A_SLICE, *CONVERT)
    qdist.assert_failed(result, ["model.safetensors", "during the run", "kept"])
    assert not Path("out.qd").exists()
    assert qdist.convert(*CONVERT[1:])["resumed_slices"] > 0
    qdist.convert("in", "fresh.qd", *CONVERT[3:])
    assert snapshot("out.qd") == snapshot("fresh.qd")


def chmod_and_more(_):
    Path("in/config.json").touch()
    for path in Path("in").iterdir():
        path.chmod(0o444)
        os.link(path, f"link-{path.name}")


def append_to_log(_):
    with Path("in/notes.txt").open("a") as log:
        log.write("half done\n")


@pytest.mark.parametrize("event", [chmod_and_more, append_to_log, lambda _: Path("in/new.txt").touch()])
def test_harmless_events_change_nothing(event):
    write_folder()
    result = run_with(event, AFTER_A_SLICE, *CONVERT, "--json")
    assert result.status == 0, result.transcript
    assert result.json()["resumed_slices"] == 0
    assert snapshot("out.qd") == snapshot("counted.qd")
    assert not WORK.exists()


@pytest.mark.parametrize("path", ["in/model.safetensors", "made.qd"])
def test_verify_watches_both_sides(path):
    write_folder()
    qdist.convert("in", "made.qd", "--scheme", "int8")
    command = ["verify", "made.qd", "--against", "in"]
    assert run_with(lambda _: Path(path).chmod(0o640), AFTER_A_SLICE, *command).status == 0
    qdist.assert_failed(run_with(lambda _: os.utime(path), AFTER_A_SLICE, *command), "during the run")
    # The first tensor has been read by then.
    result = run_with(lambda _: rewrite(path, [0.1]), AFTER_A_SLICE, *command)
    qdist.assert_failed(result, "differs|damaged")
