"""torch.distributed.checkpoint reads what qdist writes, and the other way round."""

import copy
import io
import pickle
import shutil
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Each forked rank would otherwise import it, which takes seconds.
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from support import qdist
from support.folders import file_names, flip_bit, snapshot, write_files

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def seeded(*shape, dtype=torch.float32):
    return (9 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).abs()).to(dtype)


def contents(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    if isinstance(value, list):
        return [contents(item) for item in value]
    return value.getvalue() if isinstance(value, io.BytesIO) else value


def loaded_by_torch(folder):
    dcp_to_torch_save(folder, "loaded.pt")
    return torch.load("loaded.pt", weights_only=False)


def read_by_qdist(folder, **options):
    qdist.convert(folder, "read.safetensors", "--force", **options)
    return load_file("read.safetensors")


def index_of(folder):
    return pickle.loads(Path(folder, ".metadata").read_bytes())


def _join_and_run(rank, mesh_shape, meeting, work):
    torch.set_num_threads(1)
    size = torch.Size(mesh_shape).numel()
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
    work(torch.distributed.init_device_mesh("cpu", mesh_shape))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def on_ranks(mesh_shape, work):
    """Forks, so that the ranks need not import torch again."""
    with tempfile.TemporaryDirectory() as folder:
        arguments, size = (mesh_shape, f"{folder}/ranks", work), torch.Size(mesh_shape).numel()
        torch.multiprocessing.start_processes(_join_and_run, arguments, size, start_method="fork")


SHARDED = {
    "rows": (seeded(67, 70), [Shard(0), Shard(0)]),
    "columns": (seeded(70, 67, dtype=torch.bfloat16), [Replicate(), Shard(1)]),
    "grid": (seeded(65, 131, dtype=torch.float16), [Shard(0), Shard(1)]),
    "cube": (seeded(3, 9, 11, dtype=torch.int64), [Shard(2), Shard(1)]),
    "with_empty_chunks": (seeded(1, 5), [Shard(0), Shard(1)]),
    "replicated": (seeded(7), [Replicate(), Replicate()]),
}
WHOLE = {name: tensor for name, (tensor, _) in SHARDED.items()}


@pytest.fixture(scope="module")
def saved_by_four_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")

    def save(mesh):
        state = {name: distribute_tensor(tensor, mesh, cuts) for name, (tensor, cuts) in SHARDED.items()}
        dcp.save(state | {"step": 7}, checkpoint_id=folder)

    on_ranks((2, 2), save)
    return folder


@pytest.fixture
def sharded(saved_by_four_ranks):
    shutil.copytree(saved_by_four_ranks, "in")


@contextmanager
def edited_index():
    index = index_of("in")
    yield index
    Path("in/.metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize("ranks", [None, 3])
def test_tensors_cut_on_any_axes_are_joined(sharded, ranks):
    assert len(index_of("in").state_dict_metadata["grid"].chunks) == 4
    assert contents(read_by_qdist("in", ranks=ranks)) == contents(WHOLE)


def test_chunks_may_be_listed_in_any_order(sharded):
    with edited_index() as index:
        for name in WHOLE:
            index.state_dict_metadata[name].chunks.reverse()
    assert contents(read_by_qdist("in")) == contents(WHOLE)


def test_every_dtype_and_shape_goes_both_ways():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    dtypes += [torch.float8_e4m3fn, torch.float8_e5m2]
    shapes = [(), (1,), (0, 3), (7, 1, 33)]
    tensors = {f"{dtype}/é{shape}": seeded(*shape, dtype=dtype) for dtype in dtypes for shape in shapes}
    tensors["transposed"] = seeded(5, 7).t()
    dcp.save(tensors, checkpoint_id="in")
    assert contents(read_by_qdist("in")) == contents(tensors)
    qdist.convert("read.safetensors", "out", "--to", "dcp", "--shard-size", "2000", ranks=2)
    assert len(file_names("out")) > 3
    assert contents(loaded_by_torch("out")) == contents(tensors)


def test_any_number_of_ranks_load_the_output(sharded):
    qdist.convert("in", "out", "--to", "dcp", ranks=2)

    def load(mesh):
        state = {
            name: distribute_tensor(torch.zeros_like(tensor), mesh, [Shard(tensor.ndim - 1)])
            for name, tensor in WHOLE.items()
        }
        state["step"] = 0
        dcp.load(state, checkpoint_id="out")
        assert state.pop("step") == 7
        assert contents({name: tensor.full_tensor() for name, tensor in state.items()}) == contents(WHOLE)

    for n_ranks in (1, 3):
        on_ranks((n_ranks,), load)


@pytest.mark.parametrize("scheme", ["none", "int8"])
def test_a_large_tensor_is_written_in_chunks_with_their_own_crcs(scheme):
    stack = seeded(1, 1501, 1001).expand(19, -1, -1) + torch.arange(19).view(-1, 1, 1)
    save_file({"stack": stack}, "in.safetensors")
    qdist.convert("in.safetensors", "in.qd", "--scheme", scheme)
    qdist.restore("in.qd", "out", "--to", "dcp", ranks=3)
    index = index_of("out")
    assert [chunk.sizes[0] for chunk in index.state_dict_metadata["stack"].chunks] == [7, 7, 5]
    for place in index.storage_data.values():
        with Path("out", place.relative_path).open("rb") as file:
            file.seek(place.offset)
            assert zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip() is None
    state = {"stack": torch.empty_like(stack)}
    dcp.load(state, checkpoint_id="out")
    assert torch.equal(state["stack"], read_by_qdist("in.qd")["stack"])
    qdist.restore("in.qd", "alone", "--to", "dcp", "--memory", "1M")
    assert snapshot("alone") == snapshot("out")


def training_state():
    return {
        "model": {"fc.weight": seeded(80, 96), "fc._extra_state": io.BytesIO(b"fp8"), "fc.bias": seeded(80)},
        "optimizer": {"state": [{"exp_avg": seeded(80, 96)}], "param_groups": [{"lr": 0.1, "betas": (1, 2)}]},
        "epoch": 3,
        "nothing": None,
    }


def test_only_precision_is_lost_through_an_archive():
    state = training_state()
    dcp.save(state, checkpoint_id="in")
    files = {"common.pt": b"common", "metadata.json": b'{"sharded_backend": "torch_dist"}', "a/notes": b"x"}
    write_files("in", files)
    with edited_index() as before:
        before.mcore_data = {"model.fc.weight": {"nd_reformulated_orig_global_shape": (80, 96)}}
    assert qdist.convert("in", "out.qd", "--scheme", "int8")["notes"] == []
    assert qdist.restore("out.qd", "back")["notes"] == []

    after, restored = index_of("back"), loaded_by_torch("back")
    assert list(after.state_dict_metadata) == list(before.state_dict_metadata)
    for field in ("planner_data", "storage_meta", "version", "mcore_data"):
        assert getattr(after, field) == getattr(before, field)
    assert {name: Path("back", name).read_bytes() for name in files} == files
    weight, rounded = state["model"].pop("fc.weight"), restored["model"].pop("fc.weight")
    assert 0 < (rounded - weight).norm() / weight.norm() < 0.01
    assert contents(restored) == contents(state)


def test_filtered_and_renamed_tensors_load():
    state = training_state()
    dcp.save(state, checkpoint_id="in")
    report = qdist.convert(
        "in", "out", "--to", "dcp", "--exclude", "optimizer.*", "--rename", "^model.fc.b=b"
    )
    assert "optimizer.param_groups" in " ".join(report["notes"])
    del state["optimizer"]["state"]
    state["bias"] = state["model"].pop("fc.bias")
    assert contents(loaded_by_torch("out")) == contents(state)
    qdist.refuses(
        "convert", "in", "new", "--to", "dcp", "--rename", ".*bias=epoch", saying=["epoch", "collide"]
    )


def test_each_tied_name_is_stored():
    weight = seeded(4, 5)
    torch.save({"embed": weight, "head": weight}, "in.pt")
    qdist.convert("in.pt", "out", "--to", "dcp")
    assert contents(loaded_by_torch("out")) == contents({"embed": weight, "head": weight})


def test_what_is_left_out_is_named(sharded):
    shutil.copy("in/__0_0.distcp", "in/__9_0.distcp")
    notes = " ".join(qdist.convert("in", "out.safetensors")["notes"])
    assert "byte entries" in notes
    assert "__9_0.distcp" in notes


def test_force_leaves_nothing_of_an_older_checkpoint(sharded):
    dcp.save({"weight": seeded(3)}, checkpoint_id="new")
    write_files("new", {"metadata.json": b"{}"})
    write_files("in", {"common.pt": b"older", "notes": b"mine"})
    qdist.refuses("convert", "new", "in", "--to", "dcp", saying="--force")
    qdist.refuses("convert", "new", "in", "--to", "zarr", "--force", saying="would mix")
    qdist.convert("new", "in", "--to", "dcp", "--force")
    assert file_names("in") == {".metadata", "__0_0.distcp", "metadata.json", "notes"}


def refuses(*words, source="in"):
    qdist.refuses("convert", source, "out.safetensors", saying=words)


def last_chunk(index, name="rows"):
    """Its description, and its key in storage_data."""
    chunk = max(index.state_dict_metadata[name].chunks, key=lambda chunk: chunk.offsets)
    return chunk, MetadataIndex(name, chunk.offsets)


@pytest.mark.parametrize("name", [".metadata", "__2_0.distcp"])
def test_a_missing_file(sharded, name):
    Path("in", name).unlink()
    refuses(f"in/{name}", "missing", "incomplete")


@pytest.mark.parametrize("name", [".metadata", "__2_0.distcp"])
def test_a_truncated_file(sharded, name):
    path = Path("in", name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    refuses(f"in/{name}", "truncated")


@pytest.mark.parametrize("name", [".metadata", "__2_0.distcp"])
def test_one_file_instead_of_the_folder(sharded, name):
    refuses("give the folder", source=f"in/{name}")


def test_a_missing_chunk(sharded):
    with edited_index() as index:
        index.state_dict_metadata["rows"].chunks.remove(last_chunk(index)[0])
    refuses("'rows'", "cover only", "incomplete")


def test_a_chunk_without_a_file(sharded):
    with edited_index() as index:
        del index.storage_data[last_chunk(index)[1]]
    refuses("'rows'", "no file", "incomplete")


def test_a_chunk_listed_twice(sharded):
    with edited_index() as index:
        index.state_dict_metadata["rows"].chunks.append(copy.copy(last_chunk(index)[0]))
    refuses("'rows'", "overlap")


@pytest.mark.parametrize(("shift", "cause"), [(-1, "overlap"), (1, "outside")])
def test_a_misplaced_chunk(sharded, shift, cause):
    with edited_index() as index:
        chunk, key = last_chunk(index)
        chunk.offsets = torch.Size([chunk.offsets[0] + shift, 0])
        index.storage_data[MetadataIndex("rows", chunk.offsets)] = index.storage_data.pop(key)
    refuses("'rows'", cause)


@pytest.mark.parametrize("path", ["../outside.distcp", "{folder}/outside.distcp"])
def test_a_path_that_leaves_the_folder(sharded, path):
    with edited_index() as index:
        place = index.storage_data[last_chunk(index)[1]]
        shutil.copy(Path("in", place.relative_path), "outside.distcp")
        place.relative_path = path.format(folder=Path.cwd())
    refuses("'rows'", "outside.distcp", "leaves")


def test_an_index_of_another_save(sharded):
    with edited_index() as index:
        index.state_dict_metadata["rows"].properties.dtype = torch.int32
    refuses("'rows'", "I32", "different saves")
    with edited_index() as index:
        entry = index.state_dict_metadata["rows"]
        entry.properties.dtype = torch.float32
        entry.chunks = [ChunkStorageMetadata(torch.Size([0, 0]), entry.size)]
    refuses("'rows'", "shape", "different saves")


@pytest.mark.parametrize("name", ["rows", "grid"])
def test_a_flipped_bit(sharded, name):
    index = index_of("in")
    place = index.storage_data[last_chunk(index, name)[1]]
    flip_bit(Path("in", place.relative_path), place.offset + place.length // 2)
    refuses(f"'{name}'", "CRC")


def test_a_compressed_chunk(sharded):
    with edited_index() as index:
        index.storage_data[last_chunk(index)[1]].transform_descriptors = ["stream.zstd/1"]
    refuses("'rows'", "stream.zstd/1")


def test_safetensors_payloads():
    kind = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter("in", serialization_format=kind)
    dcp.save({"step": seeded(), "weight": seeded(4, 5)}, storage_writer=writer)
    refuses("serialization_format")


def test_per_rank_indexes(sharded):
    Path("in/.metadata").rename("in/__0.metadata")
    refuses("use_collectives")
