"""`calibrate`, `convert --calibrate` and `evaluate` as jobs: ranks, resuming, faults and refusals."""

import errno
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from support import calibrating, faults, folders, qdist
from support.calibrating import CUT, EXPERTS
from support.faults import Fault
from support.qdist import STOPPED, WRONG_USAGE

CALIBRATE = calibrating.command("out.gguf", "--sensitivities")
CONVERT = "convert", "model", "out.gguf", "--calibrate", "text.npy", *CUT
EVALUATE = "evaluate", "q.gguf", "--against", "model", "--text", "text.npy", *CUT
INPUTS = {"model", "text.npy"}
STAGED = "out.gguf.qdist-partial/new"


@pytest.fixture(autouse=True)
def inputs(in_an_empty_folder):
    calibrating.write_model(n_layers=3, **EXPERTS)
    calibrating.write_text(n_sequences=3)


def entries():
    return {path.name for path in Path().iterdir()}


def take(path="out.gguf"):
    content = Path(path).read_bytes()
    Path(path).unlink()
    return content


def interrupt(*command, number=signal.SIGUSR1, **options):
    """Once the first layer's checkpoint is whole."""
    return faults.run(
        Fault("fsync", "qdist-partial/journal", first=3, signal=number), *command, **options
    ).result


def test_an_imatrix_is_the_same_on_any_ranks_and_memory():
    qdist.succeeds(*CALIBRATE)
    expected = take()
    for ranks, memory in (2, "150KB"), (4, "1GB"):
        qdist.succeeds(*CALIBRATE, "--memory", memory, ranks=ranks)
        assert take() == expected
    assert entries() == INPUTS


def test_an_expert_that_no_token_chose_gets_statistics():
    def favour_the_first_two(arrays):
        arrays["model.layers.0.mlp.gate.weight"][:] = 0

    calibrating.write_model("lopsided", favour_the_first_two, **EXPERTS)
    assert calibrating.calibrate(model="lopsided")["experts"][0] == {"layer": 0, "shares": [1, 1, 0, 0]}
    tensors = calibrating.tensors_of("i.gguf")
    assert tensors["blk.0.ffn_down_exps.weight.counts"].ravel().tolist() == [96, 96, 32, 32]
    assert tensors["blk.0.ffn_down_exps.weight.in_sum2"].all()


def test_inputs_may_be_tiny():
    def shrink(arrays):
        arrays["model.layers.0.input_layernorm.weight"] *= 1e-7

    calibrating.write_model("faint", shrink)
    calibrating.calibrate(model="faint")
    qdist.convert("faint", "out.gguf", "--scheme", "q4_0", "--imatrix", "i.gguf")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_calibration_resumes_on_other_ranks(number):
    qdist.succeeds(*CALIBRATE)
    expected = take()
    assert interrupt(*CALIBRATE, number=number).status == -number
    assert qdist.succeeds(*CALIBRATE, "--json", ranks=2).json()["resumed_layers"] == 1
    assert qdist.succeeds(*CALIBRATE, "--json", "--resume").json()["was_complete"]
    assert take() == expected
    assert entries() == INPUTS


def test_a_rank_without_sequences_heeds_a_stop():
    calibrating.write_text(n_sequences=1)
    fault = Fault("open", "writers", rank=1, signal=signal.SIGUSR1, first=2)
    result = faults.run(fault, *calibrating.command("out.gguf"), ranks=2).result
    assert result.status == STOPPED, result.transcript


def test_only_the_same_job_resumes_and_others_leave_its_work():
    assert interrupt(*CALIBRATE).status == STOPPED
    calibrating.write_model("tuned", seed=1, n_layers=3, **EXPERTS)
    calibrating.write_text("other.npy", n_sequences=3, seed=1)
    # A longer name moves the tensors.
    renamed = shutil.copy("text.npy", 40 * "t" + ".npy")
    for changed in {"model": "tuned"}, {"text": "other.npy"}, {"text": renamed}:
        command = calibrating.command("out.gguf", "--sensitivities", **changed)
        qdist.refuses(*command, saying=["another model, text", "--force"])
    Path("out.gguf").write_text("mine")
    qdist.refuses(*CALIBRATE, "--resume", saying=["exists", "--force"])
    assert qdist.succeeds(*CALIBRATE, "--force", "--json").json()["resumed_layers"] == 1


