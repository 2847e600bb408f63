"""Trials of one command with one fault each, and what must hold after every one of them."""

import errno
import os
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from support import faults, qdist
from support.archive_reader import Archive
from support.faults import Fault
from support.folders import snapshot
from support.tensors import relative_error

# Every path of a trial, its inputs' too, has this in it.
PLACE = "swept"
OUTPUT = f"{PLACE}/out"
WORK = "qdist-partial"

ERRORS = {"allocate": errno.ENOMEM, "pwrite": errno.ENOSPC, "fallocate": errno.EDQUOT, "open": errno.ESTALE}
CHANGES_THE_DISK = {"open", "pwrite", "write", "ftruncate", "fallocate", "fsync", "mkdir", "rename", "remove"}
MUST_BE_REPORTED = {"pwrite", "write", "rename"}
# A paced run is long enough to sync and mark slices on its way.
PACED_MILLISECONDS = 600


@dataclass(frozen=True)
class Trial:
    kind: str
    fault: Fault
    stack: str = ""
    # For a signal from outside, this long after the fault has fired.
    victim: str = ""
    signal: int = 0
    wait_seconds: float = 0

    def strike(self, launcher_pid, rank_pid):
        time.sleep(self.wait_seconds)
        with suppress(ProcessLookupError):
            os.kill(launcher_pid if self.victim == "launcher" else rank_pid, self.signal)


def failures(log):
    """Each call of a run fails, once or from then on."""
    for call, number in _numbered(log):
        fault = Fault(call.name, PLACE, call.rank, number, errno=ERRORS.get(call.name, errno.EIO))
        yield Trial(call.name, fault, call.stack)
        if call.name in ("pwrite", "fsync", "rename"):
            yield Trial(f"{call.name}, lasting", replace(fault, persists=True), call.stack)


def crashes(log):
    """A rank dies at each call that may change the disk."""
    for call, number in _numbered(log):
        if call.name in CHANGES_THE_DISK:
            fault = Fault(call.name, PLACE, call.rank, number, signal=signal.SIGKILL)
            yield Trial("SIGKILL at a call", fault, call.stack)


def random_signal(log, generator):
    has_launcher = any(call.rank for call in log) and not qdist.IS_HYDRA
    victim = generator.choice(["rank", "launcher"] if has_launcher else ["rank"])
    number = generator.choice([signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
    rank = generator.choice(log).rank
    n_calls = sum(call.rank == rank for call in log)
    # Until MPI has started, a rank cannot catch signals and a launcher cannot pass them on.
    first = 1 + next(i for i, call in enumerate(c for c in log if c.rank == rank) if call.name != "allocate")
    pace = Fault("any", PLACE, rank, first, persists=True, delay_ms=1 + PACED_MILLISECONDS // n_calls)
    wait_seconds = generator.uniform(0, (n_calls - first) * pace.delay_ms / 1000)
    return Trial(f"{number.name} to a {victim}", pace, "", victim, number, wait_seconds)


def _numbered(log):
    counts = Counter()
    for call in log:
        counts[call.name, call.rank] += 1
        yield call, counts[call.name, call.rank]


def _visible(files):
    return {name: content for name, content in files.items() if WORK not in name}


def _work_folders():
    return list(Path(PLACE).rglob(f"*{WORK}"))


class Sweep:
    """Every trial starts from what PLACE holds when this is made. `older` is how the user left it."""

    def __init__(self, command, ranks, older, is_exact=True):
        self.command, self.ranks, self.older, self.is_exact = command, ranks, older, is_exact
        self.start = snapshot(PLACE)
        shutil.copytree(PLACE, "start")
        self.resumed_states = []
        whole = faults.run(Fault("nothing", PLACE), *command, ranks=ranks, traces=True)
        assert whole.result.status == 0, whole.result.transcript
        self.log = whole.log
        Path(PLACE).rename("finished")
        self.finished = snapshot("finished")

    def run(self, trial):
        """Returns whether the fault happened: which rank gets which slice differs from run to run."""
        shutil.rmtree(PLACE, ignore_errors=True)
        shutil.copytree("start", PLACE)
        strike = trial.strike if trial.victim else None
        outcome = faults.run(trial.fault, *self.command, ranks=self.ranks, once_fired=strike)
        result, state = outcome.result, snapshot(PLACE)
        try:
            if trial.fault.errno:
                self._check_failure(trial.fault, outcome, state)
            else:
                self._check_signal(trial, result, state)
            self._check_resume(state)
        except AssertionError as error:
            raise AssertionError(f"{trial}\n{error}\n{result.transcript}") from error
        return outcome.fired and (result.status != 0 or not trial.victim)

    def _is_finished(self, state):
        if _visible(state) == self.finished:
            return True
        if self.is_exact or _visible(state) == _visible(self.start) or "out" not in state:
            return False
        ours, whole = Archive(OUTPUT), Archive("finished/out")
        return all(relative_error(ours.values(name), whole.values(name)) < 1e-4 for name in whole.tensors)

    def _check_older_output(self, state):
        """In the middle of an exchange, some of its files are in the work folder."""
        if _visible(state) in (_visible(self.start), self.older) or self._is_finished(state):
            return
        assert any(name.endswith(f"{WORK}/old") for name in state), "the output is neither old nor new"
        for name, content in self.older.items():
            places = [name, name.replace("out/", f"out/.{WORK}/old/", 1)]
            assert content in [state.get(place) for place in places], f"{name} is lost"

    def _check_failure(self, fault, outcome, state):
        result = outcome.result
        if result.status == 0:
            assert not (outcome.fired and fault.call in MUST_BE_REPORTED), "it was not reported"
            assert self._is_finished(state), "success, with a wrong output"
            assert not _work_folders() or fault.call in ("remove", "stat"), "work is left after success"
            return
        qdist.assert_failed(result, "out of memory" if fault.call == "allocate" else os.strerror(fault.errno))
        message = result.error
        if "is complete" in message:
            assert self._is_finished(state), "it is not complete"
            return
        self._check_older_output(state)
        is_exchanging = any((folder / "old").exists() for folder in _work_folders())
        assert not (is_exchanging and "remove that folder" in message), "that would remove the older output"
        if any(WORK in name for name in self.start):
            assert _work_folders() or self._is_finished(self.start), "an earlier run's work is gone"
        elif is_exchanging:
            assert "older files" in message, "it does not say where the older files are"
        else:
            assert _visible(state) == self.start, "failure, with the output changed"
            named = [folder for folder in _work_folders() if f"kept in {folder}:" in message]
            assert named == _work_folders(), "it does not say what it left"
            assert bool(named) == ("--resume" in message), "it says that it left work"

    def _check_signal(self, trial, result, state):
        if trial.signal == signal.SIGUSR1:
            assert result.status in (0, qdist.STOPPED), "it did not stop cleanly"
            assert result.stderr.count("qdist: stopped:") == (result.status != 0), "not one message"
        assert result.stderr.count(qdist.ERROR_PREFIX) <= 1, "several messages"
        assert result.status != 0 or self._is_finished(state), "success, with a wrong output"
        self._check_older_output(state)

    def _check_resume(self, state):
        """Many faults leave the same bytes on disk, and those are resumed once."""
        if state in self.resumed_states:
            return
        self.resumed_states.append(state)
        qdist.succeeds(*self.command, "--resume", ranks=None if self.ranks else 2)
        assert self._is_finished(snapshot(PLACE)), "the resumed output is wrong"
        assert not _work_folders(), "work is left after the resume"
