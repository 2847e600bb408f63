"""Archives that an earlier version wrote still verify, and restore to the same values."""

import pytest

from support import catalog, qdist, released_archives
from support.archive_reader import Archive
from support.tensors import fingerprints, relative_error

ARCHIVES = sorted(released_archives.FOLDER.glob("*.qd"))


def test_every_scheme_and_source_format_has_an_archive():
    assert {path.stem for path in ARCHIVES} >= released_archives.WRITERS.keys()
    latest = [archive for archive in map(Archive, ARCHIVES) if archive.header["version"] == 2]
    stored = {line["scheme"].partition(":")[0] for archive in latest for line in archive.tensors.values()}
    assert stored == set(qdist.listed("Schemes"))


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.stem)
def test_it_verifies_and_restores(path):
    source_format = qdist.verify(path)["source_format"]
    qdist.restore(path, "back")
    (form,) = (form for form in catalog.FORMATS if form.name == source_format)
    back, archive = form.read("back"), Archive(path)
    for name, line in archive.tensors.items():
        assert all(back.pop(tied) == back[name] for tied in line["tied"])
    # A train's products may be summed in any order, so the second reader stands in for its values.
    for name in (name for name, line in archive.tensors.items() if line["scheme"].startswith("tt:")):
        assert relative_error(back[name].array, archive.tensor(name).array) < 1e-3
        back[name] = archive.tensor(name)
    assert fingerprints(back) == released_archives.expected_tensors(path)
