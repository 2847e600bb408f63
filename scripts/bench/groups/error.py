"""Each scheme's error on Gaussian weights, computed by numpy from the restored values."""

import json
from collections.abc import Iterator

import numpy as np
from safetensors.numpy import load_file

from bench.context import Context
from bench.process import capture, remove
from bench.report import Table, progress, verdict
from bench.tensor_files import from_bf16, gaussian_bf16, write_copies

TARGETS = {
    "int8": 0.0095,
    "int8:group=32": None,
    "fp8": 0.028,
    "fp8:block=128": None,
    "int4": 0.102,
    "int4:asym": None,
    "int4:group=32": None,
}
# With a scale a row, the error grows with the row's length. This is the width of a 7B model.
SHAPE = (2048, 4096)
NAME = "layer.weight"


def run(context: Context) -> Iterator[Table]:
    """each scheme's relative error on Gaussian weights"""
    table = Table(
        "Error on Gaussian weights",
        ["Scheme", "Target", "Measured", "Result", "As qdist reports it", "Bits a weight"],
        note=f"The Frobenius norm of the difference over the source's, for a BF16 matrix of {SHAPE[0]} by "
        f"{SHAPE[1]} from numpy's generator, restored to F32.",
    )
    bits = gaussian_bf16(SHAPE)
    weights = from_bf16(bits).astype(np.float64)
    with context.scratch(4 * bits.nbytes) as folder:
        source, archive, restored = folder / "in.safetensors", folder / "model.qd", folder / "out.safetensors"
        write_copies(source, [NAME], bits)
        for scheme, target in TARGETS.items():
            progress(scheme)
            context.run(context.qdist("convert", source, archive, "--scheme", scheme))
            context.run(context.qdist("restore", archive, restored, "--dtype", "f32"))
            error = float(np.linalg.norm(load_file(restored)[NAME] - weights) / np.linalg.norm(weights))
            (stored,) = json.loads(capture(context.qdist_program, "inspect", archive, "--json"))["tensors"]
            table.add(
                f"`{scheme}`",
                f"{target:g}" if target else "",
                f"{error:.5f}",
                verdict(error <= target) if target else "",
                f"{stored['rel_error']:.5f}",
                f"{8 * stored['bytes'] / bits.size:.2f}",
            )
            remove(archive)
            remove(restored)
    yield table
