"""Runs the program with scale/storage_mock.c loaded into its ranks, or as scale/probe.h describes."""

import json
import os
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from support import qdist

PROGRAMS = Path(qdist.BINARY).parent / "tests/scale"


@dataclass(frozen=True)
class Event:
    rank: int
    kind: str
    offset: int
    n_bytes: int
    path: str  # from the current folder


@contextmanager
def mocked(*traits, free_bytes=None):
    """Gives the `env` for a run on such storage, and a list that afterwards holds the run's events."""
    events = []
    with tempfile.NamedTemporaryFile("r") as log:
        env = {
            "LD_PRELOAD": PROGRAMS / "libstorage_mock.so",
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
            "MOCK_FOLDER": f"{Path.cwd()}/",
            "MOCK_LOG": log.name,
            "MOCK_TRAITS": ",".join(traits),
        }
        yield env | ({} if free_bytes is None else {"MOCK_FREE_BYTES": free_bytes}), events
        for line in log:
            rank, kind, offset, n_bytes, path = line.rstrip("\n").split(" ", 4)
            events.append(Event(int(rank), kind, int(offset), int(n_bytes), path))


def writes(events):
    """Those to the output's own files."""
    return [e for e in events if e.kind.endswith("-write") and ".qdist-partial/new" in e.path]


def probe(*arguments, ranks, env=None):
    """What each rank saw in a run that succeeded."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(qdist, "BINARY", str(PROGRAMS / "qdist_probe")),
    ):
        qdist.succeeds(*arguments, ranks=ranks, env={"PROBE_FOLDER": folder} | (env or {}))
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
