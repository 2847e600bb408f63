"""An HDF5 input cannot crash or hang the program, exhaust its memory, or lead it to other files."""

import os
import random
import signal
import struct
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import faults, hdf5_files, qdist, safetensors_files
from support.faults import Fault
from support.folders import snapshot
from support.tensors import gaussian

WEIGHTS = gaussian(24, 32, dtype="F32")
N_FLIPS = 200 if os.environ.get("QDIST_SWEEP") == "full" else 12


def write_model(path):
    """In HDF5's oldest layout, which is h5py's default and has no checksums."""
    with h5py.File(path, "w") as file:
        file.attrs["config"] = "a model"
        file.create_dataset("layer/plain", data=WEIGHTS.array, track_times=False).attrs["axes"] = [b"x", b"y"]
        file.create_dataset("labels", data=["a", "bc"], dtype=h5py.string_dtype(), track_times=False)
        if not str(path).endswith(".weights.h5"):
            file.create_dataset("packed", data=WEIGHTS.array, chunks=(8, 16), compression="gzip")
    return bytearray(Path(path).read_bytes())


def names_here():
    return sorted(path.name for path in Path().iterdir())


def pack_keras(weights):
    with zipfile.ZipFile("in.keras", "w") as archive:
        archive.writestr("metadata.json", "{}")
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", bytes(weights))


def overrun_the_heap(content):
    """The first string of the global heap claims 256 MB."""
    struct.pack_into("<Q", content, content.index(b"GCOL") + 24, 1 << 28)


def stall_the_heap(content):
    """The global heap starts with free space of no size, which its parser never gets past."""
    struct.pack_into("<16x", content, content.index(b"GCOL") + 16)


def inflate_the_heap(content):
    """The string that refers to the global heap claims 2 GB."""
    reference = struct.pack("<IQ", len("a model"), content.index(b"GCOL"))
    struct.pack_into("<I", content, content.index(reference), 2**31 - 2)


@pytest.mark.parametrize("damage", [overrun_the_heap, inflate_the_heap])
def test_damaged_metadata_gets_a_message_from_every_command(damage):
    content = write_model("sound.weights.h5")
    qdist.convert("sound.weights.h5", "sound.qd")
    damage(content)
    Path("in.h5").write_bytes(content)
    pack_keras(content)
    qdist.refuses("inspect", "in.h5", saying=["in.h5", "HDF5"])
    qdist.refuses("inspect", "in.keras", saying=["in.keras", "HDF5"])
    qdist.refuses("convert", "in.h5", "out.qd", saying=["in.h5", "HDF5"], ranks=2)
    qdist.refuses("verify", "sound.qd", "--against", "in.h5", saying=["in.h5", "HDF5"])


def test_an_endless_loop_gets_a_message():
    content = write_model("in.h5")
    stall_the_heap(content)
    Path("in.h5").write_bytes(content)
    qdist.refuses("inspect", "in.h5", saying=["in.h5", "HDF5"])


@pytest.mark.skipif(qdist.IS_SANITIZED, reason="the sanitizer takes the signal")
def test_a_crash_over_a_workers_chunk_is_a_failure_of_the_job():
    with h5py.File("in.h5", "w") as file:
        for i in range(4):
            file.create_dataset(
                f"w{i}", data=np.full((1024, 2048), i, "u1"), chunks=(32, 2048), compression="gzip"
            )
    crash = Fault("pread", "in.h5", rank=1, first=12, signal=signal.SIGSEGV)
    outcome = faults.run(crash, "convert", "in.h5", "out.qd", ranks=2)
    assert outcome.fired
    qdist.assert_failed(outcome.result, ["in.h5", "crashed"])
    assert names_here() == ["in.h5"]


def test_a_stop_during_a_read_that_stalls_keeps_the_finished_work():
    with h5py.File("in.h5", "w") as file:
        for i in range(4):
            file.create_dataset(f"w{i}", data=np.full((1024, 1024), i, "u1"), chunks=(256, 1024))
    command = ["convert", "in.h5", "out.safetensors"]
    reads = [call for call in faults.run(Fault("nothing", "in.h5"), *command).log if call.name == "pread"]
    expected = snapshot("out.safetensors")
    Path("out.safetensors").unlink()
    n_child_reads = sum(call.pid != reads[0].pid for call in reads)
    stall = Fault("pread", "in.h5", first=n_child_reads, delay_ms=60_000)
    outcome = faults.run(stall, *command, once_fired=lambda pid, _: os.kill(pid, signal.SIGUSR1))
    assert outcome.result.status == qdist.STOPPED, outcome.result.transcript
    assert qdist.convert(*command[1:])["resumed_slices"] > 0
    assert snapshot("out.safetensors") == expected


