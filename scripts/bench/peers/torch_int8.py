"""torch_int8.py INPUT OUTPUT THREADS ROWS: int8 with a scale a row, in blocks that stay in cache."""

import sys

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def quantize(weight: torch.Tensor, n_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), 1)
    for rows, own_codes, scale in zip(*(t.split(n_rows) for t in (weight, codes, scales)), strict=True):
        values = rows.to(torch.float32, copy=True)
        scale.copy_(values.abs().amax(dim=1, keepdim=True).div_(127).clamp_(min=1e-30))
        own_codes.copy_(values.mul_(1 / scale).round_())
    return codes, scales


def main() -> None:
    source, output, threads, n_rows = sys.argv[1:]
    torch.set_num_threads(int(threads))
    tensors = {}
    with safe_open(source, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118 (the file is not a dict)
            weight = file.get_tensor(name)
            if weight.ndim < 2:
                tensors[name] = weight
                continue
            tensors[name], tensors[f"{name}_scale"] = quantize(weight, int(n_rows))
    save_file(tensors, output)


if __name__ == "__main__":
    main()
