"""Which files beside the weights an output takes, and who may read it."""

import io
import os
import signal
import stat
import tarfile
import zipfile
from pathlib import Path

import pytest

from support import faults, hf_folders, qdist, safetensors_files, torch_files
from support.folders import file_names, snapshot, write_files
from support.hf_folders import SIDE_FILES, SINGLE_SHARD, shard_name
from support.tensors import gaussian

TENSORS = {f"model.layers.{i}.mlp.up_proj.weight": gaussian(64, 128, seed=i) for i in range(2)}
FIRST, LAST = TENSORS
TUNED = TENSORS | {LAST: TENSORS[LAST].with_value((63, 127), 7.0)}
SECRET = b"hunter2-do-not-publish"
SECRETS = [".env", ".netrc", "keys/id_rsa", "deploy.pem", "token", ".ssh/config", ".git/config"]
SECRETS += [".env~", ".env_prod", ".netrc.bak", "API_KEY.txt", "Secrets/hub"]
TRAINING = ["optimizer.pt", "rng_state_0.pth", "trainer_state.json", "runs/a/events", "train.log"]


def notes_of(report):
    return " ".join(report["notes"])


def round_trip(source="in"):
    report = qdist.convert(source, "model.qd")
    qdist.restore("model.qd", "back")
    return notes_of(report)


def holds_secret(path):
    return any(SECRET in file.read_bytes() for file in [Path(path), *Path(path).rglob("*")] if file.is_file())


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.fixture
def no_family(folder):
    """NeMo's formats would translate a Llama, and these tensors make none."""
    Path("in/config.json").write_text("{}")


@pytest.fixture(autouse=True)
def folder(in_an_empty_folder):
    older = os.umask(0o022)
    hf_folders.write("in", TENSORS, n_shards=1)
    yield
    os.umask(older)


def test_a_lossless_archive_keeps_all_that_is_no_copy():
    names = ["draft/model.safetensors", "onnx/model.onnx", "tf_model.h5", ".hydra/config.yaml", *TRAINING]
    write_files("in", {name: name.encode() for name in [*names, "checkpoint-5/model.safetensors"]})
    torch_files.write("in/pytorch_model.bin", TUNED)
    assert round_trip() == ""
    assert file_names("back") == file_names("in")
    assert all(
        snapshot(f"back/{name}") == snapshot(f"in/{name}") for name in file_names("in") - {SINGLE_SHARD}
    )


def test_files_that_a_dcp_does_not_list_are_archived():
    qdist.convert("in", "dcp", "--to", "dcp")
    qdist.convert("in", "dcp/ema", "--to", "dcp", "--scheme", "f32")
    qdist.convert("in", "two", "--to", "dcp", "--shard-size", "16KiB")
    stale = {"__0_1.distcp": b"an earlier save", "__3_0.distcp": b"from more ranks"}
    write_files("dcp", stale)
    assert round_trip("dcp") == ""
    assert snapshot("back") == snapshot("dcp")
    assert "__3_0.distcp" in notes_of(qdist.convert("model.qd", "cast", "--to", "dcp", "--scheme", "f16"))
    assert file_names("cast") == file_names("dcp") - set(stale)

    index = Path("two/.metadata")
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"__1_0.distcp"))
    Path("two/__0_0.distcp").rename("two/__1_0.distcp")
    write_files("two", {"__0_0.distcp": b"has the name of a new file"})
    qdist.convert("two", "two.qd")
    qdist.restore("two.qd", "again")
    assert Path("again/__0_0.distcp").read_bytes() == b"has the name of a new file"
    qdist.succeeds("verify", "again", "--against", "in")


@pytest.mark.parametrize("form", ["dcp", "zarr", "nemo-dir"])
@pytest.mark.usefixtures("no_family")
def test_a_stray_file_of_weights_is_not_taken_for_the_model(form):
    safetensors_files.write("in/ema.safetensors", TUNED)
    qdist.convert("in", "between", "--to", form)
    qdist.convert("between", "out.safetensors")
    assert safetensors_files.read("out.safetensors") == TENSORS


