"""Progress: a bar on a terminal and plain lines in a log."""

import re

import pytest

from support import faults, qdist, terminal

RATE = re.compile(r"\d [kMGT]?B/s")


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    source = tmp_path_factory.mktemp("progress") / "in.safetensors"
    qdist.synth(source, "--params", "10M")
    return ["convert", source, "out.qd", "--scheme", "int8"]


def assert_lines(result):
    assert result.status == 0, result.transcript
    assert not re.search("[\r\x1b]", result.stderr)
    percentages = [int(number) for number in re.findall(r"(\d+)(?:\.\d+)?%", result.stderr)]
    assert percentages == sorted(percentages)
    assert percentages.count(100) == 1, result.transcript
    assert RATE.search(result.stderr)
    assert "100%" not in result.stdout


def assert_bar(result):
    assert result.status == 0, result.transcript
    assert re.search(r"\r[^\n]*\d%", result.stderr), result.transcript
    assert "\r" not in result.stdout


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_log_gets_lines(convert, ranks):
    assert_lines(qdist.run(*convert, ranks=ranks))


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_terminal_gets_a_bar(convert, ranks):
    if ranks and qdist.IS_HYDRA:
        pytest.skip("its proxy hides the terminal from the ranks")
    assert_bar(terminal.run(*convert, ranks=ranks))


def test_lines_can_be_asked_for_on_a_terminal(convert):
    assert_lines(terminal.run(*convert, "--progress", "lines"))


def test_a_bar_can_be_asked_for_in_a_log(convert):
    assert_bar(qdist.run(*convert, "--progress", "bar"))


def test_progress_can_be_turned_off(convert):
    result = terminal.run(*convert, "--progress", "none")
    assert (result.status, result.stderr) == (0, "")


def test_verify_shows_progress(convert):
    qdist.succeeds(*convert)
    assert_lines(qdist.run("verify", "out.qd", "--progress", "lines"))


def test_a_slow_run_shows_its_rate_and_the_time_left(convert):
    slow_reads = faults.Fault("pread", "in.safetensors", persists=True, delay_ms=30)
    outcome = faults.run(slow_reads, *convert, "--progress", "bar")
    assert outcome.fired
    assert_bar(outcome.result)
    assert any(RATE.search(frame) and "left" in frame for frame in outcome.result.stderr.split("\r"))
