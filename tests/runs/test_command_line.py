"""Help, version, wrong usage and what goes to which stream."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import catalog, faults, qdist, safetensors_files
from support.tensors import small_model

OUTPUT_OPTIONS = [
    "--to",
    "--shard-size",
    "--memory",
    "--dry-run",
    "--force",
    "--json",
    "--progress",
    "-q",
    "-v",
]
OPTIONS = {
    "convert": ["--scheme", "--rule", "--include", "--exclude", *OUTPUT_OPTIONS],
    "restore": ["--dtype", "--include", "--exclude", *OUTPUT_OPTIONS],
    "inspect": ["--json"],
    "verify": ["--against", "--memory", "--json", "--progress", "-q", "-v"],
    "lookup": ["--json"],
    "calibrate": ["--text", "--output", "--hessians", "--sensitivities", "--context", "--tokens"],
    "evaluate": ["--against", "--text", "--report", "--context", "--tokens"],
    "synth": ["--params", "--seed", *OUTPUT_OPTIONS],
}
CONVERT = ["convert", "in.safetensors", "out.qd"]


@pytest.fixture(autouse=True)
def source(in_an_empty_folder):
    safetensors_files.write("in.safetensors", small_model())


@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_help_lists_the_commands(flag):
    result = qdist.succeeds(flag)
    assert [command for command in OPTIONS if command not in result.stdout] == []
    assert result.stderr == ""


@pytest.mark.parametrize("command", OPTIONS)
def test_help_of_a_command_lists_its_options(command):
    listed = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", qdist.succeeds(command, "--help").stdout)
    assert set(OPTIONS[command]) <= set(listed)


def test_help_of_convert_lists_the_schemes_and_formats():
    words = set(re.findall(r"\w+", qdist.succeeds("convert", "--help").stdout))
    assert {scheme.split(":")[0] for scheme in catalog.SCHEMES} <= words
    assert {form.name for form in catalog.FORMATS} <= words


def test_version_is_the_projects():
    version = re.search(r"qdist VERSION (\S+)", (qdist.REPOSITORY / "CMakeLists.txt").read_text())[1]
    assert qdist.succeeds("--version").stdout.startswith(f"qdist {version}")


def test_no_arguments_is_wrong_usage():
    result = qdist.run()
    assert (result.status, result.stdout) == (qdist.WRONG_USAGE, "")
    assert "convert" in result.stderr or "--help" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        (["quantise"], "quantise"),
        (["convert", "in.safetensors"], "output"),
        (["inspect"], "path"),
        ([*CONVERT, "surplus"], "surplus"),
        ([*CONVERT, "--fast"], "--fast"),
        ([*CONVERT, "--scheme"], "--scheme"),
        ([*CONVERT, "--scheme", "int7"], ["int7", "int8"]),
        ([*CONVERT, "--scheme", "int8:colour=red"], "colour"),
        ([*CONVERT, "--scheme", "int4:group=0"], "group"),
        ([*CONVERT, "--scheme", "int4:group=many"], "group"),
        ([*CONVERT, "--rule", "embed.weight"], "--rule"),
        ([*CONVERT, "--rule", "embed.weight=int7"], "int7"),
        ([*CONVERT, "--to", "onnx"], ["onnx", "safetensors"]),
        ([*CONVERT, "--memory", "plenty"], "--memory"),
        ([*CONVERT, "--memory", "-1M"], "--memory"),
        ([*CONVERT, "--memory", "99999999999999999999G"], "--memory"),
        ([*CONVERT, "--progress", "dots"], "dots"),
        ([*CONVERT, "--dtype", "f16"], "--dtype"),
        (["convert", "in.safetensors", "out", "--to", "hf", "--shard-size", "0"], "--shard-size"),
        (["convert", "in.safetensors", "out.unknown"], "--to"),
        (["restore", "in.qd", "out", "--scheme", "int8"], "--scheme"),
        (["restore", "in.qd", "out", "--rule", "*=int8"], "--rule"),
        (["restore", "in.qd", "out", "--dtype", "int8"], "--dtype"),
        (["synth", "out"], "--params"),
        (["synth", "out", "--params", "99K"], "--params"),
        (["synth", "out", "--params", "11T"], "--params"),
        (["synth", "out", "--params", "1M", "--seed", "x"], "--seed"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else value,
)
def test_wrong_usage(arguments, saying):
    assert qdist.refuses(*arguments, saying=saying, status=qdist.WRONG_USAGE).stdout == ""


def test_many_ranks_report_wrong_usage_once():
    qdist.refuses(*CONVERT, "--fast", saying="--fast", status=qdist.WRONG_USAGE, ranks=3)


@pytest.mark.parametrize("arguments", [["--version"], ["inspect", "in.safetensors"]], ids=" ".join)
def test_many_ranks_print_once(arguments):
    assert qdist.succeeds(*arguments, ranks=3).stdout == qdist.succeeds(*arguments).stdout


def test_lone_runs_work_side_by_side(tmp_path_factory):
    shared = {"TMPDIR": tmp_path_factory.mktemp("tmp")}
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda i: qdist.run("convert", "in.safetensors", f"{i}.qd", env=shared), range(60))
        assert [result.transcript for result in results if result.status != 0] == []


def test_a_lone_run_ends_even_if_mpis_own_thread_is_late():
    late = {
        "LD_PRELOAD": faults.INJECTOR,
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "FAULT_LATE_THREAD_MS": 2000,
    }
    qdist.succeeds("convert", "in.safetensors", "out.qd", env=late)


def test_unknown_kernel_level_is_refused():
    qdist.refuses(*CONVERT, saying=["QDIST_ISA", "mmx"], status=qdist.WRONG_USAGE, env={"QDIST_ISA": "mmx"})


def test_options_may_come_first_and_take_an_equals_sign():
    report = qdist.convert("--scheme=int8", "in.safetensors", "out.qd")
    assert qdist.column(report, "scheme")["embed.weight"] == "int8"


def test_double_dash_ends_the_options():
    qdist.succeeds("convert", "--", "in.safetensors", "-out.safetensors")
    assert safetensors_files.read("-out.safetensors") == small_model()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["out.hdf5"], "h5"), (["out.qd", "--to", "safetensors"], "safetensors"), (["out", "--to", "qd"], "qd")],
)
def test_output_goes_by_to_and_then_by_suffix(arguments, expected):
    qdist.convert("in.safetensors", *arguments)
    assert qdist.inspect(arguments[0])["format"] == expected


@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_input_is_recognised_by_content(form):
    form.write(form.path("model"), small_model())
    misleading = "model.h5" if form is catalog.SAFETENSORS else "model.safetensors"
    Path(form.path("model")).rename(misleading)
    assert qdist.inspect(misleading)["format"] == form.name


def test_a_result_that_cannot_be_printed_is_a_failure():
    with Path("/dev/full").open("w") as full:
        qdist.refuses("inspect", "in.safetensors", "--json", saying="space|stdout", stdout=full)
