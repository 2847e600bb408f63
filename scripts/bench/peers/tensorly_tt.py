"""tensorly_tt.py INPUT OUTPUT SCHEME SETTING...: tensorly's decomposition, in the shape of a scheme of qdist.

A setting is BACKEND:SVD[:N_ITER]. OUTPUT gets each one's error, and the seconds of the decomposition alone.
"""

import json
import math
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import tensorly
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tensorly.decomposition import tensor_train_matrix
from tensorly.tenalg.svd import randomized_svd


def relative_error(table: NDArray[np.float32], cores: list[NDArray[np.float32]]) -> float:
    """Of a table with an axis for each of the three factors of its rows, and then of its columns."""
    first, middle, last = cores
    error = total = 0.0
    for rows, matrix in zip(table, first[0], strict=True):
        decoded = np.einsum("ja,axkb,byl->xyjkl", matrix, middle, last[..., 0], optimize=True)
        error += float(np.square(decoded - rows).sum())
        total += float(np.square(rows).sum())
    return math.sqrt(error / total)


def decompose(table: NDArray[np.float32], ranks: list[int], setting: str) -> dict[str, float]:
    backend, name, *n_iter = setting.split(":")
    tensorly.set_backend(backend)
    svd = partial(randomized_svd, n_iter=int(n_iter[0])) if n_iter else name
    tensor = tensorly.tensor(table)
    # A backend's first call starts its threads and loads its libraries.
    tensor_train_matrix(tensor[:4, :4, :4], [1, 2, 2, 1], svd=svd, random_state=0)
    started = time.perf_counter()
    train = tensor_train_matrix(tensor, [1, *ranks, 1], svd=svd, random_state=0)
    seconds = time.perf_counter() - started
    cores = [tensorly.to_numpy(core) for core in train.factors]
    return {"seconds": seconds, "error": relative_error(table, cores)}


def main() -> None:
    source, output, scheme, *settings = sys.argv[1:]
    options = dict(option.split("=") for option in scheme.split(":")[1:])
    p, q, ranks = ([int(number) for number in options[key].split("x")] for key in ("p", "q", "rank"))
    (table,) = load_file(source).values()
    table = np.pad(table, [(0, math.prod(p) - table.shape[0]), (0, math.prod(q) - table.shape[1])])
    results = {setting: decompose(table.reshape(*p, *q), ranks, setting) for setting in settings}
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