@pytest.mark.parametrize("again", ["--force", "--resume"])
def test_a_folder_in_its_sources_folder_does_not_take_itself(again):
    expected = file_names("in")
    Path("in/casts").mkdir()
    qdist.convert("in", "in/casts/f16", "--to", "hf", "--scheme", "f16")
    qdist.convert("in", "in/casts/f16", "--to", "hf", "--scheme", "f16", again)
    assert file_names("in/casts/f16") == expected


@pytest.mark.parametrize("output", ["in/out.safetensors", "in/out.nemo", "in/checkpoint-1/out.qd"])
@pytest.mark.usefixtures("no_family")
def test_a_file_in_its_sources_folder_is_written_again(output):
    Path("in/checkpoint-1").mkdir()
    qdist.convert("in", output)
    first = snapshot(output)
    assert qdist.convert("in", output, "--resume")["was_complete"]
    qdist.convert("in", output, "--force")
    assert snapshot(output) == first


def test_a_link_into_a_private_subfolder_stays_private():
    write_files("in", {"private/notes": SECRET})
    Path("in/private").chmod(0o700)
    Path("in/notes").symlink_to("private/notes")
    qdist.convert("in", "out", "--to", "hf")
    assert (mode_of("out/notes"), mode_of("out/config.json")) == (0o600, 0o644)


@pytest.mark.parametrize("output", ["out.qd", "out.safetensors"])
def test_the_summary_counts_the_side_files_that_are_taken(output):
    write_files("in", {"large.dat": bytes(4 << 20)})
    summary = qdist.succeeds("convert", "in", output).stdout.splitlines()[0]
    assert 99 < float(summary.split()[-1].rstrip("%")) < 115


def test_an_exact_copy_is_named_and_left_out():
    torch_files.write("in/pytorch_model.bin", TENSORS)
    assert "exact copies" in round_trip()
    assert file_names("back") == {*SIDE_FILES, SINGLE_SHARD}


@pytest.mark.parametrize(("tensors", "are_kept"), [(TENSORS, False), (TUNED, True)])
def test_older_shards_stay_or_go_together(tensors, are_kept):
    hf_folders.write("older", tensors, side_files={})
    write_files("in", {name: Path("older", name).read_bytes() for name in file_names("older")})
    round_trip()
    assert file_names("back") == file_names("in") - (set() if are_kept else file_names("older"))
    assert safetensors_files.read(Path("back", SINGLE_SHARD)) == TENSORS


@pytest.mark.parametrize(
    "options", [["--to", "hf-bin"], ["--shard-size", "1"], ["--exclude", FIRST]], ids=str
)
def test_an_archives_other_weights_do_not_get_beside_new_ones(options):
    torch_files.write("in/pytorch_model.bin", TUNED)
    safetensors_files.write(Path("in", shard_name(1, 2)), TUNED)
    qdist.convert("in", "model.qd")
    assert "pytorch_model.bin" in notes_of(qdist.restore("model.qd", "out", *options))
    assert not any(TUNED[LAST].data in Path("out", name).read_bytes() for name in file_names("out"))


def test_megatrons_older_iterations_are_archived():
    rank_file = "iter_0000020/mp_rank_00/model_optim_rng.pt"
    write_files(
        "run", {"latest_checkpointed_iteration.txt": b"20", rank_file: b"", "iter_0000010/a.pt": b"old"}
    )
    torch_files.write(f"run/{rank_file}", TENSORS)
    round_trip("run")
    assert file_names("back") == file_names("run")
    qdist.convert("model.qd", "small.qd", "--scheme", "int8")
    assert "iter_0000010/a.pt" not in str(qdist.inspect("small.qd")["files"])


def write_sparse(path, n_bytes):
    with Path(path).open("wb") as file:
        file.seek(n_bytes - 3)
        file.write(b"end")


