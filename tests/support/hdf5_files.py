"""Writes, reads and describes HDF5 files with h5py."""

import h5py
import numpy as np

from support.tensors import Tensor


def write(path, tensors, tied=None):
    """Stores BF16 as Keras does: an opaque type and an attribute."""
    with h5py.File(path, "w") as file:
        for name, tensor in tensors.items():
            if tensor.dtype == "BF16":
                file[name] = tensor.array.view("V2")
                file[name].attrs["dtype"] = "bfloat16"
            else:
                file[name] = tensor.array
        for name, owner in (tied or {}).items():
            file[name] = file[owner]


def _links(group, prefix=""):
    """Every path with its link, including each further name of a dataset, which h5py's visit passes over."""
    for name in group:
        link = group.get(name, getlink=True)
        yield prefix + name, link
        if isinstance(link, h5py.HardLink) and isinstance(group[name], h5py.Group):
            yield from _links(group[name], f"{prefix}{name}/")


def _tensor(item):
    if not isinstance(item, h5py.Dataset) or item.shape is None:
        return None
    if item.dtype == "V2" and item.attrs.get("dtype") in ("bfloat16", b"bfloat16"):
        return Tensor("BF16", item.shape, item[...].tobytes())
    return Tensor.of(item[...]) if item.dtype.kind in "biufc" else None


def read(path):
    with h5py.File(path, "r") as file:
        found = {name: _tensor(file[name]) for name, link in _links(file) if isinstance(link, h5py.HardLink)}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _value(value, dtype):
    content = "empty" if isinstance(value, h5py.Empty) else np.asarray(value).tolist()
    return repr((dtype, h5py.check_string_dtype(dtype), content))


def _describe_item(item):
    attributes = {name: _value(value, item.attrs.get_id(name).dtype) for name, value in item.attrs.items()}
    if isinstance(item, h5py.Group):
        return "group", attributes
    return _tensor(item) or _value(item[()], item.dtype), attributes


def describe(path):
    """All that a reader sees, apart from how the datasets are stored."""
    with h5py.File(path, "r") as file:
        items = {"/": _describe_item(file)}
        for name, link in _links(file):
            items[name] = _describe_item(file[name]) if isinstance(link, h5py.HardLink) else repr(link)
        return items
