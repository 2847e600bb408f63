"""Any one call fails, or a signal comes at any moment. support/sweep.py says what must hold afterwards."""

import gzip
import os
import random
import shutil
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import faults, qdist, safetensors_files, sinks, sweep, trains
from support.faults import Fault
from support.folders import snapshot
from support.sweep import OUTPUT, PLACE

# "quick" takes a sample; "stacks" takes each call that a new chain of callers makes; "full" takes every call.
DEPTH = os.environ.get("QDIST_SWEEP", "quick")
N_SIGNALS = {"quick": 1, "stacks": 6, "full": 20}[DEPTH]
N_QUICK_CALLS = 4
SEED = os.environ.get("QDIST_SWEEP_SEED", "0")


@dataclass(frozen=True)
class Case:
    name: str
    source: str
    options: tuple
    ranks: int | None = None
    start: str = "older"
    verb: str = "convert"

    def command(self, folder):
        return [self.verb, folder / f"input-{self.source}", OUTPUT, *self.options]

    def __str__(self):
        return self.name


INT8, HF = ("--to", "qd", "--scheme", "int8"), ("--to", "hf", "--shard-size", "1MB")
TT = ("--to", "qd", "--scheme", "tt:rank=4")
BOUNDED = ("--to", "qd", "--scheme", "int4,int8", "--max-error", "0.05")
CASES = [
    Case("qd", "folder", INT8, ranks=2),
    Case("hf", "folder", HF),
    *(
        # Even --force replaces no zarr folder.
        Case(
            sink.name,
            sink.source,
            ("--to", sink.name, *sink.options),
            start="folder" if sink.name == "zarr" else "older",
        )
        for sink in sinks.SINKS
        if sink.name not in ("qd", "hf")
    ),
    Case("safetensors-on-2", "dcp", ("--to", "safetensors"), ranks=2, start="nothing"),
    Case("gzip", "gzip", INT8, start="nothing"),
    Case("restore", "archive", (), verb="restore", start="nothing"),
    Case("tt", "tables", TT, ranks=2),
    Case("max-error", "folder", BOUNDED),
    Case("stopped-qd", "folder", INT8, start="stopped"),
    Case("stopped-hf", "folder", HF, start="stopped"),
    Case("exchanging-hf", "folder", HF, start="exchanging"),
    Case("complete-pt", "folder", ("--to", "pt"), start="complete"),
]


def write_sources(folder, seed):
    """The first tensor is all that rank 0 takes at once, so another rank gets the rest."""
    sinks.write_sources(folder, seed, row_counts=(1024, 8, 8), n_columns=1024)
    qdist.convert(folder / "input-folder", folder / "input-archive", *INT8)
    qdist.convert(folder / "input-folder", folder / "input-dcp", "--to", "dcp")
    (folder / "input-gzip").write_bytes(gzip.compress((folder / "input-nemo").read_bytes(), 1))
    # Ranks fit the first together, and the others alone.
    tables = {f"table{i}": trains.noisy_table(n_rows, 64, seed) for i, n_rows in enumerate([4096, 125, 216])}
    safetensors_files.write(folder / "input-tables", tables)
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = [write_sources(tmp_path_factory.mktemp(PLACE), seed) for seed in range(2)]
    yield folders
    for folder in folders:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def tally(request):
    """The trials in which the fault happened, by kind."""
    counts = Counter()
    yield counts
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print(
            f"\n{counts.total()} trials:", *(f"{n:6} {kind}" for kind, n in sorted(counts.items())), sep="\n"
        )


@pytest.fixture(scope="module")
def known_stacks():
    return set()


def write_older_output(case, source, older_source):
    Path(OUTPUT if case.start == "folder" else PLACE).mkdir(parents=True)
    if case.start not in ("nothing", "folder"):
        qdist.succeeds(*case.command(source if case.start == "complete" else older_source))
    if Path(OUTPUT).is_dir():
        Path(OUTPUT, "notes.txt").write_text("not the checkpoint's")
    return snapshot(PLACE)


def run_up_to_start(case, source):
    """Returns the command to try."""
    command = case.command(source)
    if case.start in ("nothing", "complete"):
        return [*command, "--resume"]
    interruption = {
        "stopped": Fault("fsync", "qdist-partial/journal", first=2, signal=signal.SIGKILL),
        "exchanging": Fault("rename", "qdist-partial/new", first=2, signal=signal.SIGKILL),
    }.get(case.start)
    if not interruption:
        return [*command, "--force"]
    assert faults.run(interruption, *command, "--force").fired
    return [*command, "--force", "--resume"]


def choose(trials, generator, known_stacks):
    if DEPTH == "quick":
        return generator.sample(trials, N_QUICK_CALLS)
    if DEPTH == "full":
        return trials
    new = {(trial.kind, trial.stack, trial.fault.rank): trial for trial in trials}
    chosen = [trial for key, trial in new.items() if key not in known_stacks]
    known_stacks.update(new)
    return chosen


@pytest.mark.parametrize("case", CASES, ids=str)
def test_any_one_fault(case, sources, tally, known_stacks):
    older = write_older_output(case, *sources)
    trials = sweep.Sweep(run_up_to_start(case, sources[0]), case.ranks, older, is_exact=case.options != TT)
    assert {"allocate", "open", "pread", "close"} <= {call.name for call in trials.log}
    assert {call.rank for call in trials.log if call.name == "pread"} == set(range(case.ranks or 1))

    generator = random.Random(f"{SEED} {case}")
    signals = [sweep.random_signal(trials.log, generator) for _ in range(N_SIGNALS)]
    calls = [*sweep.failures(trials.log), *sweep.crashes(trials.log)]
    problems = []
    for trial in [*choose(calls, generator, known_stacks), *signals]:
        try:
            tally[trial.kind] += trials.run(trial)
        except AssertionError as problem:
            problems.append(str(problem))
    assert not problems, "\n\n".join(problems)


@pytest.mark.parametrize(("name", "rank"), [("qd", 1), ("keras", 0)], ids=["a worker", "inside HDF5"])
def test_memory_may_run_out_anywhere(name, rank, sources, tally):
    (case,) = (case for case in CASES if case.name == name)
    older = write_older_output(case, *sources)
    trials = sweep.Sweep(run_up_to_start(case, sources[0]), case.ranks, older, is_exact=True)
    failures = [t for t in sweep.failures(trials.log) if t.kind == "allocate" and t.fault.rank == rank]
    assert failures
    for trial in {trial.stack: trial for trial in failures}.values():
        tally[trial.kind] += trials.run(trial)
