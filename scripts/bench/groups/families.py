"""DeepSeek-V3 and gpt-oss from their released forms: planning at full size, and converting at a small one."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

from bench.context import TARGET_PARAMS, Context
from bench.process import Word, capture, size_of
from bench.released_models import DEEPSEEK_V3, GPT_OSS_120B, Config, write_folder
from bench.report import (
    MIB,
    Spread,
    Table,
    mebibytes,
    peak_bytes,
    progress,
    seconds,
    size,
    time_ratio,
    verdict,
)

MOST_SECONDS, MOST_PLAN_BYTES = 5, 256 * MIB
MOST_RATIO, MOST_BYTES = 1.5, 96 * MIB

OUTPUTS: dict[str, list[Word]] = {
    "GGUF, q4_k_m": ["--to", "gguf", "--scheme", "q4_k_m"],
    "GGUF, q8_0": ["--to", "gguf", "--scheme", "q8_0"],
    "compressed-tensors, int8": ["--to", "hf", "--scheme", "int8"],
}
RELEASED = {"DeepSeek-V3, FP8": DEEPSEEK_V3, "gpt-oss-120b, MXFP4": GPT_OSS_120B}

# Each has about 1.1B parameters, most of them in experts.
SMALL: dict[str, Config] = {
    "DeepSeek-V3, FP8": DEEPSEEK_V3
    | {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192, "moe_intermediate_size": 1024}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "n_routed_experts": 16, "n_group": 2}
    | {"topk_group": 1, "num_hidden_layers": 8, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0},
    "gpt-oss, MXFP4": GPT_OSS_120B | {"vocab_size": 32000, "num_hidden_layers": 2, "num_local_experts": 18},
}


def plan(context: Context, model: Path, options: list[Word]) -> tuple[float, int]:
    started = time.perf_counter()
    words = [context.qdist_program, "convert", model, model.with_name("out"), *options, "--dry-run", "--json"]
    report = capture("mpirun", "-n", context.ranks, *words)
    return time.perf_counter() - started, json.loads(report)["peak_memory_bytes"]


def plans(context: Context) -> Table:
    table = Table(
        "Planning the released models",
        ["Model", "Tensors", "Size", "Output", "Time", "Rank 0", "Result"],
        note="`--dry-run --json` of sparse files. "
        f"The target is {MOST_SECONDS} s, in {mebibytes(MOST_PLAN_BYTES)}.",
    )
    for name, config in RELEASED.items():
        progress(name)
        with context.scratch(200 * MIB) as folder:
            model = folder / "model"
            n_tensors = len(write_folder(model, config, is_sparse=True))
            for output, options in OUTPUTS.items():
                runs = [plan(context, model, options) for _ in range(context.repeats)]
                taken, memory = Spread.of(run[0] for run in runs), max(run[1] for run in runs)
                is_met = taken.median < MOST_SECONDS and memory <= MOST_PLAN_BYTES
                cells = [output, taken.text(" s"), mebibytes(memory), verdict(is_met)]
                table.add(name, f"{n_tensors:,}", size(size_of(model)), *cells)
    return table


def conversions(context: Context) -> Table:
    table = Table(
        "Converting them, against Llama",
        ["Model", "Output", "Time for the same bytes", "Result", "Its time", "Llama's", "Memory a rank"],
        note="Times are divided by the bytes read and written together, since a packed source is small. "
        f"The target is {MOST_RATIO}x, in {mebibytes(MOST_BYTES)}.",
    )
    llama = context.checkpoint.parent
    for name, config in SMALL.items():
        progress(name)
        n_layers = max(2, config["num_hidden_layers"] * context.params // TARGET_PARAMS)
        with context.scratch(4 * max(context.params, TARGET_PARAMS)) as folder:
            model = folder / "model"
            write_folder(model, config | {"num_hidden_layers": n_layers}, is_sparse=False)
            for output, options in OUTPUTS.items():
                commands = [
                    context.qdist("convert", path, folder / "out", *options) for path in (model, llama)
                ]
                own, llamas = context.interleave(*commands)
                share = (size_of(llama) + llamas[0].output_bytes) / (size_of(model) + own[0].output_bytes)
                ratio, memory = time_ratio(own, llamas, share), peak_bytes(own)
                result = verdict(ratio.median <= MOST_RATIO and memory <= MOST_BYTES)
                table.add(
                    name, output, ratio.text("x"), result, seconds(own), seconds(llamas), mebibytes(memory)
                )
    return table


def run(context: Context) -> Iterator[Table]:
    """DeepSeek-V3 and gpt-oss as released: planning, and time against Llama"""
    yield plans(context)
    yield conversions(context)
