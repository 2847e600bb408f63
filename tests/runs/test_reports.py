"""The JSON and the text that describe a checkpoint or a run."""

import math
import re

import pytest

from support import catalog, hf_folders, qdist
from support.folders import snapshot, total_bytes
from support.tensors import SMALL_MODEL_MATRICES, gaussian, small_model

MODEL = small_model()
MODEL_BYTES = sum(len(tensor.data) for tensor in MODEL.values())
INSPECT_FIELDS = {"format", "parameters", "bytes", "files", "tensors"}
RUN_FIELDS = INSPECT_FIELDS | {
    *("input", "output", "input_bytes", "output_bytes", "memory_bytes", "peak_memory_bytes"),
    *("ranks", "isa", "seconds", "dry_run", "notes"),
}


@pytest.fixture(autouse=True)
def source(in_an_empty_folder):
    hf_folders.write("in", MODEL)


@pytest.mark.parametrize("form", catalog.PLAIN_FORMATS, ids=str)
def test_inspect_describes_a_plain_checkpoint(form):
    form.write(form.path("model"), MODEL)
    report = qdist.inspect(form.path("model"))
    assert report.keys() >= INSPECT_FIELDS
    assert (report["format"], report["bytes"]) == (form.name, MODEL_BYTES)
    assert report["parameters"] == sum(math.prod(tensor.shape) for tensor in MODEL.values())
    assert qdist.column(report, "dtype") == {name: tensor.dtype for name, tensor in MODEL.items()}
    assert qdist.column(report, "shape") == {name: tensor.shape for name, tensor in MODEL.items()}
    assert qdist.column(report, "bytes") == {name: len(tensor.data) for name, tensor in MODEL.items()}
    assert qdist.column(report, "scheme") == dict.fromkeys(MODEL, "none")
    assert qdist.column(report, "rel_error") == dict.fromkeys(MODEL, 0)
    assert qdist.column(report, "reason") == qdist.column(report, "tied_to") == {}


def test_inspect_describes_an_archive_as_convert_did():
    converted = qdist.convert("in", "out.qd", "--scheme", "int8")
    report = qdist.inspect("out.qd")
    assert (report["format"], report["source_format"], report["format_version"]) == ("qd", "hf", 2)
    assert report["bytes"] == sum(qdist.column(report, "bytes").values())
    assert qdist.column(report, "dtype") == {name: tensor.dtype for name, tensor in MODEL.items()}
    side_files = {file["name"]: file["bytes"] for file in report["files"]}
    assert side_files == {name: len(content) for name, content in hf_folders.SIDE_FILES.items()}
    for field in ("scheme", "bytes", "shape", "reason"):
        assert qdist.column(report, field) == qdist.column(converted, field)
    assert qdist.column(report, "rel_error") == pytest.approx(qdist.column(converted, "rel_error"), rel=1e-5)


def test_a_run_reports_its_figures():
    report = qdist.convert("in", "out.qd", "--scheme", "int4", "--memory", "2M", ranks=2)
    assert report.keys() >= RUN_FIELDS
    assert (report["input"], report["output"], report["ranks"], report["dry_run"]) == (
        "in",
        "out.qd",
        2,
        False,
    )
    assert (report["input_bytes"], report["output_bytes"]) == (MODEL_BYTES, total_bytes("out.qd"))
    assert 0 < report["memory_bytes"] <= 2 << 20 < report["peak_memory_bytes"]
    assert report["isa"] in ("scalar", "avx2", "avx512", "neon")
    assert report["seconds"] >= 0
    assert report["notes"] == []


def test_restore_synth_and_verify_report_their_fields():
    assert qdist.synth("made.qd", "--params", "100K").keys() >= RUN_FIELDS
    restored = qdist.restore("made.qd", "back")
    assert restored.keys() >= RUN_FIELDS
    assert (restored["ranks"], restored["output_bytes"]) == (1, total_bytes("back"))
    verified = qdist.verify("made.qd")
    assert verified.keys() >= INSPECT_FIELDS | {"ok", "seconds"}
    assert verified["ok"] is True
    assert "error" not in verified


