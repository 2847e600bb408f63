"""One job on several hosts that are joined by TCP."""

import shutil
import signal
from pathlib import Path

import pytest

from support import faults, hosts, qdist, safetensors_files, wrappers
from support.faults import Fault
from support.folders import snapshot
from support.hosts import NAMES
from support.tensors import gaussian

EVERYWHERE = ["--host", ",".join(NAMES), "-n", "3", qdist.BINARY]
CONVERT = ["convert", "in/model", "out/model.qd", "--scheme", "int8"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    hosts.require()
    with hosts.started(tmp_path_factory.mktemp("hosts")) as started:
        yield started


def write_model(folder, seed=0):
    """Those of two seeds have the same headers and sizes, and differ only in the last shard."""
    tensors = {f"layers.{i}.weight": gaussian(512, 1024, seed=i + (i == 23) * seed) for i in range(24)}
    safetensors_files.write("plain", tensors)
    Path(folder).mkdir()
    qdist.convert("plain", f"{folder}/model", "--to", "hf", "--shard-size", "8MB")
    Path(folder, "model/config.json").write_text("{}")


@pytest.fixture(autouse=True)
def folders(cluster, in_an_empty_folder):
    write_model("in")
    Path("out").mkdir()


def succeeds(result):
    assert result.status == 0, result.transcript
    return result


@pytest.mark.parametrize(
    "options", [["--scheme", "int4:group=32", "--rule", "layers.1*=fp8"], ["--scheme", "f16", "--to", "pt"]]
)
def test_hosts_with_different_kernels_write_the_same_bytes(cluster, options):
    best = qdist.convert("in/model", "alone.qd", *options)["isa"]
    levels = ["scalar", "avx2" if best == "avx512" else best, best]
    command = ["convert", "in/model", "out/model.qd", *options, "--json"]
    # Reads are slow, so that every host gets slices.
    slow = wrappers.write("slow", Fault("pread", "model-0", persists=True, delay_ms=50))
    programs = [
        [":", "--host", name, "-n", "1", "env", f"QDIST_ISA={level}", slow, *command]
        for name, level in zip(NAMES, levels, strict=True)
    ]
    report = succeeds(cluster.mpiexec(*[word for program in programs for word in program][1:])).json()
    assert report["ranks"] == 3
    assert wrappers.ranks_that_called(slow, "pread") == {0, 1, 2}
    assert snapshot("out/model.qd") == snapshot("alone.qd")


def refuses(cluster, *command, saying):
    before = snapshot("out")
    qdist.assert_failed(cluster.mpiexec(*EVERYWHERE, *command), saying)
    assert snapshot("out") == before


@pytest.mark.parametrize("hidden", ["in", "out"])
def test_a_host_that_cannot_see_a_folder_is_named(cluster, hidden):
    Path("empty").mkdir()
    with cluster.showing("node2", "empty", in_place_of=hidden):
        refuses(cluster, *CONVERT, saying=[f"{hidden}/model", "no such file", "host node2"])


def test_a_host_with_another_checkpoint_at_the_path_is_named(cluster):
    write_model("lookalike", seed=1)
    last_shard = max(Path("in/model").glob("*.safetensors"))
    with cluster.showing("node3", "lookalike", in_place_of="in"):
        refuses(cluster, *CONVERT, saying=[str(last_shard), "differs", "host node3"])
        qdist.succeeds(*CONVERT)
        refuses(cluster, "verify", "out/model.qd", "--against", "in/model", saying="host node3")


def test_a_host_may_have_its_own_copy_of_the_weights(cluster):
    shutil.copytree("in", "copy", ignore=shutil.ignore_patterns("config.json"))
    with cluster.showing("node3", "copy", in_place_of="in"):
        succeeds(cluster.mpiexec(*EVERYWHERE, *CONVERT))
    assert qdist.convert(*CONVERT[1:], "--resume")["was_complete"]


def test_a_host_with_an_earlier_work_folder_on_its_own_disk_is_named(cluster):
    stop = Fault("pwrite", "qdist-partial/new", first=3, signal=signal.SIGUSR1)
    command = ["convert", "in/model", "out/model.safetensors"]
    assert faults.run(stop, *command).result.status == qdist.STOPPED
    Path("out").rename("local")
    Path("out").mkdir()
    with cluster.showing("node2", "local", in_place_of="out"):
        refuses(cluster, *command, saying=["qdist-partial", "differs", "host node2"])
