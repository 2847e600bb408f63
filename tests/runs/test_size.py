"""--size and --bits, and the lists of --save-types."""

import math
import re
from pathlib import Path

import pytest

from support import calibrating, faults, gguf_files, qdist
from support.calibrating import CUT, EXPERTS

GUIDED = "--imatrix", "i.gguf"


def prepare(**sizes):
    """Rows that are not whole super-blocks keep the offers few, and the tests quick."""
    arrays = calibrating.write_model(**sizes)
    calibrating.write_text()
    calibrating.calibrate("i.gguf", "--sensitivities")
    return arrays


def take_size():
    files = list(Path().glob("out*.gguf"))
    n_bytes = sum(file.stat().st_size for file in files)
    for file in files:
        file.unlink()
    return n_bytes


@pytest.mark.parametrize("options", ["", "--shard-size 9K", "--rule *down*=q8_0"])
def test_a_budget_is_filled_and_never_exceeded(options):
    prepare(**EXPERTS)
    command = "convert", "model", "out.gguf", *GUIDED, *options.split(), "--size"
    least = int(re.search(r"--size (\d+)", qdist.refuses(*command, 1000, saying="or more").error)[1])
    qdist.refuses(*command, least - 1, saying=f"--size {least} ")
    for budget in least, least * 11 // 10, least * 13 // 10:
        qdist.succeeds(*command, budget)
        assert 0.99 * budget <= take_size() <= budget


def test_bits_count_the_tensors_of_a_quantized_source():
    n_weights = sum(array.size for array in prepare(**EXPERTS).values())
    qdist.convert("model", "source.gguf", "--scheme", "q8_0")
    command = "convert", "source.gguf", "out.gguf", *GUIDED, "--force", "--bits"
    least = float(re.search(r"--bits (\S+)", qdist.refuses(*command, 1, saying="or more").error)[1])
    for bits in least, 6.5:
        qdist.succeeds(*command, bits)
        n_bytes = sum(values.nbytes for values in calibrating.tensors_of("out.gguf").values())
        assert 0.99 * bits <= 8 * n_bytes / n_weights <= bits


def test_a_mix_fits_its_own_size():
    prepare(n_layers=1, width=256, ffn=256)
    plan = "model", "out.gguf", *GUIDED, "--dry-run"
    n_bytes = qdist.convert(*plan, "--scheme", "q4_k_m")["output_bytes"]
    assert qdist.convert(*plan, "--size", n_bytes)["size_choice"]["nearest_mix"] == "q4_k_m"
    assert qdist.convert(*plan, "--size", n_bytes - 1)["size_choice"]["nearest_mix"] != "q4_k_m"


@pytest.mark.parametrize("is_misled", [False, True])
def test_the_better_candidate_is_kept_and_can_be_applied_again(is_misled):
    prepare()
    for name, values in calibrating.tensors_of("i.gguf", "r+").items():
        if is_misled and name.endswith(".sensitivity"):
            values[:] = 1 / values**3
    options = *GUIDED, "--bits", 6, "--text", "text.npy", *CUT, "--save-types", "types"
    choice = qdist.convert("model", "out.gguf", *options, ranks=2 + is_misled)["size_choice"]
    assert choice["kept_mix"] == is_misled == (choice["mix_kl_divergence"] < choice["kl_divergence"])
    qdist.convert("model", "again.gguf", *GUIDED, "--types-from", "types")
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()


def test_saving_the_types_again_is_no_progress():
    prepare(n_layers=1)
    command = "convert", "model", "out.gguf", *GUIDED, "--bits", 6, "--save-types", "types"
    saving = faults.Fault("rename", "types", delay_ms=1000)
    qdist.assert_failed(faults.run(saving, *command, "--time-limit", "1s").result, "anything new")


def test_a_list_of_types_may_be_written_by_hand():
    calibrating.write_model()
    command = "convert", "model", "out.gguf", "--types-from", "types"
    for content, words in [
        ("output.weight=q8_0", "--scheme"),
        ("output.weight q8_0", ["line 1", "NAME=TYPE"]),
        ("output.weight=q8_0\noutput.weight=q4_0", "twice"),
    ]:
        Path("types").write_text(content)
        qdist.refuses(*command, saying=words)
    Path("types").write_text("# mine\r\n\r\n blk.1.ffn_up.weight = Q5_1\r\n")
    qdist.succeeds(*command, "--scheme", "q8_0")
    assert gguf_files.types("out.gguf")["blk.1.ffn_up.weight"] == "q5_1"


@pytest.mark.parametrize(
    ("output", "sizes"),
    [
        ("out.gguf --scheme q2_k --pure", {"width": 256, "ffn": 256}),
        ("out.gguf --scheme q4_0", EXPERTS),
        ("out --to hf --scheme int4:group=32", EXPERTS),
    ],
)
def test_suggested_rules_work(output, sizes):
    calibrating.write_model(n_layers=1, **sizes)
    calibrating.write_text()
    path, *options = output.split()
    before = qdist.convert("model", path, *options)
    report = calibrating.evaluate(path, "--report", "r.json")
    rules = [word.strip("'") for each in report["suggestions"] for word in each["rule"].split()]
    after = qdist.convert("model", path, *options, *rules, "--force")
    growth = sum(qdist.column(after, "bytes").values()) - sum(qdist.column(before, "bytes").values())
    assert math.isclose(growth, sum(each["more_bytes"] for each in report["suggestions"]), rel_tol=0.02)
    divergences = [each["candidates"][0]["kl_divergence"] for each in (report, calibrating.evaluate(path))]
    assert divergences[1] < 0.9 * divergences[0]
