"""What ranks send, read and open besides the weights."""

from pathlib import Path

from support import hf_folders, qdist, safetensors_files, storage
from support.tensors import gaussian

FEW_RANKS, MANY_RANKS = 2, 17  # with more than 16, rank 0 only deals


def total(seen, field):
    return sum(rank[field] for rank in seen)


def test_metadata_traffic_does_not_grow_with_ranks_times_tensors():
    def convert(n_tensors, ranks):
        tensor = gaussian(8, 8)
        safetensors_files.write("in.safetensors", {f"layers.{i}.weight": tensor for i in range(n_tensors)})
        return storage.probe("convert", "in.safetensors", "out.qd", "--force", ranks=ranks)

    n_tensors = 4000
    few, many, many_with_one_tensor = (
        convert(n_tensors, FEW_RANKS),
        convert(n_tensors, MANY_RANKS),
        convert(1, MANY_RANKS),
    )
    # A tensor is described to one rank, once.
    assert total(many, "message_bytes") < 1500 * n_tensors
    assert total(many, "messages") < n_tensors / 16 + 4 * MANY_RANKS
    # What reaches every rank depends on neither.
    for field in ("collectives", "collective_bytes"):
        assert len({rank[field] for rank in few + many + many_with_one_tensor}) == 1
    # A rank reads the HDF5 headers of its own datasets, and the parts of the index that lead to them.
    assert total(many, "file_reads") < 3 * total(few, "file_reads")


def test_a_rank_opens_only_the_files_that_it_needs():
    n_shards, n_ranks = 12, 4
    hf_folders.write("in", {f"w{i:02}": gaussian(1024, 1024) for i in range(n_shards)}, n_shards)
    with storage.mocked() as (env, events):
        qdist.convert("in", "out", "--to", "hf", ranks=n_ranks, env=env)
    for rank in range(1, n_ranks):
        own = [event for event in events if event.rank == rank]
        written = {Path(write.path).name for write in storage.writes(own)}
        assert 0 < len(written) < n_shards
        needed = {f"{folder}/{name}" for name in written for folder in ("in", "out.qdist-partial/new")}
        assert {event.path for event in own if event.kind == "open"} == needed | {"out.qdist-partial/writers"}
