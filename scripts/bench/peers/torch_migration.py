"""torch_migration.py INPUT OUTPUT THREADS load|map|dcp: the usual ways to get weights out of a checkpoint."""

import sys

import torch
from safetensors.torch import save_file


def main() -> None:
    source, output, threads, job = sys.argv[1:]
    torch.set_num_threads(int(threads))
    if job != "dcp":
        save_file(torch.load(source, mmap=job == "map"), output)
    else:
        # Imported here, so that the other jobs do not pay for it.
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        dcp_to_torch_save(source, output)


if __name__ == "__main__":
    main()
