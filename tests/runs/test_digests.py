"""Whole outputs against their digests, so that no byte changes unnoticed.

After a change that is meant to alter them, QDIST_RECORD=1 records them again.
"""

import json
import os
from pathlib import Path

import pytest
import xxhash

from support import corpus, qdist
from support.archive_reader import Archive
from support.folders import snapshot

RECORD = qdist.REPOSITORY / "tests/data/digests.json"
DIGESTS = json.loads(RECORD.read_text())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {path.name: path for path in corpus.write_models(tmp_path_factory.mktemp("models"))}


def payload_of(path):
    """HDF5's own structures, and so the offsets, depend on its version."""
    archive = Archive(path)
    return {
        name: [
            line["scheme"],
            line["shape"],
            [archive.stored(part).fingerprint for part in line.get("parts", [])],
        ]
        for name, line in archive.tensors.items()
    }


def digest_of(source, options, folder):
    folder.mkdir()
    result = qdist.run("convert", source, folder / "out", *options)
    if result.status != 0:
        return f"status {result.status}"
    content = payload_of(folder / "out") if "qd" in options else snapshot(folder)
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def test_every_model_has_digests(models):
    assert set(DIGESTS) == set(models)


@pytest.mark.parametrize("name", DIGESTS)
def test_the_outputs_are_those_recorded(models, name):
    found = {
        " ".join(options): digest_of(models[name], options, Path(str(number)))
        for number, options in enumerate(corpus.recipes(name))
    }
    if os.environ.get("QDIST_RECORD") == "1":
        DIGESTS[name] = found
        RECORD.write_text(json.dumps(DIGESTS, indent=1) + "\n")
    assert found == DIGESTS[name]
