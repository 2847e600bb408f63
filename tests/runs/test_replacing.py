"""What may be overwritten, and what a killed run leaves."""

import os
import signal
import stat
from pathlib import Path

import pytest

from support import catalog, faults, hf_folders, qdist, safetensors_files
from support.folders import file_names, snapshot, write_files
from support.hf_folders import INDEX, SINGLE_SHARD, shard_name
from support.tensors import gaussian, small_model

OLDER = {f"old{i}": gaussian(8, seed=i) for i in range(3)}


@pytest.fixture(autouse=True)
def sources(in_an_empty_folder):
    safetensors_files.write("in.safetensors", small_model())
    hf_folders.write("in", small_model())


@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_an_existing_output_takes_force(form):
    form.write(form.path("out"), OLDER)
    qdist.refuses("convert", "in", *form.output("out"), saying=[form.path("out"), "--force"])
    qdist.convert("in", *form.output("fresh"))
    qdist.convert("in", *form.output("out"), "--force", ranks=2)
    assert snapshot(form.path("out")) == snapshot(form.path("fresh"))
    assert not list(Path().rglob("*qdist-partial*"))


def test_a_dry_run_with_force_replaces_nothing():
    Path("out.qd").write_text("older")
    qdist.convert("in", "out.qd", "--force", "--dry-run")
    assert Path("out.qd").read_text() == "older"


def test_an_empty_folder_needs_no_force():
    Path("out").mkdir()
    qdist.convert("in", "out/", "--to", "hf")
    assert hf_folders.read("out") == small_model()
    assert file_names("out") == file_names("in")


@pytest.mark.parametrize("n_old_shards", [1, 3])
def test_replacing_a_folder_removes_the_old_weights_and_nothing_else(n_old_shards):
    others = {
        "notes.txt": b"mine",
        "runs/1/log": b"loss",
        "adapter.safetensors": b"lora",
        ".git/HEAD": b"ref",
    }
    hf_folders.write("out", OLDER, n_old_shards, others | {"config.json": b"older"})
    qdist.convert("in", "out", "--to", "hf", "--force")
    assert file_names("out") == file_names("in") | set(others)
    assert {name: Path("out", name).read_bytes() for name in others} == others
    assert snapshot("out/config.json") == snapshot("in/config.json")
    assert hf_folders.read("out") == small_model()


def test_an_old_index_cannot_have_other_files_deleted():
    write_files(".", {"precious.safetensors": b"outside", "out/thesis.tex": b"inside"})
    hf_folders.write_index("out", {"a": "../precious.safetensors", "b": "thesis.tex"})
    qdist.convert("in.safetensors", "out", "--to", "hf", "--force")
    assert Path("precious.safetensors").read_bytes() == b"outside"
    assert file_names("out") == {"thesis.tex", SINGLE_SHARD}


def test_links_in_a_replaced_folder_are_not_written_through():
    write_files(".", {"blobs/config": b"shared", "blobs/weights": b"shared"})
    Path("out").mkdir()
    Path("out/config.json").symlink_to("../blobs/config")
    os.link("blobs/weights", Path("out", shard_name(1, 2)))
    before = snapshot("blobs")
    qdist.convert("in", "out", "--to", "hf", "--force")
    assert snapshot("blobs") == before
    assert hf_folders.read("out") == small_model()


def test_a_linked_subfolder_does_not_lead_side_files_out_of_the_output():
    write_files(".", {"elsewhere/config.json": b"mine", "out/notes.txt": b""})
    Path("out/1_Pooling").symlink_to("../elsewhere")
    qdist.run("convert", "in", "out", "--to", "hf", "--force")
    assert Path("elsewhere/config.json").read_bytes() == b"mine"


def test_a_file_does_not_replace_a_folder():
    write_files("out.qd", {"notes.txt": b"mine"})
    qdist.refuses("convert", "in", "out.qd", "--force", saying=["out.qd", "folder|directory"])


def test_a_special_file_is_not_replaced():
    os.mkfifo("out.qd")
    qdist.refuses("convert", "in", "out.qd", "--force", saying="out.qd")
    assert stat.S_ISFIFO(Path("out.qd").stat().st_mode)


def test_the_outputs_folder_must_exist():
    qdist.refuses("convert", "in", "absent/out.qd", saying=["absent", "no such file|exist"], ranks=2)


@pytest.mark.parametrize("form", [catalog.QD, catalog.HF], ids=str)
def test_an_output_gets_the_usual_permissions(form):
    Path("usual").mkdir()
    Path("usual/file").touch()
    qdist.convert("in", *form.output("out"))
    for path in [Path(form.path("out")), *Path(form.path("out")).glob("*")]:
        assert path.stat().st_mode == Path("usual" if path.is_dir() else "usual/file").stat().st_mode, path


@pytest.mark.parametrize("link", [None, os.symlink, os.link], ids=["by name", "symbolic link", "hard link"])
@pytest.mark.parametrize(
    ("source", "victim"),
    [
        ("in.safetensors", "in.safetensors"),
        ("in", f"in/{shard_name(2, 2)}"),
        ("in", f"in/{INDEX}"),
        ("in", "in/config.json"),
    ],
)
def test_no_file_of_the_input_is_replaced(source, victim, link):
    output = f"in/../{victim}"
    if link:
        link(victim, output := "alias")
    qdist.refuses("convert", source, output, "--to", "safetensors", "--force", saying="input")