@pytest.mark.parametrize("ending", ["attn_q.weight.in_sum2", "hessian.1.factor"])
def test_statistics_that_were_damaged_meanwhile_are_noticed(ending):
    interrupt(*CALIBRATE)
    tensors = calibrating.tensors_of(STAGED, "r+")
    next(values for name, values in tensors.items() if name.endswith(ending))[0, 5] = 0
    qdist.refuses(*CALIBRATE, saying=["damaged", "remove"])


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_weights_that_were_touched_are_read_again(is_rewritten):
    def touch(_, pid):
        faults.wait_for_state(pid, "T")
        shard = max(Path("model").glob("*.safetensors"))
        if is_rewritten:
            folders.flip_bit(shard, shard.stat().st_size // 2 // 4 * 4 + 1234)
        shard.touch()
        os.kill(pid, signal.SIGCONT)

    fault = Fault("fsync", "journal", first=3, signal=signal.SIGSTOP)
    result = faults.run(fault, *CALIBRATE, once_fired=touch).result
    if is_rewritten:
        qdist.assert_failed(result, "mix of two checkpoints")
    assert entries() == INPUTS | (set() if is_rewritten else {"out.gguf"})


@pytest.mark.parametrize(
    "fault",
    [
        Fault("pread", "safetensors", rank=1, first=150, errno=errno.EIO),
        Fault("pwrite", STAGED, rank=1, first=3, errno=errno.ENOSPC),
    ],
    ids=lambda fault: fault.call,
)
def test_one_ranks_failure_ends_all(fault):
    qdist.assert_failed(faults.run(fault, *CALIBRATE, ranks=2).result, os.strerror(fault.errno))
    assert not Path("out.gguf").exists()


def test_a_damaged_model_is_named():
    def spoil(arrays):
        arrays["model.layers.1.self_attn.v_proj.weight"][3, 5] = np.nan

    calibrating.write_model("bad", spoil)
    qdist.refuses(*calibrating.command(model="bad"), saying=["layers.1.self_attn.o_proj", "NaN"], ranks=2)
    qdist.refuses("evaluate", "bad", "--against", "bad", "--text", "text.npy", *CUT, saying=["bad: ", "NaN"])


def test_a_guided_conversion_resumes_in_each_step():
    command = *CONVERT, "--bits", 6
    expected = qdist.succeeds(*command, "--json").json()["size_choice"], take()
    for step in "imatrix.gguf.qdist-partial/journal", "mix.gguf.qdist-partial/new", "verdict", STAGED:
        result = faults.run(Fault("pwrite", step, first=2, signal=signal.SIGUSR1), *command).result
        assert result.status == STOPPED, result.transcript
        assert "out.gguf.calibration.qdist-partial" in result.stderr
    assert (qdist.succeeds(*command, "--json", ranks=2).json()["size_choice"], take()) == expected
    assert entries() == INPUTS


def test_an_evaluation_resumes_on_other_ranks():
    qdist.convert("model", "q.gguf", "--scheme", "q4_0")
    expected = calibrating.evaluate("q.gguf", "--report", "whole.json")
    assert interrupt(*EVALUATE, "--report", "r.json").status == STOPPED
    resumed = calibrating.evaluate("q.gguf", "--report", "r.json", "--memory", "100KB", ranks=4)
    assert resumed["resumed_layers"] == 1
    assert all(resumed[key] == expected[key] for key in ("candidates", "reference", "suggestions"))
    assert entries() == INPUTS | {"q.gguf", "r.json", "whole.json"}


def test_a_candidate_of_another_shape_is_refused():
    calibrating.write_model("wide", n_layers=3, width=128, **EXPERTS)
    qdist.refuses("evaluate", "wide", *EVALUATE[2:], saying=["wide: ", "width 128", "--against"])


def test_dry_runs_write_nothing():
    qdist.convert("model", "q.gguf")
    before = folders.snapshot(".")
    for command in CALIBRATE, (*CONVERT, "--bits", 6, "--save-types", "t"), (*EVALUATE, "--report", "r.json"):
        report = qdist.succeeds(*command, "--dry-run", "--json").json()
        assert report.get("calibration", report)["tokens"] == 96
    assert folders.snapshot(".") == before


@pytest.mark.parametrize("mode", [0o644, 0o600])
def test_outputs_are_as_private_as_the_text(mode):
    Path("text.npy").chmod(mode)
    earlier = os.umask(0o022)
    try:
        options = "--calibrate", "text.npy", *CUT, "--bits", 6, "--save-types", "types", "--report", "r.json"
        qdist.convert("model", "model-small.gguf", *options)
    finally:
        os.umask(earlier)
    assert [Path(name).stat().st_mode & 0o777 for name in ("model-small.gguf", "types", "r.json")] == 3 * [
        mode
    ]


def test_no_output_replaces_an_input_or_another_output():
    sized = *CONVERT, "--bits", 6, "--force"
    qdist.refuses(*calibrating.command("text.npy", "--force"), saying="input")
    qdist.refuses(*calibrating.command("model/config.json", "--force"), saying="input")
    qdist.refuses("convert", "model", "./text.npy", *sized[3:], "--to", "gguf", saying="input of --calibrate")
    qdist.refuses(*sized, "--save-types", "./out.gguf", saying=["the output", "--save-types"])
    qdist.refuses(*sized, "--save-types", "model/config.json", saying="no list of types")
    qdist.refuses(*EVALUATE[:4], "--text", "r.json", "--report", "r.json", saying="input of --text")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "--calibrate would change nothing"),
        ("--scheme q4_0 --tokens 31", "less than one sequence"),
        ("--scheme q4_0 --imatrix i.gguf", "its own imatrix"),
        ("--scheme q4_0 --save-types t", "--size or --bits"),
        ("--scheme q4_0 --size 1MB", "--rule"),
        ("--bits 4 --to qd", "GGUF's types"),
        ("--bits nan", "from 1 to 32"),
    ],
)
def test_wrong_options(options, words):
    qdist.refuses(*CONVERT, *options.split(), saying=words, status=WRONG_USAGE)
