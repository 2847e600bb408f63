"""torch_int8.py INPUT OUTPUT THREADS: int8 with a scale a row, as a practitioner would write it."""

import sys

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def main() -> None:
    source, output, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    tensors = {}
    with safe_open(source, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118 (the file is not a dict)
            weight = file.get_tensor(name)
            if weight.ndim < 2:
                tensors[name] = weight
                continue
            values = weight.to(torch.float32, copy=True)
            scale = (weight.abs().amax(dim=1, keepdim=True).float() / 127).clamp_(min=1e-30)
            tensors[name] = values.div_(scale).round_().to(torch.int8)
            tensors[f"{name}_scale"] = scale
    save_file(tensors, output)


if __name__ == "__main__":
    main()
