"""A second reader of .qd archives, which holds qdist to docs/archive-format.md."""

import itertools
import json
import math
import tarfile
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from support import scheme_decoders
from support.tensors import SUB_BYTE_BITS, Tensor

MANIFEST, CHECKSUMS, FILES = "manifest.jsonl", "checksums.bin", "files/"


class Archive:
    def __init__(self, path):
        self.path = Path(path)
        self.content = self.path.read_bytes()
        with tarfile.open(path, "r:") as tar:
            self.members = {member.name: member for member in tar}
        self.header, *lines = map(json.loads, self.member(MANIFEST).split(b"\n")[:-1])
        self.tensors = {line["name"]: line for line in lines if "name" in line}
        self.files = {line["file"]: self.member(FILES + line["file"]) for line in lines if "file" in line}

    def member(self, name):
        member = self.members[name]
        return self.content[member.offset_data : member.offset_data + member.size]

    def stored(self, part):
        return Tensor(
            part["dtype"], part["shape"], self.content[part["offset"] : part["offset"] + part["bytes"]]
        )

    def values(self, name):
        """The tensor decoded to F32."""
        line = self.tensors[name]
        parts = {part["name"]: self.stored(part).array for part in line["parts"]}
        return scheme_decoders.decode(line["scheme"], line["view"], parts).reshape(line["shape"])

    def tensor(self, name):
        """The tensor in its source's dtype."""
        line = self.tensors[name]
        if line["scheme"] == "none":
            return Tensor(line["dtype"], line["shape"], self.stored(line["parts"][0]).data)
        return Tensor.of(scheme_decoders.saturating_cast(self.values(name), line["dtype"]))

    def stored_checksums(self):
        return np.frombuffer(self.member(CHECKSUMS), "<u8").tolist()

    def computed_checksums(self, source):
        """What checksums.bin must hold, given the tensors that the archive was made from."""
        words = []
        for name, line in self.tensors.items():
            parts = [(part["name"], self.stored(part)) for part in line["parts"]]
            for rows, columns in _slices(line):
                words.append(_slice_checksum([_cut(line, *part, rows, columns) for part in parts]))
                plain = line | {"scheme": "none"}
                words.append(_slice_checksum([_cut(plain, "values", source[name], rows, columns)]))
        words += [
            *map(checksum, self.files.values()),
            checksum(self.member(MANIFEST)),
            checksum(self._frame()),
        ]
        return [*words, checksum(np.array(words, "<u8").tobytes())]

    def _frame(self):
        is_frame = np.ones(len(self.content), bool)
        holes = [(part["offset"], part["bytes"]) for line in self.tensors.values() for part in line["parts"]]
        for offset, n_bytes in [*holes, (self.members[CHECKSUMS].offset_data, self.members[CHECKSUMS].size)]:
            is_frame[offset : offset + n_bytes] = False
        return np.frombuffer(self.content, np.uint8)[is_frame].tobytes()


def _slices(line):
    axes = [
        [(start, min(start + step, extent)) for start in range(0, extent, step)]
        for extent, step in zip(line["view"], line["slice"], strict=True)
    ]
    return itertools.product(*axes)


def _cut(line, part_name, part, rows, columns):
    """The bytes of a part that hold these rows and columns of the view."""
    if line["dtype"] in SUB_BYTE_BITS:
        first, end = (column * SUB_BYTE_BITS[line["dtype"]] // 8 for column in columns)
        return part.data[first:end]
    if line["scheme"].startswith("tt:"):
        return part.data
    per = scheme_decoders.values_per_element(line["scheme"], line["view"], part_name)
    matrix = part.array.reshape(math.ceil(line["view"][0] / per[0]), -1)
    cut = [
        slice(first // n, math.ceil(end / n)) for (first, end), n in zip((rows, columns), per, strict=True)
    ]
    return matrix[tuple(cut)].tobytes()


def _slice_checksum(pieces):
    return sum(map(checksum, pieces)) % 2**64
