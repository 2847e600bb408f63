"""docs/schemes.md in numpy. A new scheme adds its decoder to DECODERS."""

import gguf
import ml_dtypes
import numpy as np

from support import gguf_files, trains
from support.tensors import NUMPY_TYPES


def parse(scheme):
    name, *options = scheme.split(":")
    return name, {key: int(value or 1) for key, _, value in (option.partition("=") for option in options)}


def group_of(scheme, view):
    """The rows and columns that share a scale."""
    name, options = parse(scheme)
    if "block" in options:
        return options["block"], options["block"]
    if options.get("axis") == 0:
        return options.get("group", 128), 1
    return 1, options.get("group", 128 if name == "int4" else view[1])


def values_per_element(scheme, view, part):
    """How many rows and columns of the view one element of a part stands for."""
    if part in ("scales", "zero_points"):
        return group_of(scheme, view)
    return (1, 2) if parse(scheme)[0] == "int4" else (1, 1)


def saturating_cast(values, dtype):
    largest = min(float(ml_dtypes.finfo(NUMPY_TYPES[dtype]).max), float(np.finfo(np.float32).max))
    return np.where(np.isfinite(values), values.clip(-largest, largest), values).astype(NUMPY_TYPES[dtype])


def _spread(scheme, view, per_group):
    group_rows, group_columns = group_of(scheme, view)
    rows, columns = np.arange(view[0]) // group_rows, np.arange(view[1]) // group_columns
    return per_group.astype(np.float32)[np.ix_(rows, columns)]


def _decode_plain(scheme, view, parts):
    return parts["values"].astype(np.float32).reshape(view)


def _decode_bytes(scheme, view, parts):
    return parts["codes"].astype(np.float32).reshape(view) * _spread(scheme, view, parts["scales"])


def _decode_int4(scheme, view, parts):
    packed = parts["codes"].reshape(view[0], -1)
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(view[0], -1)
    assert not nibbles[:, view[1] :].any()
    zero = _spread(scheme, view, parts["zero_points"]) if "asym" in parse(scheme)[1] else 8
    return (nibbles[:, : view[1]].astype(np.float32) - zero) * _spread(scheme, view, parts["scales"])


def _decode_blocks(scheme, view, parts):
    return gguf.dequantize(parts["blocks"].reshape(view[0], -1), gguf_files.type_of(scheme))


def _decode_intgemm(scheme, view, parts):
    codes = parts["codes"].reshape(view[::-1]).T if "transposed" in scheme else parts["codes"].reshape(view)
    return codes * (1 / parts["multiplier"].reshape(1, 1))


def _decode_packed8(scheme, view, parts):
    rows, columns = (512, 8) if scheme == "packed8avx2" else (256, 32)
    n_down = -(-view[0] // rows)
    tiles = parts["codes"].reshape(n_down, -1, rows // 4, columns, 4)
    codes = tiles.transpose(0, 2, 4, 1, 3).reshape(n_down * rows, -1)[: view[0], : view[1]]
    return (codes - parts["zero_points"].reshape(1, -1)).astype(np.float32) * parts["scales"].reshape(1, -1)


def _decode_packed16(scheme, view, parts):
    bands = [band for part in parts.values() for band in np.atleast_2d(part)]
    return np.concatenate(
        [np.hstack(band.reshape(view[1] // 16, -1, 16)) for band in bands], dtype=np.float32
    )


DECODERS = {
    **dict.fromkeys(gguf_files.ALL_SCHEMES, _decode_blocks),
    **dict.fromkeys(["intgemm8", "intgemm16"], _decode_intgemm),
    **dict.fromkeys(["packed8avx2", "packed8avx512"], _decode_packed8),
    "packed16": _decode_packed16,
    **dict.fromkeys(["none", "f32", "f16", "bf16"], _decode_plain),
    "int8": _decode_bytes,
    "fp8": _decode_bytes,
    "int4": _decode_int4,
    "tt": trains.decode,
}


def decode(scheme, view, parts):
    """The view in F32."""
    return DECODERS[scheme.partition(":")[0]](scheme, view, parts)
