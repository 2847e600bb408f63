"""The .nemo container and its folders: plain, gzip, damaged and foreign."""

import gzip
import tarfile
from pathlib import Path

import pytest

from support import qdist, safetensors_files, torch_files
from support.folders import file_names, flip_bit, snapshot, write_files
from support.nemo_files import CONFIG, WEIGHTS, pack, unpack
from support.tensors import gaussian, random_bits, small_model

SIDE_FILES = {CONFIG: b"target: a.Model\n", "0f_vocab.txt": "naïve\n".encode(), "z/" + "y" * 120: b""}
MEGATRON_BACKENDS = {"dcp": b"torch_dist", "zarr": b"zarr"}
LARGE_MODEL = {f"layer{i}.weight": random_bits("I16", 1000, 2100, seed=i) for i in range(5)}


def files_of(tensors, folder):
    safetensors_files.write(folder / "model.safetensors", tensors)
    qdist.convert(folder / "model.safetensors", folder / "first.pt")
    # A pickle is spelled a little differently on its first rewrite, and then keeps its bytes.
    qdist.convert(folder / "first.pt", folder / WEIGHTS)
    return SIDE_FILES | {WEIGHTS: (folder / WEIGHTS).read_bytes()}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return files_of(small_model(), tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def large_tar(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    pack(folder / "large.nemo", files_of(LARGE_MODEL, folder))
    return (folder / "large.nemo").read_bytes()


def tensors_of(path, **options):
    qdist.convert(path, "read.safetensors", "--force", **options)
    return safetensors_files.read("read.safetensors")


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "w:gz"}, {"lead": "", "format": tarfile.GNU_FORMAT}],
    ids=["plain", "gzip", "gnu"],
)
def test_an_archive_migrates_to_a_plain_one_with_the_same_files(files, options):
    pack("old", files, **options)
    assert qdist.inspect("old")["format"] == "nemo"
    assert qdist.convert("old", "new.nemo")["notes"] == []
    assert unpack("new.nemo") == files


def test_an_archive_comes_back_through_int8(files):
    pack("in.nemo", files)
    qdist.convert("in.nemo", "model.qd", "--scheme", "int8")
    qdist.restore("model.qd", "back")
    assert unpack("back") | {WEIGHTS: b""} == files | {WEIGHTS: b""}
    qdist.restore("model.qd", "decoded.safetensors")
    assert tensors_of("back") == safetensors_files.read("decoded.safetensors") != small_model()


@pytest.mark.parametrize("member_bytes", [1 << 30, 3_000_001], ids=["one member", "many members"])
def test_ranks_inflate_a_large_gzip_archive_from_its_access_points(large_tar, member_bytes):
    pieces = (large_tar[at : at + member_bytes] for at in range(0, len(large_tar), member_bytes))
    Path("old.nemo").write_bytes(b"".join(gzip.compress(piece, 1) for piece in pieces))
    qdist.convert("old.nemo", "new.nemo", ranks=3)
    Path("plain.nemo").write_bytes(large_tar)
    assert unpack("new.nemo") == unpack("plain.nemo")


@pytest.mark.parametrize("size", [10, 5000, -4])
def test_a_truncated_gzip_archive_is_refused(files, size):
    pack("in.nemo", files, "w:gz")
    Path("in.nemo").write_bytes(Path("in.nemo").read_bytes()[:size])
    qdist.refuses("convert", "in.nemo", "out.nemo", saying=["in.nemo", "truncated"])


