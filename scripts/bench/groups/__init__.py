"""The groups of cases. A new group is a module with a `run` function, and a row here."""

from collections.abc import Callable, Iterator

from bench.context import Context
from bench.groups import (
    average,
    calibration,
    compensation,
    compressed,
    error,
    families,
    floor,
    gguf_low_bit,
    gguf_quality,
    gguf_speed,
    gptq,
    lookup,
    lora,
    marian,
    megatron,
    memory,
    migration,
    peers,
    quality,
    scaling,
    tensors,
    tt,
    tt_quality,
    zero,
)
from bench.report import Table

# The docstring of each function is its line in --help.
GROUPS: dict[str, Callable[[Context], Iterator[Table]]] = {
    "floor": floor.run,
    "peers": peers.run,
    "memory": memory.run,
    "migration": migration.run,
    "zero": zero.run,
    "megatron": megatron.run,
    "lora": lora.run,
    "average": average.run,
    "tensors": tensors.run,
    "scaling": scaling.run,
    "tt": tt.run,
    "lookup": lookup.run,
    "marian": marian.run,
    "gguf": gguf_speed.run,
    "compressed": compressed.run,
    "compressed_fp4": compressed.run_fp4,
    "families": families.run,
    "error": error.run,
    "quality": quality.run,
    "gguf_quality": gguf_quality.run,
    "gguf_low_bit": gguf_low_bit.run,
    "calibration": calibration.run,
    "compensation": compensation.run,
    "gptq": gptq.run,
    "tt_quality": tt_quality.run,
}