def test_a_huge_side_file_is_streamed():
    n_bytes = (256 << 20) + 1
    write_sparse("in/corpus.txt", n_bytes)
    reports = [qdist.convert("in", "model.qd"), qdist.restore("model.qd", "back")]
    assert qdist.IS_SANITIZED or all(report["peak_memory_bytes"] < n_bytes / 2 for report in reports)
    with Path("back/corpus.txt").open("rb") as file:
        file.seek(n_bytes - 4)
        assert file.read() == b"\0end"


@pytest.mark.parametrize("form", ["qd", "hf", "nemo"])
@pytest.mark.usefixtures("no_family")
def test_a_long_copy_heeds_a_stop_and_is_resumed(form):
    write_sparse("in/corpus.txt", 16 << 20)
    command = ["convert", "in", "out", "--to", form]
    unharmed = faults.run(faults.Fault("pread", "corpus.txt", first=1 << 30), *command)
    # The last reads are those of the copy.
    last = unharmed.calls["pread", 0]
    Path("out").rename("whole")
    outcome = faults.run(faults.Fault("pread", "corpus.txt", first=last - 8, signal=signal.SIGUSR1), *command)
    assert outcome.result.status == qdist.STOPPED, outcome.result.transcript
    assert outcome.calls["pread", 0] < last - 4
    qdist.succeeds(*command, "--resume")
    assert snapshot("out") == snapshot("whole")


def test_a_huge_config_is_not_loaded():
    write_sparse("in/config.json", (256 << 20) + 1)
    result = qdist.run("convert", "in", "out", "--to", "hf", "--scheme", "int8")
    qdist.assert_failed(result, ["config.json", "limit"])


def test_an_archive_in_its_sources_folder_does_not_take_itself():
    qdist.convert("in", "in/model.qd")
    before = snapshot("in/model.qd")
    qdist.convert("in", "in/model.qd", "--force")
    assert snapshot("in/model.qd") == before


@pytest.mark.parametrize("source", ["in", "model.qd"])
def test_a_quantized_folder_does_not_take_the_trainers_files(source):
    Path("in/config.json").write_text('{"model_type": "llama"}')
    kept = file_names("in") | {"draft/model.safetensors"}
    write_files("in", dict.fromkeys([*TRAINING, "checkpoint-5/config.json", "draft/model.safetensors"], b"1"))
    qdist.convert("in", "model.qd")
    assert "optimizer.pt" in notes_of(qdist.convert(source, "out", "--to", "hf", "--scheme", "int8"))
    assert file_names("out") == kept


@pytest.mark.parametrize("form", ["hf", "hf-bin", "dcp", "zarr", "nemo-dir"])
@pytest.mark.usefixtures("no_family")
def test_credentials_and_links_that_lead_out_stay_behind(form):
    qdist.convert("in", "source", "--to", form)
    write_files("source", dict.fromkeys(SECRETS, SECRET))
    write_files("home", dict.fromkeys(["diary.txt", ".netrc", ".docker/config.json"], SECRET))
    links = {
        "notes.txt": "../home/diary.txt",
        "data": "../home",
        "alias": ".env",
        "vocab.txt": "../home/.netrc",
    }
    for name, target in (links | {"generation_config.json": "../home/.docker/config.json"}).items():
        Path("source", name).symlink_to(target)
    for output in (["out.qd"], ["out", "--to", form]):
        notes = notes_of(qdist.convert("source", *output))
        assert not holds_secret(output[0])
        assert all(word in notes for word in ("credentials", ".env", "notes.txt", "data/", ".git/"))


@pytest.mark.usefixtures("no_family")
def test_credentials_in_a_tar_or_a_zip_stay_behind():
    qdist.convert("in", "in.nemo")
    with tarfile.open("in.nemo", "a") as tar:
        member = tarfile.TarInfo("./.env")
        member.size = len(SECRET)
        tar.addfile(member, io.BytesIO(SECRET))
    qdist.convert("in", "in.npz")
    with zipfile.ZipFile("in.npz", "a") as file:
        file.writestr(".env", SECRET)
    for source, output in [
        ("in.nemo", "a.qd"),
        ("in.nemo", "a.nemo"),
        ("in.npz", "b.qd"),
        ("in.npz", "b.npz"),
    ]:
        assert ".env" in notes_of(qdist.convert(source, output))
        assert not holds_secret(output)


