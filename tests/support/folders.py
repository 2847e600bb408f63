"""Makes and compares trees of files."""

import os
from pathlib import Path

import xxhash


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _entries(root):
    root = Path(root)
    if root.is_file():
        return {"": root}
    assert root.is_dir(), f"{root} does not exist"
    return {str(path.relative_to(root)): path for path in root.rglob("*")}


def _describe(path):
    if path.is_symlink():
        return f"link to {path.readlink()}"
    return xxhash.xxh3_128_hexdigest(path.read_bytes()) if path.is_file() else "not a file"


def snapshot(root):
    """Equal for two files, or two folders, exactly when their contents are."""
    return {name: _describe(path) for name, path in _entries(root).items()}


def file_names(folder):
    return {name for name, path in _entries(folder).items() if path.is_file()}


def total_bytes(root):
    return sum(path.stat().st_size for path in _entries(root).values() if path.is_file())


def flip_bit(path, offset, bit=0):
    with Path(path).open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)
