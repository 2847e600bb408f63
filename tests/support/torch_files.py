"""Writes and reads torch zips without torch. Pickles are put together from opcodes, so they can be wrong."""

import math
import pickle
import struct
import zipfile
from collections import OrderedDict

from support.tensors import BITS, Tensor

TYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
STORAGES = {
    "BOOL": "BoolStorage",
    "U8": "ByteStorage",
    "I8": "CharStorage",
    "I16": "ShortStorage",
    "I32": "IntStorage",
    "I64": "LongStorage",
    "F16": "HalfStorage",
    "BF16": "BFloat16Storage",
    "F32": "FloatStorage",
    "F64": "DoubleStorage",
    "C64": "ComplexFloatStorage",
}


class Code(bytes):
    """Opcodes that leave one value on the stack."""


def code(value):
    match value:
        case Code():
            return value
        case None | bool():
            return Code({None: b"N", True: b"\x88", False: b"\x89"}[value])
        case int():
            return Code(b"L%dL\n" % value)
        case str():
            return Code(b"X" + struct.pack("<I", len(value.encode())) + value.encode())
        case dict():
            return Code(b"}(" + b"".join(code(key) + code(item) for key, item in value.items()) + b"u")
    return Code(b"(" + b"".join(map(code, value)) + (b"t" if isinstance(value, tuple) else b"l"))


def name(module, attribute):
    return Code(f"c{module}\n{attribute}\n".encode())


def call(module, attribute, *arguments):
    return Code(name(module, attribute) + code(arguments) + b"R")


def storage(key, count, dtype="F32", *more):
    kind = name("torch", STORAGES[dtype]) if dtype in STORAGES else name("torch.storage", "UntypedStorage")
    return Code(code(("storage", kind, key, "cpu", count, *more)) + b"Q")


def c_strides(shape):
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def view(source, shape, strides=None, offset=0, dtype="F32"):
    arguments = [source, offset, tuple(shape), strides or c_strides(shape), False, None]
    if dtype in STORAGES:
        return call("torch._utils", "_rebuild_tensor_v2", *arguments)
    return call("torch._utils", "_rebuild_tensor_v3", *arguments, name("torch", TYPES[dtype]))


def write_zip(path, root, storages, compression=zipfile.ZIP_STORED, byteorder="little"):
    with zipfile.ZipFile(path, "w", compression) as file:
        file.writestr("archive/data.pkl", b"\x80\x02" + code(root) + b".")
        file.writestr("archive/byteorder", byteorder)
        for key, data in storages.items():
            file.writestr(f"archive/data/{key}", data)
        file.writestr("archive/version", "3\n")


def legacy_head(root, keys):
    """All but the storages, each of which is a count of elements and their bytes."""
    values = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, root, list(keys)]
    return b"".join(code(value) + b"." for value in values)


def write(path, tensors):
    root, storages = {}, {}
    for key, (tensor_name, tensor) in enumerate(tensors.items()):
        count = math.prod(tensor.shape) if tensor.dtype in STORAGES else len(tensor.data)
        root[tensor_name] = view(storage(str(key), count, tensor.dtype), tensor.shape, dtype=tensor.dtype)
        storages[key] = tensor.data
    write_zip(path, root, storages)


class _Loader(pickle.Unpickler):
    def __init__(self, file):
        super().__init__(file.open("archive/data.pkl"))
        self.file = file

    def find_class(self, module, name):
        if name.startswith("_rebuild_tensor"):
            return self.rebuild
        dtypes = {spelling: dtype for table in (TYPES, STORAGES) for dtype, spelling in table.items()}
        return (dtypes | {"OrderedDict": OrderedDict, "UntypedStorage": "U8"})[name]

    def persistent_load(self, pid):
        _, dtype, key, _, count = pid
        data = self.file.read(f"archive/data/{key}")
        assert 8 * len(data) == count * BITS[dtype]
        return dtype, data

    @staticmethod
    def rebuild(source, offset, shape, strides, _requires_grad, _hooks, dtype=None):
        assert (offset, strides) == (0, c_strides(shape))
        return Tensor(dtype or source[0], shape, source[1])


def read(path):
    """The object tree of a file that qdist wrote. Reading a member checks its CRC."""
    with zipfile.ZipFile(path) as file:
        return _Loader(file).load()
