"""Every source with every sink and family of schemes, against the table in docs/usage.md.

By default each source meets each sink in one family, and each sink meets each family from one source.
QDIST_SWEEP=full tries them all.
"""

import os
import re

import pytest

from support import qdist, sinks

FAMILIES = {
    "plain": "f32",
    "scaled": "int8",
    "`tt`": "tt:rank=2",
    "GGUF's": "q8_0",
    "intgemm": "intgemm8",
    "FBGEMM's": "packed8avx2",
}
OWN_SOURCES = {sink.name: sink.source for sink in sinks.SINKS} | {"qd": "llama", "fbtt": "matrix"}
TRIES_ALL = os.environ.get("QDIST_SWEEP") == "full"


def read_table():
    """For each sink, its cells by their headings."""
    text = re.search(
        r"^\| Output \|.*?\n\n", (qdist.REPOSITORY / "docs/usage.md").read_text(), re.MULTILINE | re.DOTALL
    )[0]
    headings, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.strip().splitlines()
    )
    return {
        name: dict(zip(headings, row, strict=True)) for row in rows for name in re.findall(r"`(.+?)`", row[0])
    }


TABLE = read_table()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """What the sinks need, and a source in each format that is made from that."""
    folder = tmp_path_factory.mktemp("inputs")
    sinks.write_sources(folder, row_counts=(64, 64, 64), n_columns=256)
    for name in TABLE:
        qdist.convert(
            folder / f"input-{OWN_SOURCES[name]}",
            folder / name,
            "--to",
            name,
            *(["--scheme", "tt:rank=2"] if name == "fbtt" else []),
        )
    for name, options in {"qd": "int4", "hf": "int8", "gguf": "q4_0"}.items():
        qdist.convert(folder / "input-llama", folder / f"quantized-{name}", "--to", name, "--scheme", options)
    return folder


def works(source, sink, scheme):
    """Otherwise it must be refused at planning, with a way out."""
    output = f"{source.name}-{sink}-{scheme}"
    command = "convert", source, output, "--to", sink, "--scheme", scheme
    planned = qdist.run(*command, "--dry-run")
    if planned.status != 0:
        assert planned.status in (qdist.FAILED, qdist.WRONG_USAGE), planned.transcript
        assert ";" in planned.error, planned.transcript
        return False
    qdist.succeeds(*command)
    assert qdist.inspect(output)["tensors"]
    return True


def test_the_table_has_every_format_and_scheme():
    assert set(TABLE) | sinks.ONLY_READ == set(qdist.listed("Formats"))
    manual = (qdist.REPOSITORY / "docs/schemes.md").read_text()
    assert [
        name for name in qdist.listed("Schemes") + qdist.listed("Mixes") if f"`{name}`" not in manual
    ] == []


@pytest.mark.parametrize("sink", TABLE)
def test_a_sink_holds_the_families_that_the_table_marks(inputs, sink):
    source = inputs / f"input-{OWN_SOURCES[sink]}"
    found = {family: works(source, sink, scheme) for family, scheme in FAMILIES.items()}
    assert found == {family: bool(TABLE[sink][family]) for family in FAMILIES}


@pytest.mark.parametrize("source", [*TABLE, "quantized-qd", "quantized-hf", "quantized-gguf"])
def test_a_source_reaches_every_sink_that_needs_nothing_more(inputs, source):
    for number, (sink, row) in enumerate(TABLE.items()):
        held = [family for family in FAMILIES if row[family]]
        for family in FAMILIES if TRIES_ALL else [held[(number + len(source)) % len(held)]]:
            has_worked = works(inputs / source, sink, FAMILIES[family])
            assert has_worked or family not in held or row["Needs from the source"], (sink, family)
