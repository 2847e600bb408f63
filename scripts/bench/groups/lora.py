"""Merging a LoRA into the checkpoint, against PEFT and against a plain copy."""

import json
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from bench.context import Context
from bench.process import Command
from bench.report import (
    MIB,
    Table,
    compared_memory,
    mebibytes,
    peak_bytes,
    progress,
    seconds,
    time_ratio,
    verdict,
)
from bench.tensor_files import gaussian_bf16, header, map_tensors

RANK, TARGET_SPEEDUP, MOST_BYTES = 16, 8, 96 * MIB


def write_adapter(folder: Path, checkpoint: Path) -> None:
    shapes: dict[str, tuple[int, ...]] = {}
    targets = set()
    for name, weight in map_tensors(checkpoint).items():
        if name.endswith("_proj.weight"):
            module = name.removesuffix(".weight")
            targets.add(module.rpartition(".")[2])
            shapes[f"base_model.model.{module}.lora_A.weight"] = (RANK, weight.shape[1])
            shapes[f"base_model.model.{module}.lora_B.weight"] = (weight.shape[0], RANK)
    folder.mkdir()
    values = b"".join(gaussian_bf16(shape).tobytes() for shape in shapes.values())
    (folder / "adapter_model.safetensors").write_bytes(header(shapes) + values)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def fastest_peft(context: Context, adapter: Path, output: Path) -> Command:
    """Which type is faster for the factors depends on the CPU."""
    script = Path(__file__).parents[1] / "peers" / "peft_merge.py"
    words = [sys.executable, str(script), str(context.checkpoint.parent), str(adapter), str(output)]
    commands = [Command([*words, context.ranks, is_f32], output) for is_f32 in (0, 1)]
    # A first start reads libraries from disk and compiles Python modules, which would flatter qdist.
    context.run_and_discard(commands[1])
    return min(commands, key=lambda command: context.run_and_discard(command).seconds)


def run(context: Context) -> Iterator[Table]:
    """a LoRA on every linear layer, against PEFT's load, merge and save"""
    table = Table(
        "Merging a LoRA",
        ["Target", "Measured", "Result", "qdist", "PEFT", "A copy by qdist", "Memory, qdist / PEFT"],
        note=f"The adapter has rank {RANK} on every linear layer but the head. PEFT {version('peft')} has a "
        "thread for each rank, and multiplies in the faster of F32 and BF16. Its time includes its imports.",
    )
    base = context.checkpoint.parent
    with context.scratch(2 * context.checkpoint.stat().st_size) as folder:
        progress("merging an adapter")
        adapter, output = folder / "adapter", folder / "merged"
        write_adapter(adapter, context.checkpoint)
        theirs = fastest_peft(context, adapter, output)
        copy = context.qdist("convert", base, output, "--to", "hf")
        ours = context.qdist("convert", base, output, "--to", "hf", "--lora", adapter)
        their_runs, our_runs, copies = context.interleave(theirs, ours, copy)
    speedup, memory = time_ratio(their_runs, our_runs), peak_bytes(our_runs)
    table.add(
        f"{TARGET_SPEEDUP}x faster, in {mebibytes(MOST_BYTES)}",
        speedup.text("x"),
        verdict(speedup.median >= TARGET_SPEEDUP and memory <= MOST_BYTES),
        seconds(our_runs),
        seconds(their_runs),
        seconds(copies),
        compared_memory(our_runs, their_runs),
    )
    yield table
