"""Signals through the launcher, in each long phase, and what a fault at an awkward moment leaves."""

import errno
import gzip
import os
import signal
from pathlib import Path

import pytest

from support import faults, hf_folders, qdist, safetensors_files, sinks, trains
from support.faults import Fault
from support.folders import file_names, snapshot, write_files
from support.tensors import gaussian, random_bits, small_model

HF = ["convert", "in", "out", "--to", "hf", "--force"]


def signal_launcher(number):
    return lambda launcher_pid, _: os.kill(launcher_pid, number)


def write_table():
    safetensors_files.write("input", {"table": trains.noisy_table(100_000, 64)})
    return "pread", "input", ["out.qd", "--scheme", "tt:rank=4"]


def write_gzip():
    sinks.SOURCES["nemo"]("nemo", {"w": random_bits("U8", 16 << 20)})
    Path("input").write_bytes(gzip.compress(Path("nemo").read_bytes(), 0))
    return "pread", "input", ["out.qd"]


def write_side_file(call):
    hf_folders.write("input", small_model(), side_files={"large.txt": bytes(60 << 20)})
    return call, "large.txt", ["out", "--to", "hf"]


PHASES = {
    "fitting": write_table,
    "indexing": write_gzip,
    "fingerprinting": lambda: write_side_file("pread"),
    "copying": lambda: write_side_file("pwrite"),
}


@pytest.mark.parametrize("phase", PHASES)
def test_sigusr1_to_the_launcher_ends_a_long_phase(phase):
    call, path, output = PHASES[phase]()
    slow = Fault(call, path, first=8, persists=True, delay_ms=250)
    stop = signal_launcher(signal.SIGUSR1)
    outcome = faults.run(slow, "convert", "input", *output, ranks=2, once_fired=stop)
    assert outcome.result.status == qdist.STOPPED, outcome.result.transcript
    assert outcome.result.stderr.count("qdist: stopped: ") == 1
    # Each phase has 50 such calls or more to go.
    assert sum(call.fired for call in outcome.log) < 25


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda n: n.name)
def test_a_short_run_on_several_ranks_keeps_most_of_its_work(number):
    n_slices = 24
    safetensors_files.write("in", {f"w{i}": random_bits("U8", 1 << 20, seed=i) for i in range(n_slices)})
    command = ["convert", "in", "out.safetensors"]
    qdist.convert("in", "whole.safetensors")

    def strike(launcher_pid, rank_pid):
        os.kill(rank_pid if number == signal.SIGKILL else launcher_pid, number)

    slow = Fault("pwrite", "partial/new", rank=faults.EVERY_RANK, persists=True, delay_ms=300)
    outcome = faults.run(slow, *command, ranks=3, once_fired=strike, n_fired=n_slices * 3 // 4)
    assert outcome.result.status != 0, outcome.result.transcript
    assert qdist.convert(*command[1:], "--resume")["resumed_slices"] >= n_slices // 2
    assert snapshot("out.safetensors") == snapshot("whole.safetensors")


def test_trials_outlast_the_finding_that_the_output_is_another():
    """Otherwise a job that needs two time slots for its trials would start them again for ever."""
    safetensors_files.write("in", {f"w{i}": gaussian(64, 128, seed=i) for i in range(3)})
    Path("out.qd").write_text("older")
    command = [
        "convert",
        "in",
        "out.qd",
        "--scheme",
        "int4,int8",
        "--max-error",
        "0.05",
        "--force",
        "--resume",
    ]
    result = qdist.succeeds(*command, "--progress", "lines")
    assert result.stderr.count("trial 1: 100%") == 1 + result.stderr.count("trial 1: 100% of 0 B"), (
        result.stderr
    )
    qdist.convert(*("whole.qd" if word == "out.qd" else word for word in command[1:]))
    assert snapshot("out.qd") == snapshot("whole.qd")


def test_files_that_cannot_be_put_back_are_not_called_removable():
    hf_folders.write("in", small_model())
    hf_folders.write("out", small_model(), 3)
    result = faults.run(Fault("rename", "out/", first=3, persists=True, errno=errno.EIO), *HF).result
    qdist.assert_failed(result, ["older files are in out/.qdist-partial", "keep that folder", "--resume"])
    assert "remove" not in result.error


@pytest.mark.parametrize(
    ("call", "path"), [("stat", "tokenizer.model"), ("list", "/source"), ("pread", "/source/")]
)
def test_a_failed_look_at_the_input_is_not_taken_for_an_answer(call, path):
    hf_folders.write("source", small_model())
    command = ["convert", Path("source").resolve(), "out.qd"]
    fault = Fault(call, path, errno=errno.ESTALE, first=2 if call == "pread" else 1)
    qdist.assert_failed(faults.run(fault, *command).result, os.strerror(errno.ESTALE))


def test_no_failed_stat_lets_force_replace_the_input():
    safetensors_files.write("in.safetensors", small_model())
    before = snapshot(".")
    command = ["convert", "in.safetensors", "./in.safetensors", "--scheme", "f16", "--force"]
    n_calls = faults.run(Fault("nothing", "./in."), *command).calls["stat", 0]
    for first in range(1, n_calls + 1):
        result = faults.run(Fault("stat", "./in.", first=first, errno=errno.EIO), *command).result
        qdist.assert_failed(result, "is the input|input/output error")
        assert snapshot(".") == before


def test_a_zarr_loses_its_metadata_before_any_chunk():
    sinks.SOURCES["nemo"]("in", small_model())
    chunks = {f"model_weights/{name}/{i}.0": b"chunk" for name in "abcdefgh" for i in range(2)}
    write_files("out", chunks | {"model_weights/metadata.json": b"{}"})
    kill = Fault("rename", "out/", first=2, signal=signal.SIGKILL)
    assert faults.run(kill, "convert", "in", "out", "--to", "nemo-dir", "--force").fired
    assert {name for name in file_names("out") if "partial" not in name} == set(chunks)


@pytest.mark.parametrize("overtaken_at", [None, "lock", "writers"])
def test_a_resume_waits_for_a_job_that_is_ending(overtaken_at):
    hf_folders.write("in", small_model())
    command = ["convert", "in", "out.qd", "--resume"]
    results = []

    def start_second(_, first_pid):
        def end_first(_, second_pid):
            os.kill(first_pid, signal.SIGCONT)
            if overtaken_at:
                faults.wait_for_state(first_pid, "Z")
                faults.wait_for_state(second_pid, "T")
                os.kill(second_pid, signal.SIGCONT)

        faults.wait_for_state(first_pid, "T")
        opening = Fault("open", "partial/writers")
        if overtaken_at:
            opening = Fault("open", f"partial/{overtaken_at}", signal=signal.SIGSTOP)
        results.append(faults.run(opening, *command, once_fired=end_first).result)

    freeze = Fault("rename", "partial/new", signal=signal.SIGSTOP)
    assert faults.run(freeze, *command, once_fired=start_second).result.status == 0
    assert "Already complete" in results[0].stdout, results[0].transcript