def test_a_crash_while_attributes_are_restored_is_a_failure_of_the_job():
    write_model("in.h5")
    qdist.convert("in.h5", "in.qd")
    # The first read of a file in memory is of the skeleton's signature.
    crash = Fault("pread", "memfd:", signal=signal.SIGABRT)
    outcome = faults.run(crash, "restore", "in.qd", "out.h5", ranks=2)
    qdist.assert_failed(outcome.result, ["in.qd", "crashed"])
    assert names_here() == ["in.h5", "in.qd"]


def test_a_chunk_that_is_shorter_than_its_shape_is_refused():
    content = write_model("in.h5")
    struct.pack_into("<I", content, content.index(struct.pack("<3I", 8, 16, 4)), 9)
    Path("in.h5").write_bytes(content)
    qdist.refuses("convert", "in.h5", "out.safetensors", saying=["in.h5", "packed"])


def test_a_shape_that_contradicts_the_data_is_refused():
    hdf5_files.write("in.h5", {"w": WEIGHTS})
    content = Path("in.h5").read_bytes()
    Path("in.h5").write_bytes(content.replace(struct.pack("<2Q", 24, 32), struct.pack("<2Q", 24, 16), 1))
    qdist.refuses("convert", "in.h5", "out.qd", saying=["in.h5", "'w'", "damaged"])


def test_seeded_damage_ends_in_an_output_or_a_message():
    sound = write_model("in.h5")
    start = sound.index(WEIGHTS.data)
    places = [i for i, byte in enumerate(sound) if byte and not start <= i < start + len(WEIGHTS.data)]
    generator = random.Random(os.environ.get("QDIST_SWEEP_SEED", "0"))
    n_refused = 0
    for _ in range(N_FLIPS):
        content = sound.copy()
        for place in generator.sample(places, 3):
            content[place + generator.randrange(2) * (place + 1 < len(sound))] ^= 1 << generator.randrange(8)
        Path("in.h5").write_bytes(content)
        result = qdist.run("convert", "in.h5", "out.h5")
        if result.status == 0:
            Path("out.h5").unlink()
        else:
            qdist.assert_failed(result, "in.h5")
            n_refused += 1
        assert names_here() == ["in.h5"], result.transcript
    assert n_refused > 0


def touches(path, *arguments):
    outcome = faults.run(Fault("nothing", path), *arguments)
    return outcome.result, [call.name for call in outcome.log if call.name != "allocate"]


def test_a_link_to_another_file_is_kept_and_never_followed():
    hdf5_files.write("other.h5", {"group/secret": WEIGHTS})
    other = snapshot("other.h5")
    with h5py.File("in.h5", "w") as file:
        file["w"], file["away"] = WEIGHTS.array, h5py.ExternalLink(str(Path("other.h5").resolve()), "/group")
    result, calls = touches("other.h5", "convert", "in.h5", "out.h5")
    assert (result.status, calls) == (0, []), result.transcript
    assert hdf5_files.describe("out.h5") == hdf5_files.describe("in.h5")
    result, calls = touches("other.h5", "convert", "in.h5", "renamed.h5", "--rename", "^w$=away/w")
    qdist.assert_failed(result, ["'away'", "another file"])
    assert (calls, snapshot("other.h5")) == ([], other)


def test_a_virtual_dataset_is_refused_before_its_files_are_opened():
    with h5py.File("other.h5", "w") as file:
        file.create_dataset("secret", data=np.arange(8.0), maxshape=(None,))
    layout = h5py.VirtualLayout((8,), "f8", maxshape=(None,))
    source = h5py.VirtualSource(str(Path("other.h5").resolve()), "secret", (8,), maxshape=(None,))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    with h5py.File("in.h5", "w", libver=("v110", "v110")) as file:
        file.create_virtual_dataset("w", layout)
    result, calls = touches("other.h5", "convert", "in.h5", "out.qd")
    qdist.assert_failed(result, ["'w'", "other files"])
    assert calls == []


def test_plugins_are_searched_only_where_the_user_says(monkeypatch):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=np.zeros((64, 64), "f4"), compression="lzf")
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)
    result, calls = touches("plugin", "inspect", "in.h5")
    qdist.assert_failed(result, "HDF5_PLUGIN_PATH")
    assert "list" not in calls
    Path("plugins").mkdir()
    monkeypatch.setenv("HDF5_PLUGIN_PATH", "plugins")
    assert "list" in touches("plugin", "inspect", "in.h5")[1]


def test_plain_data_that_was_never_written_is_its_fill_value():
    with h5py.File("in.h5", "w", userblock_size=512) as file:
        file.create_dataset("w", (3, 4), "f4", fillvalue=2.5)
    qdist.convert("in.h5", "out.safetensors")
    assert safetensors_files.read("out.safetensors")["w"].array.tolist() == [[2.5] * 4] * 3


def test_a_small_file_of_very_many_chunks_is_within_the_limits():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", (512, 512), "f4", chunks=(2, 2), fillvalue=2.5)
    qdist.convert("in.h5", "out.safetensors", "--memory", "8MiB")
    assert np.all(safetensors_files.read("out.safetensors")["w"].array == 2.5)
