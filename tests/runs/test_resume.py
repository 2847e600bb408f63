"""--resume, signals and --time-limit."""

import errno
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import faults, hf_folders, qdist, safetensors_files, sinks, trains
from support.archive_reader import Archive
from support.faults import Fault
from support.folders import flip_bit, snapshot
from support.sinks import ARCHIVE, HF, SINKS
from support.tensors import Tensor, gaussian, relative_error, small_model

WORK = Path("out.qdist-partial")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    sinks.write_sources(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def lookalikes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookalikes")
    sinks.write_sources(folder, seed=1)
    yield folder
    shutil.rmtree(folder)


def uninterrupted(command):
    qdist.succeeds(*("whole" if word == "out" else word for word in command))
    return snapshot("whole")


def midway(command, call="pwrite", path="qdist-partial/new", **effect):
    """A fault two thirds through the calls that the command makes."""
    counted = ["counted" if word == "out" else word for word in command]
    n_calls = faults.count_calls(path, *counted, "--force")[call, 0]
    return Fault(call, path, first=(2 * n_calls + 2) // 3, **effect)


def stop_midway(command):
    result = faults.run(midway(command, "pread", "input-", signal=signal.SIGUSR1), *command).result
    assert result.status == qdist.STOPPED, result.transcript
    return result


def resume(command, *options, **keywords):
    report = qdist.succeeds(*command, "--resume", "--json", *options, **keywords).json()
    assert not list(Path().rglob("*qdist-partial"))
    return report


def test_every_sink_is_tried():
    assert set(qdist.listed("Formats")) == set(map(str, SINKS)) | sinks.ONLY_READ


@pytest.mark.parametrize("sink", SINKS, ids=str)
def test_a_stopped_run_ends_with_the_same_bytes_on_other_ranks(sources, lookalikes, sink):
    command = sink.command(sources)
    expected = uninterrupted(command)
    message = stop_midway(command).stderr
    assert "--resume" in message
    assert str(WORK) in message
    assert not Path("out").exists()

    changed = "layers.0|'w'|embed_tokens|word_embeddings"
    qdist.refuses(*sink.command(lookalikes), "--resume", saying=["has changed", changed, "--force"])
    report = resume(command, "--memory", "7MiB" if sink.source == "marian" else "4MiB", ranks=3)
    assert 0 < report["resumed_slices"] < report["slices"]
    assert snapshot("out") == expected

    assert resume(command, ranks=2)["was_complete"]
    qdist.refuses(*sink.command(lookalikes), "--resume", saying=["exists", "--force"])
    assert snapshot("out") == expected


def test_a_restore_resumes(sources):
    qdist.succeeds(*ARCHIVE.command(sources, "input-archive"))
    command = ["restore", "input-archive", "out"]
    expected = uninterrupted(command)
    stop_midway(command)
    assert resume(command, ranks=2)["resumed_slices"] > 0
    assert snapshot("out") == expected


def test_with_nothing_to_resume_it_starts_afresh(sources):
    command = ARCHIVE.command(sources)
    report = resume(command)
    assert (report["resumed_slices"], report["was_complete"]) == (0, False)
    assert snapshot("out") == uninterrupted(command)


@pytest.mark.parametrize("options", [[], ["--force"]], ids=["plain", "force"])
def test_the_same_command_continues_without_resume(sources, options):
    command = ARCHIVE.command(sources)
    stop_midway(command)
    assert qdist.succeeds(*command, *options, "--json").json()["resumed_slices"] > 0
    assert not WORK.exists()
    assert snapshot("out") == uninterrupted(command)
    qdist.refuses(*command, saying=["exists", "--force"])


def test_only_force_drops_the_work_of_another_command(sources, lookalikes):
    stop_midway(ARCHIVE.command(sources))
    qdist.refuses(*ARCHIVE.command(sources), "--scheme", "int4", saying=["options", str(WORK), "--force"])
    qdist.refuses(*ARCHIVE.command(lookalikes), saying=["has changed", "--force"])
    assert qdist.succeeds(*ARCHIVE.command(lookalikes), "--force", "--json").json()["resumed_slices"] == 0
    assert snapshot("out") == uninterrupted(ARCHIVE.command(lookalikes))


@pytest.mark.parametrize("change", [["--rule", "layers.2.*=int4"], ["--exclude", "layers.2.*"]])
def test_another_recipe_is_noticed(sources, change):
    command = ARCHIVE.command(sources)
    stop_midway(command)
    qdist.refuses(*command, *change, "--resume", saying=["options", "--force"])
    assert "afresh" in resume([*command, *change], "--force", ranks=2)["notes"][-1]
    assert snapshot("out") == uninterrupted([*command, *change])


def test_another_side_file_is_noticed(sources):
    shutil.copytree(sources / "input-folder", "input-folder")
    stop_midway(HF.command("."))
    flip_bit("input-folder/tokenizer.model", 0)
    qdist.refuses(*HF.command("."), "--resume", saying="side files")


@pytest.mark.parametrize("is_complete", [False, True])
def test_force_starts_afresh_from_another_checkpoint(sources, lookalikes, is_complete):
    qdist.succeeds(*ARCHIVE.command(sources)) if is_complete else stop_midway(ARCHIVE.command(sources))
    resume(ARCHIVE.command(lookalikes), "--force", ranks=2)
    assert snapshot("out") == uninterrupted(ARCHIVE.command(lookalikes))


@pytest.mark.parametrize("offset", [12, 1 << 20, -1], ids=["header", "weights", "end"])
@pytest.mark.parametrize("sink", [ARCHIVE, sinks.Sink("pt")], ids=str)
def test_a_damaged_output_is_not_taken_for_complete(sources, sink, offset):
    qdist.succeeds(*sink.command(sources))
    flip_bit("out", offset % Path("out").stat().st_size)
    qdist.refuses(*sink.command(sources), "--resume", saying=["exists", "--force"])


def test_an_older_folder_stays_until_the_resumed_run_ends(sources):
    hf_folders.write("out", small_model(), side_files={"config.json": b"older"})
    older, command = snapshot("out"), [*HF.command(sources), "--force"]
    stop_midway(command)
    assert snapshot("out").items() >= older.items()
    assert resume(command)["resumed_slices"] > 0
    assert snapshot("out") == uninterrupted(command)


def test_a_torn_journal_costs_only_its_end(sources):
    command = HF.command(sources)
    expected = uninterrupted(command)
    faults.run(Fault("rename", "qdist-partial/new", signal=signal.SIGKILL), *command)
    shutil.copytree(WORK, "kept")
    journal = (WORK / "journal").read_bytes()
    n_resumed = []
    for length in [*range(0, len(journal), len(journal) // 7), len(journal)]:
        shutil.copytree("kept", WORK, dirs_exist_ok=True)
        (WORK / "journal").write_bytes(journal[:length] + b"\xff" * 9)
        n_resumed.append(resume(command)["resumed_slices"])
        assert snapshot("out") == expected
        shutil.rmtree("out")
    assert n_resumed == sorted(n_resumed)
    assert len(set(n_resumed)) > 2


def leave_finished_work(command):
    """Returns the files of a run that is killed as it commits."""
    assert faults.run(Fault("rename", "qdist-partial/new", signal=signal.SIGKILL), *command).fired
    return [path for path in [WORK / "new", *(WORK / "new").rglob("*")] if path.is_file()]


def flip_bits(path):
    size = path.stat().st_size
    for offset in {0, size // 2, size - 1} if size else ():
        flip_bit(path, offset)


DAMAGES = {
    "flipped": flip_bits,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 3),
    "lost": Path.unlink,
}


@pytest.fixture(scope="module")
def small_sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    sinks.write_sources(folder, row_counts=(64, 64, 64), n_columns=1024)
    return folder


@pytest.mark.parametrize("sink", SINKS, ids=str)
def test_damaged_work_is_done_again(small_sources, sink):
    command = sink.command(small_sources)
    expected = uninterrupted(command)
    files = leave_finished_work(command)
    shutil.copytree(WORK, "kept")
    for kind in ["none", *DAMAGES]:
        shutil.copytree("kept", WORK, dirs_exist_ok=True)
        for path in files if kind in DAMAGES else ():
            DAMAGES[kind](path)
        report = resume(command)
        assert snapshot("out") == expected, kind
        assert kind == "flipped" or (report["resumed_slices"] == report["slices"]) == (kind == "none")
        shutil.rmtree("out") if Path("out").is_dir() else Path("out").unlink()


def test_only_the_damaged_slice_is_done_again(sources):
    command = ARCHIVE.command(sources)
    (file,) = leave_finished_work(command)
    flip_bit(file, file.stat().st_size // 4)
    report = resume(command, ranks=3)
    assert report["resumed_slices"] == report["slices"] - 1
    assert "1 of the slices" in report["notes"][-1]
    assert snapshot("out") == uninterrupted(command)


@pytest.mark.parametrize("form", ["qd", "fbtt"])
def test_a_damaged_train_is_fitted_again(form):
    safetensors_files.write("in", {"table.weight": trains.noisy_table(40_000, 64)})
    command = ["convert", "in", "out", "--to", form, "--scheme", "tt:rank=16:cores=f16"]
    expected = uninterrupted(command)
    largest = max(leave_finished_work(command), key=lambda path: path.stat().st_size)
    shutil.copytree(WORK, "kept")
    assert resume(command)["resumed_slices"] == 2
    Path("out").rename("undamaged")
    Path("kept").rename(WORK)
    os.truncate(largest, largest.stat().st_size // 3)
    assert resume(command)["resumed_slices"] == 0
    assert snapshot("out") == expected


def test_a_slice_is_marked_only_after_its_sync(sources):
    command = ARCHIVE.command(sources)
    failure = Fault("fsync", "qdist-partial/new", rank=1, errno=errno.EIO, persists=True)
    outcome = faults.run(failure, *command, ranks=2)
    qdist.assert_failed(outcome.result, "out")
    assert outcome.calls["pwrite", 1] > 0
    assert resume(command)["resumed_slices"] < sinks.N_SLICES


def test_a_full_disk_keeps_the_work_and_says_so(sources):
    command = HF.command(sources)
    failure = Fault("rename", "qdist-partial/new", errno=errno.EDQUOT)
    result = faults.run(failure, *command, ranks=2).result
    qdist.assert_failed(result, ["quota", "100% is done", str(WORK), "--resume", "remove"])
    assert resume(command)["resumed_slices"] == sinks.N_SLICES
    assert snapshot("out") == uninterrupted(command)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_other_signals_leave_resumable_work(sources, number):
    command = ARCHIVE.command(sources)
    result = faults.run(midway(command, signal=number), *command).result
    assert result.status == -number, result.transcript
    assert resume(command)["resumed_slices"] > 0
    assert snapshot("out") == uninterrupted(command)


def test_a_signal_to_one_rank_stops_all(sources):
    command = ARCHIVE.command(sources)
    stop = Fault("open", "qdist-partial/new", rank=1, signal=signal.SIGUSR1)
    result = faults.run(stop, *command, ranks=3).result
    assert result.status == qdist.STOPPED, result.transcript
    assert result.stderr.count("SIGUSR1") == 1
    resume(command)
    assert snapshot("out") == uninterrupted(command)


def test_a_time_limit_stops_the_job(sources):
    command = ARCHIVE.command(sources)
    result = faults.run(midway(command, delay_ms=3000), *command, "--time-limit", "3s").result
    assert result.status == qdist.STOPPED, result.transcript
    assert "--time-limit" in result.stderr
    resume(command, "--time-limit", "1-00:00:00")
    assert snapshot("out") == uninterrupted(command)


def test_a_time_limit_that_allows_no_progress_fails_and_keeps_earlier_work(sources):
    command = ARCHIVE.command(sources)
    too_short = [*command, "--resume", "--time-limit", "0.001s"]
    qdist.refuses(*too_short, saying=["--time-limit", "anything new", "raise"], ranks=2)
    stop_midway(command)
    qdist.refuses(*too_short, saying=["--time-limit", "anything new"])
    assert resume(command)["resumed_slices"] > 0


def test_a_job_finishes_in_runs_that_could_never_read_all_of_its_input(sources):
    command = ARCHIVE.command(sources)
    stop = midway(command, "pread", "input-", signal=signal.SIGUSR1)
    statuses = (faults.run(stop, *command, "--resume").result.status for _ in range(sinks.N_SLICES + 1))
    assert next(statuses) == qdist.STOPPED
    assert 0 in statuses
    assert snapshot("out") == snapshot("counted")


@pytest.mark.parametrize("touched", [None, "input-folder/config.json", WORK / "new"])
def test_finished_slices_are_read_again_only_if_a_file_was_touched_since_the_stop(sources, touched):
    shutil.copytree(sources / "input-folder", "input-folder")
    command = ARCHIVE.command(".")
    stop_midway(command)
    if touched:
        os.utime(touched)
    assert ("rechecking" in qdist.succeeds(*command, "--resume").stderr) == bool(touched)


@pytest.mark.parametrize(
    ("command", "first", "second"),
    [
        ("synth out --to safetensors --params 10M", "--seed 1", "--seed 2"),
        ("average -o out --weights 1,3", "input-a input-b", "input-b input-a"),
    ],
    ids=["seed", "order"],
)
def test_a_stop_does_not_vouch_for_other_values_from_the_same_files(command, first, second):
    for seed, name in enumerate(["input-a", "input-b"]):
        safetensors_files.write(name, {f"w{i}": gaussian(1024, 1024, seed=(seed, i)) for i in range(4)})
    stopped = f"{command} {first}".split()
    assert faults.run(midway(stopped, signal=signal.SIGUSR1), *stopped).result.status == qdist.STOPPED
    qdist.refuses(*f"{command} {second}".split(), saying=["has changed", "--force"])


def test_runs_that_only_recheck_are_not_requeued_for_ever():
    safetensors_files.write("input-many", {f"w{i}": gaussian(1024, 1024, seed=i) for i in range(2)})
    command = ["convert", "input-many", "out", "--to", "safetensors"]
    stop = Fault("pwrite", "partial/new", first=2, signal=signal.SIGUSR1)
    assert faults.run(stop, *command).result.status == qdist.STOPPED
    rechecking = Fault("pread", "partial/new", first=2, delay_ms=1000)
    for _ in range(2):
        os.utime("input-many")
        result = faults.run(rechecking, *command, "--time-limit", "1s").result
        if result.status != qdist.STOPPED:
            break
    qdist.assert_failed(result, "anything new")


@pytest.mark.parametrize("n_writes", [1, 2, 4])
def test_a_stop_does_not_vouch_for_damage_that_is_yet_to_be_mended(n_writes):
    safetensors_files.write("input-many", {f"w{i}": gaussian(1024, 1024, seed=i) for i in range(9)})
    command = ["convert", "input-many", "out", "--to", "safetensors"]
    stop_midway(command)
    for offset in range(1 << 20, 9 << 20, 2 << 20):
        flip_bit(WORK / "new", offset)
    # The frame takes the first write, and a slice two more.
    stop = Fault("pwrite", "partial/new", first=n_writes, signal=signal.SIGUSR1)
    assert faults.run(stop, *command).result.status == qdist.STOPPED
    resume(command)
    assert snapshot("out") == snapshot("counted")


@pytest.mark.parametrize("limit", ["", "0s", "30", "-5", "5x", "1:2:3:4", "nan", "1e400"])
def test_a_time_limit_that_is_none(sources, limit):
    qdist.refuses(
        *HF.command(sources), f"--time-limit={limit}", saying="--time-limit", status=qdist.WRONG_USAGE
    )


def test_two_jobs_exclude_each_other_and_a_dead_one_does_not(sources):
    command = ARCHIVE.command(sources)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(faults.run, midway(command, signal=signal.SIGSTOP), *command)
        while not (frozen := stopped_processes()):
            assert not first.done(), first.result().result.transcript
            time.sleep(0.05)
        try:
            qdist.refuses(*command, "--force", saying="another qdist", ranks=2)
        finally:
            os.kill(frozen[0], signal.SIGKILL)
    resume(command)
    assert snapshot("out") == uninterrupted(command)


def stopped_processes():
    children = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    return [int(pid) for pid in children if "State:\tT" in Path(f"/proc/{pid}/status").read_text()]


def test_a_run_resumes_during_and_after_its_trials(sources):
    command = [*sinks.Sink("qd").command(sources), "--scheme", "int4,int8", "--max-error", "0.05"]
    expected = uninterrupted(command)
    for stop in [
        midway(command, "pread", "input-", signal=signal.SIGUSR1),
        midway(command, signal=signal.SIGUSR1),
    ]:
        assert faults.run(stop, *command).result.status == qdist.STOPPED
        resume(command, ranks=2)
        assert snapshot("out") == expected
        Path("out").unlink()


def test_trains_resume_table_by_table():
    tables = {f"table{i}": Tensor.of(trains.noisy_table(8000 + i, 64).array) for i in range(4)}
    safetensors_files.write("input-tables", tables)
    command = ["convert", "input-tables", "out", "--to", "qd", "--scheme", "tt:rank=8"]
    uninterrupted(command)
    stop_midway(command)
    assert 0 < resume(command, ranks=3)["resumed_slices"] < len(tables)
    for name in tables:
        assert relative_error(Archive("out").values(name), Archive("whole").values(name)) < 1e-4
    assert qdist.verify("out", "--against", "input-tables")["ok"]
    assert resume(command, ranks=2)["was_complete"]
    safetensors_files.write("input-tables", tables | {"table3": gaussian(8003, 64, dtype="F32")})
    qdist.refuses(*command, "--resume", saying="exists")
