"""numpy_lookup.py CORES IDS BATCH ROWS: rows of a three-core tensor train in NumPy, BATCH at a time.

CORES is an .npz of arrays [p][r][q * r']. The rest is as for lookup.c, but that the warm-up is one batch.
"""

import sys
import time

import numpy as np
from numpy.typing import NDArray


def look_up(cores: list[NDArray[np.float32]], ids: NDArray[np.int64]) -> NDArray[np.float32]:
    digits = np.unravel_index(ids, [len(core) for core in cores])
    product: NDArray[np.float32] = cores[0][digits[0]]
    for core, digit in zip(cores[1:], digits[1:], strict=True):
        product = product.reshape(len(ids), -1, core.shape[1]) @ core[digit]
    return product.reshape(len(ids), -1)


def main() -> None:
    cores_path, ids_path, batch, output = sys.argv[1:]
    cores = list(np.load(cores_path).values())
    timed = np.fromfile(ids_path, np.int64).reshape(2, -1, int(batch))[1]
    rows = look_up(cores, timed[0])
    started = time.process_time()
    for ids in timed:
        rows = look_up(cores, ids)
    print((time.process_time() - started) / timed.size, 0)
    rows.tofile(output)


if __name__ == "__main__":
    main()
