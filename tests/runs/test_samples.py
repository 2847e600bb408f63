"""Checkpoints from the real writers, against what the real loaders read from them."""

import json

import pytest

from support import hdf5_files, qdist, safetensors_files
from support.folders import snapshot
from support.qdist import SAMPLES_FOLDER
from support.tensors import fingerprints

EXPECTED = {
    path.name.removesuffix(".expected.json"): json.loads(path.read_bytes())
    for path in sorted(SAMPLES_FOLDER.glob("*.expected.json"))
}


def test_the_samples_are_there():
    assert len(EXPECTED) > 30


def converted(source, *options, ranks=None):
    qdist.convert(source, "out.safetensors", "--force", *options, ranks=ranks)
    return fingerprints(safetensors_files.read("out.safetensors"))


@pytest.mark.parametrize("sample", EXPECTED)
def test_a_sample_is_read_and_restored_exactly(sample):
    source, expected = SAMPLES_FOLDER / sample, EXPECTED[sample]["tensors"]
    assert converted(source) == expected
    alone = snapshot("out.safetensors")
    converted(source, ranks=3)
    assert snapshot("out.safetensors") == alone

    source_format = qdist.convert(source, "out.qd")["source_format"]
    assert qdist.restore("out.qd", "back")["format"] == source_format
    assert converted("back") == expected
    if source_format == "h5":
        assert hdf5_files.describe("back") == hdf5_files.describe(source)


@pytest.mark.parametrize("sample", [name for name, tables in EXPECTED.items() if "merged" in tables])
@pytest.mark.parametrize("ranks", [None, 3])
def test_rank_folders_merge_into_the_unsplit_model(sample, ranks):
    assert converted(SAMPLES_FOLDER / sample, "--merge-ranks", ranks=ranks) == EXPECTED[sample]["merged"]
