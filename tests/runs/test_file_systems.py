"""NFS, missing locks and full disks, on a mock of the storage."""

from collections import defaultdict
from pathlib import Path

import pytest

from support import qdist, safetensors_files, storage
from support.tensors import gaussian

PAGE_BYTES = 4096
OUTPUTS = ["out.qd", "out.safetensors", "out.pt"]


@pytest.fixture(autouse=True)
def source(in_an_empty_folder):
    """Each tensor is a run of its own, and ends inside a page."""
    safetensors_files.write("in.safetensors", {f"w{i}": gaussian(1025, 1025, seed=i) for i in range(5)})


def endangered_pages(events):
    """Those that a rank writes through its cache, unlocked, while another rank writes them too. Rank 0 may
    do so before the others start; and after they end, once it has dropped what it had cached."""
    turns = [i for i, event in enumerate(events) if event.rank != 0 and storage.writes([event])]
    drops = [i for i, event in enumerate(events) if event.kind == "drop-cache" and event.rank == 0]
    first = min(i for i, event in enumerate(events) if event.rank != 0 and event.kind == "open")
    end = min((i for i in drops if i > turns[-1]), default=len(events))
    writers, cached = defaultdict(set), set()
    for write in storage.writes(events[first:end]):
        for page in (write.offset // PAGE_BYTES, (write.offset + write.n_bytes - 1) // PAGE_BYTES):
            writers[page].add(write.rank)
            if write.kind == "cached-write":
                cached.add(page)
    return {page for page in cached if len(writers[page]) > 1}


@pytest.mark.parametrize("output", OUTPUTS)
def test_ranks_on_nfs_share_no_cached_page(output):
    qdist.convert("in.safetensors", output)
    expected = Path(output).read_bytes()
    with storage.mocked("nfs") as (env, events):
        qdist.convert("in.safetensors", output, "--force", ranks=3, env=env)
    assert Path(output).read_bytes() == expected
    kinds = {write.kind for write in storage.writes(events) if write.rank != 0}
    assert kinds == {"locked-write" if output == "out.qd" else "direct-write"}
    assert not endangered_pages(events)


def test_elsewhere_ranks_do_share_cached_pages():
    with storage.mocked() as (env, events):
        qdist.convert("in.safetensors", "out.safetensors", ranks=3, env=env)
    assert {write.kind for write in storage.writes(events)} == {"cached-write"}
    assert endangered_pages(events)


def test_nfs_without_direct_io_takes_one_rank():
    with storage.mocked("nfs", "no-direct-io") as (env, _):
        qdist.refuses(
            "convert", "in.safetensors", "out.pt", ranks=2, env=env, saying=["out.pt", "NFS", "one rank"]
        )
        qdist.convert("in.safetensors", "out.pt", env=env)


def test_nfs_without_range_locks_takes_no_hdf5_output():
    qdist.convert("in.safetensors", "in.h5")
    with storage.mocked("nfs", "no-range-locks") as (env, _):
        qdist.refuses(
            "convert", "in.safetensors", "out.qd", ranks=2, env=env, saying=["out.qd", "NFS", "lock service"]
        )
        qdist.convert("in.h5", "out.pt", ranks=2, env=env)


def test_without_flock_a_note_says_that_jobs_are_not_excluded():
    assert qdist.convert("in.safetensors", "locked.qd")["notes"] == []
    with storage.mocked("no-flock") as (env, _):
        result = qdist.succeeds("convert", "in.safetensors", "out.qd", ranks=2, env=env)
    assert result.stderr.count("not excluded") == 1
    assert Path("out.qd").read_bytes() == Path("locked.qd").read_bytes()


@pytest.mark.parametrize("output", OUTPUTS[:2])
@pytest.mark.parametrize(
    ("traits", "free_bytes", "saying"),
    [([], 5 << 20, ["needs 10.5 MB", "free"]), (["over-quota"], None, ["10.5 MB", "quota"])],
    ids=["full", "quota"],
)
def test_a_full_disk_shows_before_any_weight_is_written(output, traits, free_bytes, saying):
    with storage.mocked(*traits, free_bytes=free_bytes) as (env, events):
        qdist.refuses("convert", "in.safetensors", output, ranks=2, env=env, saying=[output, *saying])
    assert {event.rank for event in events} == {0}
    assert sum(write.n_bytes for write in storage.writes(events)) < PAGE_BYTES