@pytest.mark.parametrize("mode", ["w:", "w:gz"])
def test_a_flipped_bit_is_found(files, mode):
    pack("in.nemo", files, mode)
    flip_bit("in.nemo", Path("in.nemo").stat().st_size // 2)
    qdist.refuses("convert", "in.nemo", "out.nemo", saying=["in.nemo", "damaged"])


def test_two_tensors_of_one_name_are_refused():
    vector = torch_files.view(torch_files.storage("0", 2), (2,))
    torch_files.write_zip("weights", {"a.b": vector, "a": {"b": vector}}, {"0": bytes(8)})
    pack("in.nemo", SIDE_FILES | {WEIGHTS: Path("weights").read_bytes()})
    qdist.refuses("convert", "in.nemo", "out.safetensors", saying=["in.nemo", "'a.b' appears twice"])


def test_a_tar_that_is_cut_inside_or_between_members_is_refused(files):
    pack("whole.nemo", files)
    with tarfile.open("whole.nemo") as archive:
        last = archive.getmembers()[-1].offset
    for size in (last - 5000, last):
        Path("in.nemo").write_bytes(Path("whole.nemo").read_bytes()[:size])
        qdist.refuses("inspect", "in.nemo", saying=["in.nemo", "truncated", "again"])


@pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../outside"])
def test_a_member_that_leaves_the_archive_is_refused(files, name):
    pack("in.nemo", files | {name: b"x"}, lead="")
    qdist.refuses("convert", "in.nemo", "out", "--to", "nemo-dir", saying=[name, "leaves"])


def append_link(path, name, kind, target):
    with tarfile.open(path, "a") as archive:
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, target
        archive.addfile(member)


def test_a_symbolic_link_is_refused(files):
    pack("in.nemo", files)
    append_link("in.nemo", "./tokenizer.model", tarfile.SYMTYPE, "../tokenizer.model")
    qdist.refuses("convert", "in.nemo", "out.nemo", saying=["in.nemo", "tokenizer.model", "link"])


def test_a_hard_link_becomes_a_copy_unless_its_target_is_missing(files):
    pack("in.nemo", files)
    append_link("in.nemo", "./copy.yaml", tarfile.LNKTYPE, f"./{CONFIG}")
    qdist.convert("in.nemo", "out.nemo")
    assert unpack("out.nemo") == files | {"copy.yaml": files[CONFIG]}
    append_link("in.nemo", "./lost.yaml", tarfile.LNKTYPE, "../lost.yaml")
    qdist.refuses("inspect", "in.nemo", saying=["in.nemo", "lost.yaml", "link"])


def test_a_wrong_gzip_crc_is_refused(files):
    pack("in.nemo", files, "w:gz")
    flip_bit("in.nemo", Path("in.nemo").stat().st_size - 8)
    qdist.refuses("convert", "in.nemo", "out.nemo", saying=["in.nemo", "crc"])


def test_other_tars_and_gzip_files_are_told_apart(files):
    pack("other.tar", SIDE_FILES)
    qdist.refuses("inspect", "other.tar", saying=["other.tar", "no weights"])
    Path("weights.gz").write_bytes(gzip.compress(files[WEIGHTS]))
    qdist.refuses("inspect", "weights.gz", saying=["weights.gz", "gunzip"])


def test_damaged_weights_are_named_within_the_archive(files):
    pack("in.nemo", SIDE_FILES | {f"mp_rank_00/{WEIGHTS}": files[WEIGHTS][:-100]})
    qdist.refuses("inspect", "in.nemo", saying=f"in.nemo/mp_rank_00/{WEIGHTS}")


def test_another_source_gets_one_weights_file_and_a_note():
    safetensors_files.write("in.safetensors", {"weight": gaussian(3, 5)})
    size = qdist.convert("in.safetensors", "out.nemo", "--dry-run")["output_bytes"]
    assert CONFIG in " ".join(qdist.convert("in.safetensors", "out.nemo")["notes"])
    assert Path("out.nemo").stat().st_size == size
    assert set(unpack("out.nemo")) == {WEIGHTS}
    assert tensors_of("out.nemo") == {"weight": gaussian(3, 5)}


def test_a_format_without_side_files_names_them(files):
    pack("in.nemo", files)
    assert CONFIG in " ".join(qdist.convert("in.nemo", "out.pt")["notes"])
    assert tensors_of("out.pt") == small_model()


def test_a_folder_is_restored_and_replaced(files):
    write_files("in", SIDE_FILES | {f"mp_rank_0{rank}/{WEIGHTS}": files[WEIGHTS] for rank in range(2)})
    assert qdist.inspect("in")["format"] == "nemo-dir"
    qdist.convert("in", "model.qd")
    qdist.restore("model.qd", "back")
    assert snapshot("back") == snapshot("in")
    pack("one.nemo", files)
    write_files("back", {"mine.txt": b"kept", "mp_rank_00/mine.txt": b"kept"})
    qdist.convert("one.nemo", "back", "--to", "nemo-dir", "--force")
    assert file_names("back") == {*files, "mine.txt", "mp_rank_00/mine.txt"}
    assert not Path("back/mp_rank_01").exists()


def test_one_rank_is_taken_out_by_a_filter_and_a_rename(files):
    pack("in.nemo", SIDE_FILES | {f"mp_rank_0{rank}/{WEIGHTS}": files[WEIGHTS] for rank in range(2)})
    qdist.convert("in.nemo", "out.nemo", "--include", "mp_rank_01.*", "--rename", r"^mp_rank_01\.=")
    assert set(unpack("out.nemo")) == set(files)
    assert tensors_of("out.nemo") == small_model()


def test_megatrons_tracker_chooses_the_iteration(files):
    latest = {
        "latest_checkpointed_iteration.txt": b"20\n",
        "iter_0000020/mp_rank_00/model_optim_rng.pt": files[WEIGHTS],
    }
    write_files("in", latest | {"iter_0000010/mp_rank_00/model_optim_rng.pt": b"older"})
    assert "iter_0000010" in " ".join(qdist.convert("in", "out", "--to", "nemo-dir")["notes"])
    write_files("latest", latest)
    assert snapshot("out") == snapshot("latest")
    write_files("in", {"latest_checkpointed_iteration.txt": b"30"})
    qdist.refuses("inspect", "in", saying=["iter_0000030", "missing"])


def distributed_files(backend):
    safetensors_files.write("model.safetensors", small_model())
    qdist.convert("model.safetensors", "megatron", "--to", backend)
    write_files("megatron", {"metadata.json": b'{"sharded_backend": "%s"}' % MEGATRON_BACKENDS[backend]})
    return {name: Path("megatron", name).read_bytes() for name in file_names("megatron")}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize("backend", MEGATRON_BACKENDS)
def test_distributed_weights_enter_an_archive_and_keep_their_layout(backend):
    expected = {*under("model_weights", distributed_files(backend)), CONFIG}
    write_files("megatron", {CONFIG: SIDE_FILES[CONFIG]})
    assert qdist.convert("megatron", "plain.nemo")["notes"] == []
    assert set(unpack("plain.nemo")) == expected
    pack("old.nemo", unpack("plain.nemo"), "w:gz")
    qdist.convert("old.nemo", "model.qd")
    qdist.restore("model.qd", "back.nemo", ranks=2)
    assert unpack("back.nemo") == unpack("plain.nemo")
    assert tensors_of("back.nemo") == small_model()


@pytest.mark.parametrize("backend", MEGATRON_BACKENDS)
def test_a_nemo_2_folder_is_restored_and_replaced(files, backend):
    write_files("in", under("weights", distributed_files(backend)) | {"context/io.json": b"{}"})
    qdist.convert("in", "model.qd")
    qdist.restore("model.qd", "back")
    assert file_names("back") == file_names("in")
    assert tensors_of("back") == small_model()
    pack("one.nemo", files)
    qdist.convert("one.nemo", "back", "--to", "nemo-dir", "--force")
    assert file_names("back") == {*files, "context/io.json"}


def test_unlisted_distributed_files_come_back_from_a_lossless_archive_only():
    stale = {"model_weights/__7_0.distcp": b"an earlier save"}
    pack("in.nemo", SIDE_FILES | under("model_weights", distributed_files("dcp")) | stale)
    qdist.convert("in.nemo", "model.qd")
    qdist.restore("model.qd", "back.nemo")
    assert stale.items() <= unpack("back.nemo").items()
    qdist.restore("model.qd", "cast.nemo", "--dtype", "f16")
    assert not stale.keys() & unpack("cast.nemo").keys()


@pytest.mark.parametrize("lost", [(".metadata",), (".metadata", ".distcp")])
def test_incomplete_distributed_weights_are_named(lost):
    kept = {name: content for name, content in distributed_files("dcp").items() if not name.endswith(lost)}
    pack("in.nemo", SIDE_FILES | under("model_weights", kept))
    qdist.refuses("inspect", "in.nemo", saying=["in.nemo/model_weights", ".metadata", "incomplete"])
