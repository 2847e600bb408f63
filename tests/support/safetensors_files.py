"""Writes safetensors files, valid or not, and reads them as strictly as the format's own loader."""

import json
import struct
from pathlib import Path

from support.tensors import Tensor


def header_of(tensors):
    header, offset = {}, 0
    for name, tensor in tensors.items():
        end = offset + len(tensor.data)
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    return header


def write_raw(path, header, data=b""):
    """`header` is a dictionary or its text. Returns the offset of the data."""
    text = header if isinstance(header, bytes) else json.dumps(header, ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return 8 + len(text)


def write(path, tensors, metadata=None):
    header = ({"__metadata__": metadata} if metadata else {}) | header_of(tensors)
    write_raw(path, header, b"".join(tensor.data for tensor in tensors.values()))


def read_header(path):
    """Returns the header and the offset of the data."""
    with Path(path).open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(length).decode()), 8 + length


def read_metadata(path):
    return read_header(path)[0].get("__metadata__")


def read(path):
    header, start = read_header(path)
    metadata = header.pop("__metadata__", None) or {}
    assert all(isinstance(value, str) for value in metadata.values())
    data = memoryview(Path(path).read_bytes())[start:]
    tensors, covered = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = entry["data_offsets"]
        assert begin == covered, f"a gap or an overlap before {name}"
        tensors[name], covered = Tensor(entry["dtype"], entry["shape"], data[begin:end]), end
    assert covered == len(data)
    return tensors
