"""tensorly_tt.py INPUT OUTPUT SVD RANK P0 P1 P2: tensorly's decomposition of a table with 64 columns.

OUTPUT gets the seconds that the decomposition alone took.
"""

import sys
import time
from pathlib import Path

from safetensors.numpy import load_file
from tensorly.decomposition import tensor_train_matrix


def main() -> None:
    source, output, svd, rank, *p = sys.argv[1:]
    (table,) = load_file(source).values()
    started = time.perf_counter()
    tensor_train_matrix(table.reshape(*map(int, p), 4, 4, 4), [1, int(rank), int(rank), 1], svd=svd)
    Path(output).write_text(str(time.perf_counter() - started))


if __name__ == "__main__":
    main()
