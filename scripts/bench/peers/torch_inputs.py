"""torch_inputs.py LAYOUT INPUT OUTPUT [one-tensor]: torch saves a safetensors file's weights in a layout.

LAYOUT is `zip`, `transposed`, `rows` or `columns`. The last two are DCPs of DTensors, cut on that axis."""

import math
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint
import torch.distributed.tensor
from safetensors.torch import load_file

WRITER_RANKS = 4
ONE_TENSOR_COLUMNS = 8192


def load(source: str, as_one_tensor: bool) -> dict[str, torch.Tensor]:
    """Both forms map the file, so the writer's ranks share one copy."""
    if not as_one_tensor:
        return dict(load_file(source))
    shape = (Path(source).stat().st_size // (2 * ONE_TENSOR_COLUMNS), ONE_TENSOR_COLUMNS)
    # The header is taken for weights too, which a lossless conversion does not mind.
    return {"weight": torch.from_file(source, size=math.prod(shape), dtype=torch.bfloat16).view(shape)}


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    """The same shape and storage, with the first axis varying fastest."""
    return tensor.view(tensor.shape[::-1]).t()


def save_shards(rank: int, axis: int, source: str, as_one_tensor: bool, output: str, meeting: str) -> None:
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=WRITER_RANKS)
    mesh = torch.distributed.init_device_mesh("cpu", (WRITER_RANKS,))
    state = {}
    for name, tensor in load(source, as_one_tensor).items():
        own_axis = min(axis, tensor.ndim - 1)
        state[name] = torch.distributed.tensor.DTensor.from_local(
            tensor.chunk(WRITER_RANKS, own_axis)[rank].clone(memory_format=torch.contiguous_format),
            mesh,
            [torch.distributed.tensor.Shard(own_axis)],
            shape=tensor.shape,
            stride=tensor.stride(),
        )
    torch.distributed.checkpoint.save(state, checkpoint_id=output)
    torch.distributed.destroy_process_group()


def main() -> None:
    layout, source, output, *as_one_tensor = sys.argv[1:]
    if layout in ("zip", "transposed"):
        tensors = load(source, bool(as_one_tensor))
        if layout == "transposed":
            tensors = {name: transposed(tensor) for name, tensor in tensors.items()}
        torch.save(tensors, output)
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments = (
            ["rows", "columns"].index(layout),
            source,
            bool(as_one_tensor),
            output,
            f"{folder}/ranks",
        )
        torch.multiprocessing.start_processes(save_shards, arguments, WRITER_RANKS, start_method="fork")


if __name__ == "__main__":
    main()
