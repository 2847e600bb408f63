"""Runs the program with fault_injector.c loaded into its ranks."""

import os
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from support import qdist

INJECTOR = os.environ.get("QDIST_FAULT_INJECTOR", str(qdist.REPOSITORY / "build/tests/libfault_injector.so"))
EVERY_RANK = -1


@dataclass(frozen=True)
class Fault:
    """Strikes `call` number `first` among those of one rank on paths that contain `path`."""

    call: str
    path: str
    rank: int = 0
    first: int = 1
    persists: bool = False
    errno: int = 0
    delay_ms: int = 0
    signal: int = 0
    slow_path: str = ""  # every call on such a path waits a little, whether it is struck or not


class Call(NamedTuple):
    name: str
    rank: int
    fired: bool
    pid: int
    stack: str


@dataclass
class Outcome:
    result: qdist.Result
    log: list

    @property
    def fired(self):
        return any(call.fired for call in self.log)

    @property
    def calls(self):
        """How many there were, by name and rank."""
        return Counter((call.name, call.rank) for call in self.log)


def _read_log(path):
    lines = [line.split() for line in Path(path).read_text().split("\n")[:-1]]
    return [Call(name, int(rank), mark == "fired", int(pid), stack) for name, rank, mark, pid, stack in lines]


def run(fault, *arguments, ranks=None, traces=False, once_fired=None, n_fired=1):
    """After `n_fired` strikes, `once_fired` is called with the launcher's pid and the struck rank's."""
    with tempfile.NamedTemporaryFile() as log:

        def watch(process):
            while once_fired and process.poll() is None:
                struck = [call for call in _read_log(log.name) if call.fired]
                if len(struck) >= n_fired:
                    once_fired(process.pid, struck[-1].pid)
                    return
                time.sleep(0.005)

        env = {
            "LD_PRELOAD": INJECTOR,
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
            "FAULT_LOG": log.name,
            "FAULT_CALL": fault.call,
            "FAULT_PATH": fault.path,
            "FAULT_RANK": fault.rank,
            "FAULT_FIRST": fault.first,
            "FAULT_LAST": 2**62 if fault.persists else fault.first,
            "FAULT_ERRNO": fault.errno,
            "FAULT_DELAY_MS": fault.delay_ms,
            "FAULT_SIGNAL": int(fault.signal),
            "FAULT_SLOW_PATH": fault.slow_path,
            "FAULT_TRACES": int(traces),
        }
        result = qdist.run(*arguments, ranks=ranks, env=env, meanwhile=watch)
        _wait_for_orphans({call.pid for call in _read_log(log.name)}, result)
        return Outcome(result, _read_log(log.name))


def wait_for_state(pid, state):
    """As /proc spells it: T for a stopped process, Z for one that has ended."""
    while f"State:\t{state}" not in Path(f"/proc/{pid}/status").read_text():
        time.sleep(0.005)


def _is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def _wait_for_orphans(pids, result):
    """Ranks outlive a launcher that was killed, but must not for long."""
    deadline = time.monotonic() + qdist.TIMEOUT_SECONDS
    while pids := [pid for pid in pids if _is_running(pid)]:
        if time.monotonic() > deadline:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            raise AssertionError(f"ranks hung\n{result.transcript}")
        time.sleep(0.02)


def count_calls(path, *arguments, ranks=None):
    """The calls that a successful run makes on paths that contain `path`, by call and rank."""
    outcome = run(Fault("nothing", path), *arguments, ranks=ranks)
    assert outcome.result.status == 0, outcome.result.transcript
    return outcome.calls
