"""The formats and schemes that the tests walk. A new one joins those tests by a row here."""

from collections.abc import Callable
from dataclasses import dataclass

from support import hdf5_files, hf_folders, qdist, safetensors_files, torch_files
from support.tensors import BITS


@dataclass(frozen=True)
class Format:
    name: str
    suffix: str
    write: Callable
    read: Callable
    holds_sub_byte_dtypes: bool = True

    def path(self, stem):
        return stem + self.suffix

    def output(self, stem):
        """The arguments that ask for an output of this format."""
        return [self.path(stem)] if self.suffix else [stem, "--to", self.name]

    def holdable(self, tensors):
        return {name: t for name, t in tensors.items() if self.holds_sub_byte_dtypes or BITS[t.dtype] >= 8}

    def __str__(self):
        return self.name


def _write_archive(path, tensors):
    safetensors_files.write(f"{path}.source", tensors)
    qdist.convert(f"{path}.source", path)


def _read_archive(path):
    qdist.restore(path, f"{path}.safetensors", "--force")
    return safetensors_files.read(f"{path}.safetensors")


SAFETENSORS = Format("safetensors", ".safetensors", safetensors_files.write, safetensors_files.read)
HF = Format("hf", "", hf_folders.write, hf_folders.read)
H5 = Format("h5", ".h5", hdf5_files.write, hdf5_files.read)
PT = Format("pt", ".pt", torch_files.write, torch_files.read, holds_sub_byte_dtypes=False)
QD = Format("qd", ".qd", _write_archive, _read_archive)

PLAIN_FORMATS = [SAFETENSORS, HF, H5, PT]
FORMATS = [*PLAIN_FORMATS, QD]

CASTS = {"f32": "F32", "f16": "F16", "bf16": "BF16"}

# One scheme of each option family, with the relative error that it may have on Gaussian weights.
QUANTIZERS = {
    "int8": 0.0095,
    "int8:group=32": 0.0095,
    "int8:axis=0": 0.0095,
    "int4": 0.102,
    "int4:group=32": 0.102,
    "int4:asym": 0.102,
    "int4:axis=0:asym": 0.102,
    "fp8": 0.028,
    "fp8:block=128": 0.028,
}
SCHEMES = ["none", *CASTS, *QUANTIZERS]

SLICE_ELEMENTS = 1 << 21
