"""docs/tensor-train.md in numpy: a decoder, and a TT-SVD in F64 to hold qdist's to."""

import math

import numpy as np

from support.tensors import Tensor


def shape_of(scheme):
    """p, q and the ranks, with a 1 at each end."""
    options = dict(option.partition("=")[::2] for option in scheme.split(":")[1:])
    p, q, ranks = ([int(number) for number in options[key].split("x")] for key in ("p", "q", "rank"))
    return p, q, [1, *ranks, 1]


def contract(cores):
    """The padded table of cores [p][r][q][r']."""
    table = np.ones((1, 1, 1))
    for core in cores:
        table = np.einsum("ija,kalb->ikjlb", table, core)
        table = table.reshape(table.shape[0] * table.shape[1], -1, core.shape[3])
    return table[:, :, 0]


def decode(scheme, view, parts):
    p, q, r = shape_of(scheme)
    cores = [parts[f"core{k}"].astype(np.float64).reshape(p[k], r[k], q[k], r[k + 1]) for k in range(len(p))]
    if "scales" in parts:
        for k, scales in enumerate(np.split(parts["scales"].ravel(), np.cumsum(r[1:-2], dtype=int))):
            cores[k] = cores[k] * scales
    slots = np.arange(view[0])
    if "order" in parts:
        n_bits = max(1, (math.prod(p) - 1).bit_length())
        bits = np.unpackbits(parts["order"].ravel(), bitorder="little")[: view[0] * n_bits]
        slots = bits.reshape(-1, n_bits) @ (1 << np.arange(n_bits))
    table = contract(cores)[slots, : view[1]]
    if "patch_rows" in parts:
        rows, lines = parts["patch_rows"].ravel(), parts["patch_lines"].ravel()
        is_used = (rows >= 0) & (lines >= 0)
        table[rows[is_used]] = parts["patch_values"][lines[is_used]]
    return table.astype(np.float32)


def exact_table(scheme, seed=0):
    """A table that is a tensor train of this shape."""
    p, q, r = shape_of(scheme)
    generator = np.random.default_rng(seed)
    return contract([generator.standard_normal((p[k], r[k], q[k], r[k + 1])) for k in range(len(p))])


def noisy_table(n_rows, n_columns, seed=0):
    """Correlated columns around a mean row, as in a trained table."""
    generator = np.random.default_rng(seed)
    signal = generator.standard_normal((n_rows, 6)) @ generator.standard_normal((6, n_columns))
    return Tensor.of((1 + signal + 0.3 * generator.standard_normal(signal.shape)).astype(np.float32))


def svd_error(table, scheme):
    """Of a TT-SVD from the last core to the first. What each step drops is orthogonal to the rest."""
    p, q, r = shape_of(scheme)
    padded = np.zeros((math.prod(p), math.prod(q)))
    padded[: table.shape[0], : table.shape[1]] = table
    n_cores = len(p)
    rest = padded.reshape(*p, *q).transpose([axis for k in range(n_cores) for axis in (k, n_cores + k)])
    cores = []
    for k in range(n_cores - 1, 0, -1):
        left, values, right = np.linalg.svd(rest.reshape(-1, p[k] * q[k] * r[k + 1]), full_matrices=False)
        cores.insert(0, right[: r[k]].reshape(r[k], p[k], q[k], r[k + 1]).transpose(1, 0, 2, 3))
        rest = left[:, : r[k]] * values[: r[k]]
    rebuilt = contract([rest.reshape(p[0], 1, q[0], r[1]), *cores])[: table.shape[0], : table.shape[1]]
    return np.linalg.norm(rebuilt - table) / np.linalg.norm(table.astype(np.float64))
