"""Archives that an earlier version wrote still verify, and restore to the same values."""

import pytest

from support import catalog, qdist, released_archives
from support.tensors import fingerprints

ARCHIVES = sorted(released_archives.FOLDER.glob("*.qd"))


def test_every_scheme_and_source_format_has_an_archive():
    assert {path.stem for path in ARCHIVES} >= released_archives.WANTED.keys()


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.stem)
def test_it_verifies_and_restores(path):
    source_format = qdist.verify(path)["source_format"]
    qdist.restore(path, "back")
    (form,) = (form for form in catalog.FORMATS if form.name == source_format)
    assert fingerprints(form.read("back")) == released_archives.expected_tensors(path)
