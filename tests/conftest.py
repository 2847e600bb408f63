import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Tests use relative paths, so that a word expected in a message cannot come from the folder's name."""
    monkeypatch.chdir(tmp_path)
