"""Runs the program with fault_injector.c loaded into its ranks."""

import os
import tempfile
from collections import Counter
from dataclasses import dataclass

from support import qdist

INJECTOR = os.environ.get("QDIST_FAULT_INJECTOR", str(qdist.REPOSITORY / "build/tests/libfault_injector.so"))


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


@dataclass
class Outcome:
    result: qdist.Result
    fired: bool
    calls: Counter  # on matching paths, by call and rank


def run(fault, *arguments, ranks=None):
    with tempfile.NamedTemporaryFile("r") as log:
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
        }
        result = qdist.run(*arguments, ranks=ranks, env=env)
        lines = [line.split() for line in log]
    fired = any(verdict == "fired" for _, _, verdict in lines)
    return Outcome(result, fired, Counter((call, int(rank)) for call, rank, _ in lines))


def count_calls(path, *arguments, ranks=None):
    """The calls that a successful run makes on paths that contain `path`, by call and rank."""
    outcome = run(Fault("nothing", path), *arguments, ranks=ranks)
    assert outcome.result.status == 0, outcome.result.transcript
    return outcome.calls
