"""The archives in tests/data, which every later version must still read.

Run `python -m support.released_archives` in tests/ to add those that are missing, as for a new scheme in
the catalog. It never replaces one.
"""

import json
import re
import tempfile
from pathlib import Path

from support import catalog, gguf_files, hdf5_files, qdist, safetensors_files
from support.archive_reader import Archive
from support.tensors import fingerprints, gaussian

FOLDER = qdist.REPOSITORY / "tests/data"

# Each has a short last group or block, and an odd row.
TENSORS = {
    "wide": gaussian(3, 131),
    "tall": gaussian(131, 3, dtype="F16"),
    "block/kernel": gaussian(2, 3, 3, 3, dtype="F32"),
}

# For the schemes that need whole blocks or tiles: two blocks in a row, and a short last tile.
BLOCKED = {"wide": gaussian(3, 512)}
TILED = {"tall": gaussian(515, 16, dtype="F16"), "wide": gaussian(3, 48, dtype="F32")}
MARIANS = [
    "intgemm8",
    "intgemm8:transposed",
    "intgemm16",
    "intgemm16:transposed",
    "packed16",
    "packed8avx2",
    "packed8avx512",
]
SHAPED = dict.fromkeys(gguf_files.ALL_SCHEMES, BLOCKED) | dict.fromkeys(MARIANS, TILED)
TRAINS = ["tt", "tt:cores=f16", "tt:cores=int8", "tt:reorder"]

# By file name: the source's format and the scheme.
WANTED = {
    re.sub(r"\W", "-", scheme): (catalog.SAFETENSORS, scheme)
    for scheme in [*catalog.SCHEMES, *TRAINS, *SHAPED]
} | {f"from-{form}": (form, "none") for form in catalog.PLAIN_FORMATS if form is not catalog.SAFETENSORS}


def expected_tensors(archive_path):
    return json.loads(archive_path.with_suffix(".json").read_text())


def _write_one_scheme(path, scratch):
    form, scheme = WANTED[path.stem]
    source = scratch / form.path("source")
    form.write(source, SHAPED.get(scheme, TENSORS))
    qdist.convert(source, path, "--rule", f"*={scheme}")


def _write_every_scheme(path, scratch):
    schemes = {stem: scheme for stem, (form, scheme) in WANTED.items() if form is catalog.SAFETENSORS}
    tensors = {stem: SHAPED.get(scheme, TENSORS)["wide"] for stem, scheme in schemes.items()}
    tensors["bf16"] = TENSORS["tall"]
    safetensors_files.write(scratch / "source", tensors)
    qdist.convert(scratch / "source", path, *(f"--rule={stem}={scheme}" for stem, scheme in schemes.items()))


def _write_stacks(path, scratch):
    """Tied names bring it past 4,096 in the least room."""
    tensors = {f"w{i}": gaussian(3, 131, dtype="F16", seed=i) for i in range(5)}
    hdf5_files.write(scratch / "source", tensors, tied={f"{i:x}": "w4" for i in range(4096)})
    qdist.convert(scratch / "source", path, "--rule", "w[012]=int4:asym")


WRITERS = dict.fromkeys(WANTED, _write_one_scheme)
WRITERS |= {"version-2": _write_every_scheme, "version-2-stacks": _write_stacks}


def _add(path):
    with tempfile.TemporaryDirectory() as scratch:
        WRITERS[path.stem](path, Path(scratch))
    archive = Archive(path)
    decoded = fingerprints({name: archive.tensor(name) for name in archive.tensors})
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in decoded.items())
    path.with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    for stem in WRITERS:
        if not (FOLDER / f"{stem}.qd").exists():
            _add(FOLDER / f"{stem}.qd")