def test_a_scheme_is_reported_without_its_default_options():
    report = qdist.convert("in", "out.qd", "--scheme", "int4:group=128", "--rule", "embed.*=int4:group=32")
    schemes = qdist.column(report, "scheme")
    assert (schemes["lm_head.weight"], schemes["embed.weight"]) == ("int4", "int4:group=32")


def test_inspect_lists_every_tensor_as_text():
    lines = qdist.succeeds("inspect", "in").stdout.splitlines()
    for name, tensor in MODEL.items():
        (line,) = (line for line in lines if name in line)
        assert tensor.dtype in line.split()


def test_the_summary_gives_sizes_time_and_the_worst_tensor():
    hf_folders.write("many", {f"layer{i}.weight": gaussian(64, 64, seed=i) for i in range(30)})
    summary = qdist.succeeds(
        "convert", "many", "out.qd", "--scheme", "int8", "--rule", "layer17.*=int4"
    ).stdout
    assert len(re.findall(r"\d [kM]B", summary)) >= 2
    assert re.search(r"\d ?m?s\b", summary)
    assert "layer17.weight" in summary
    assert summary.count(".weight") < 30


def test_the_summary_says_why_tensors_were_left_alone():
    summary = qdist.succeeds("convert", "in", "out.qd", "--scheme", "int8").stdout
    assert [reason for reason in ("norm", "bias", "integer") if reason not in summary] == []


def test_verbose_lists_every_tensor_with_its_scheme():
    lines = qdist.succeeds("convert", "in", "out.qd", "--scheme", "int8", "-v").stdout.splitlines()
    for name in MODEL:
        scheme = "int8" if name in SMALL_MODEL_MATRICES else MODEL[name].dtype.lower()
        assert any(name in line and scheme in line.split() for line in lines), name


@pytest.mark.parametrize("command", [["convert", "in.qd", "out.h5"], ["verify", "in.qd"]], ids=" ".join)
def test_quiet_prints_nothing(command):
    qdist.convert("in", "in.qd")
    result = qdist.succeeds(*command, "-q")
    assert (result.stdout, result.stderr) == ("", "")


def test_quiet_still_prints_errors():
    qdist.refuses("convert", "absent", "out.qd", "-q", saying="absent")


@pytest.mark.parametrize(
    "output",
    [*(form.output("out") for form in catalog.FORMATS), ["out.qd", "--scheme", "int4:asym"]],
    ids=" ".join,
)
def test_a_dry_run_writes_nothing_and_knows_the_size(output):
    before = snapshot(".")
    planned = qdist.convert("in", *output, "--dry-run")
    assert snapshot(".") == before
    done = qdist.convert("in", *output)
    assert planned["dry_run"] is True
    assert planned["output_bytes"] == done["output_bytes"] == total_bytes(output[0])
    assert planned["memory_bytes"] == done["memory_bytes"]
    for field in ("scheme", "bytes", "reason"):
        assert qdist.column(planned, field) == qdist.column(done, field)


def test_a_dry_run_has_null_for_errors_not_yet_known():
    errors = qdist.column(qdist.convert("in", "out.qd", "--scheme", "fp8", "--dry-run", ranks=2), "rel_error")
    assert errors == {name: None if name in SMALL_MODEL_MATRICES else 0 for name in MODEL}


def test_a_dry_run_of_restore_knows_the_size_of_new_shards():
    qdist.convert("in", "in.qd", "--scheme", "int8")
    arguments = ["in.qd", "out", "--shard-size", "100K", "--dtype", "f32"]
    planned = qdist.restore(*arguments, "--dry-run")
    qdist.restore(*arguments)
    assert planned["output_bytes"] == total_bytes("out")


def test_a_dry_run_prints_the_plan_as_text():
    plan = qdist.succeeds("convert", "in", "out.qd", "--scheme", "int8", "--dry-run").stdout
    qdist.convert("in", "out.qd", "--scheme", "int8")
    assert str(total_bytes("out.qd")) in plan.replace(",", "")
    assert "int8" in plan
    assert "rank" in plan
