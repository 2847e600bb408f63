"""torch_migration.py JOB INPUT OUTPUT THREADS: the usual ways to get weights out of a checkpoint."""

import sys

import torch
from safetensors.torch import save_file


def main() -> None:
    job, source, output, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    if job == "save_file":
        save_file(torch.load(source), output)
    else:
        # Imported here, so that the other job does not pay for it.
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        dcp_to_torch_save(source, output)


if __name__ == "__main__":
    main()