def test_an_older_archive_with_credentials_opens_whole_and_does_not_spread_them():
    archive = qdist.REPOSITORY / "tests/data/folders/with_credentials.qd"
    assert ".env" in [file["name"] for file in qdist.verify(archive)["files"]]
    assert "tar -xf" in notes_of(qdist.restore(archive, "back"))
    assert file_names("back") == {"config.json", SINGLE_SHARD}


def test_the_models_own_files_may_be_links_that_lead_out():
    for number, name in enumerate(["config.json", "tokenizer.model", "1_Pooling/config.json", SINGLE_SHARD]):
        Path("in", name).rename(f"blob{number}")
        Path("in", name).symlink_to(Path(f"blob{number}").resolve())
    round_trip()
    assert file_names("back") == file_names("in")


@pytest.mark.parametrize("store", ["hub/models--a--b/blobs/1", "in/.git/annex/objects/1"])
def test_any_file_may_be_a_link_into_a_store_of_downloads(store):
    write_files(".", {store: b"projector"})
    Path("in/projector.bin").symlink_to(Path(store).resolve())
    round_trip()
    assert Path("back/projector.bin").read_bytes() == b"projector"


def test_links_within_the_folder_are_archived_as_what_they_lead_to():
    Path("in/card.md").symlink_to("README.md")
    Path("in/pooling").symlink_to("1_Pooling")
    round_trip()
    assert snapshot("back/card.md") == snapshot("in/README.md")
    assert snapshot("back/pooling") == snapshot("in/1_Pooling")


@pytest.mark.parametrize("private", ["in", f"in/{SINGLE_SHARD}", "in/config.json"])
@pytest.mark.parametrize(("mode", "file_mode"), [(0o700, 0o600), (0o750, 0o640)], ids=oct)
def test_no_output_is_more_readable_than_a_private_source(private, mode, file_mode):
    Path(private).chmod(mode)
    qdist.convert("in", "out.qd", "--report", "a.json")
    qdist.restore("out.qd", "back", "--io-hint", "striping_factor=1")
    qdist.verify("back", "--against", "in", "--report", "b.html")
    files = ["out.qd", "a.json", "b.html", *(f"back/{name}" for name in file_names("back"))]
    assert {mode_of(path) for path in files} == {file_mode}
    assert mode_of("back") == mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file any group")
def test_a_groups_access_does_not_pass_to_another_group():
    os.chown(Path("in", SINGLE_SHARD), -1, 12345)
    Path("in", SINGLE_SHARD).chmod(0o640)
    qdist.convert("in", "out.qd")
    assert mode_of("out.qd") == 0o600


def test_a_private_side_file_makes_private_only_what_holds_it():
    write_files("in", {"drafts/plan.md": b"1", ".env": SECRET})
    Path("in/.env").chmod(0o600)
    qdist.convert("in", "open.qd")
    Path("in/README.md").chmod(0o600)
    Path("in/drafts").chmod(0o700)
    for output in (["out.qd"], ["out.safetensors"], ["out", "--to", "hf"]):
        qdist.convert("in", *output)
    assert {mode_of(path) for path in ("out.qd", "out/README.md", "out/drafts/plan.md")} == {0o600}
    assert {mode_of(path) for path in ("open.qd", "out.safetensors", f"out/{SINGLE_SHARD}")} == {0o644}


def test_the_work_of_a_killed_job_is_private_too():
    Path("in", SINGLE_SHARD).chmod(0o600)
    assert faults.run(
        faults.Fault("fsync", "qdist-partial", signal=signal.SIGKILL), "convert", "in", "out.qd"
    ).fired
    assert mode_of("out.qd.qdist-partial") == 0o700