@pytest.mark.parametrize(
    ("source", "output"),
    [("in", "in"), ("in/", "./in/."), ("in", "alias"), ("alias", "in"), (f"in/{shard_name(1, 2)}", "in")],
)
def test_the_inputs_folder_is_not_replaced(source, output):
    Path("alias").symlink_to("in")
    qdist.refuses("convert", source, output, "--to", "hf", "--force", saying="input")


def test_a_folder_that_the_inputs_shards_link_into_is_not_replaced():
    Path("view").mkdir()
    for name in (INDEX, shard_name(1, 2), shard_name(2, 2)):
        Path("view", name).symlink_to(f"../in/{name}")
    qdist.refuses("convert", "view", "in", "--to", "hf", "--force", saying="input", ranks=2)


def test_an_input_inside_the_work_folder_is_not_cleared_away():
    Path("out.qd.qdist-partial").mkdir()
    Path("in.safetensors").rename("out.qd.qdist-partial/in.safetensors")
    qdist.refuses("convert", "out.qd.qdist-partial/in.safetensors", "out.qd", saying="qdist-partial")


def test_an_archive_may_be_written_into_the_inputs_folder():
    qdist.convert("in", "in/model.qd")
    assert qdist.verify("in/model.qd", "--against", "in")["ok"]


@pytest.mark.parametrize("form", [catalog.SAFETENSORS, catalog.H5, catalog.HF], ids=str)
def test_a_killed_run_keeps_the_older_output_and_the_next_run_clears_up(form):
    form.write(form.path("out"), OLDER)
    convert = ["convert", "in", *form.output("out"), "--force"]
    outcome = faults.run(faults.Fault("fsync", "qdist-partial", signal=signal.SIGKILL), *convert)
    assert outcome.result.status == -signal.SIGKILL
    assert form.read(form.path("out")) == OLDER
    assert list(Path().rglob("*qdist-partial"))
    qdist.succeeds(*convert)
    assert qdist.column(qdist.inspect(form.path("out")), "name").keys() == small_model().keys()
    assert not list(Path().rglob("*qdist-partial"))


@pytest.mark.parametrize("form", ["hf", "hf-bin"])
def test_an_adapter_beside_the_older_model_is_neither_applied_nor_removed(form):
    adapter = {"adapter_model.safetensors": b"weights", "adapter_config.json": b"{}"}
    hf_folders.write("out", OLDER, side_files=adapter)
    older = snapshot("out")
    convert = ["convert", "in", "out", "--to", form, "--force"]
    qdist.refuses(*convert, saying=["out/adapter_config.json", "move it away"])
    assert snapshot("out") == older
    Path("out/adapter_config.json").rename("in/adapter_config.json")
    qdist.refuses(*convert, saying=["out/adapter_model.safetensors", "move it away"])
    Path("in/adapter_config.json").unlink()
    qdist.succeeds(*convert)
    assert Path("out/adapter_model.safetensors").read_bytes() == b"weights"


@pytest.mark.parametrize(
    ("key", "value"),
    [("quantization_config", '{"quant_method": "fp8"}'), ("transformers_weights", '"older.safetensors"')],
)
def test_a_config_that_stays_must_describe_the_new_weights(key, value):
    hf_folders.write("out", OLDER, side_files={"config.json": f'{{"{key}": {value}}}'.encode()})
    qdist.refuses(
        "convert", "in.safetensors", "out", "--to", "hf", "--force", saying=["out/config.json", key]
    )
    qdist.convert("in", "out", "--to", "hf", "--force")


def test_an_output_that_got_an_adapter_later_is_still_complete():
    qdist.convert("in", "out", "--to", "hf")
    write_files("out", {"adapter_model.safetensors": b"weights", "adapter_config.json": b"{}"})
    assert qdist.convert("in", "out", "--to", "hf", "--resume")["was_complete"]


def test_weights_of_any_name_are_replaced_by_their_own_restore():
    hf_folders.write("odd", OLDER, n_shards=1)
    Path("odd", SINGLE_SHARD).rename("odd/weights.safetensors")
    qdist.convert("odd", "odd.qd")
    qdist.restore("odd.qd", "out")
    qdist.restore("odd.qd", "out", "--force")
    assert file_names("out") == file_names("odd")


def test_the_next_run_puts_back_what_a_killed_exchange_took_out():
    hf_folders.write("out", OLDER, n_shards=3)
    older = snapshot("out")
    kill = faults.Fault("rename", "out", first=4, signal=signal.SIGKILL)
    assert faults.run(kill, "convert", "in", "out", "--to", "hf", "--force").fired
    safetensors_files.write("big.safetensors", {"w": gaussian(64, 64).with_value((0, 0), 1e9)})
    qdist.assert_failed(
        qdist.run("convert", "big.safetensors", "out", "--to", "hf", "--force", "--scheme", "f16"), "w"
    )
    assert snapshot("out") == older


@pytest.mark.parametrize(
    ("coming", "staying"),
    [
        ("config.json", {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}),
        ("generation_config.json", {"config.json", "tokenizer.json", "tokenizer_config.json"}),
        ("tokenizer.model", {"config.json"}),
    ],
)
def test_the_older_tokenizer_leaves_only_when_a_new_one_comes(coming, staying):
    older = ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    hf_folders.write("out", OLDER, side_files=dict.fromkeys(older, b"older"))
    hf_folders.write("new", small_model(), n_shards=1, side_files={coming: b"{}"})
    qdist.convert("new", "out", "--to", "hf", "--force")
    assert file_names("out") == {SINGLE_SHARD, coming, *staying}
    assert Path("out", coming).read_bytes() == b"{}"
