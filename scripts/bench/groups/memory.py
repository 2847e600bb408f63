"""A rank's peak memory, which must not depend on the size of the checkpoint or of a tensor."""

from collections.abc import Iterator

from bench.context import Context
from bench.process import Run, remove
from bench.report import MIB, Skipped, Table, mebibytes, progress, size, verdict
from bench.tensor_files import BF16_BYTES, Shapes, data_bytes, map_tensors, write_sparse

TARGET_BYTES = 96 * MIB
HUGE_TENSOR_BYTES = 5 * 10**9
HUGE_TENSOR_COLUMNS = 8192


def add_row(table: Table, work: str, run: Run) -> None:
    peak = max(run.peak_bytes)
    table.add(work, mebibytes(TARGET_BYTES), mebibytes(peak), verdict(peak <= TARGET_BYTES))


def measure_checkpoint(context: Context, table: Table) -> None:
    source = context.checkpoint
    source_bytes = source.stat().st_size
    with context.scratch(2 * source_bytes) as folder:
        archive = folder / "model.qd"
        for scheme in ("none", "int8", "int4", "fp8"):
            progress(scheme)
            convert = context.qdist("convert", source, archive, "--scheme", scheme)
            add_row(table, f"convert `{scheme}`, {size(source_bytes)}", context.run(convert))
            restore = context.qdist("restore", archive, folder / "restored.safetensors")
            add_row(table, f"restore `{scheme}`, {size(source_bytes)}", context.run_and_discard(restore))
            remove(archive)


def measure_sparse(context: Context, table: Table, what: str, shapes: Shapes) -> None:
    work = f"convert `int8`, {what}, {size(data_bytes(shapes))}"
    progress(work)
    try:
        # The output is real, and a little over half as large as the input.
        with context.scratch(data_bytes(shapes) * 6 // 10, on_disk=True) as folder:
            source = folder / "sparse.safetensors"
            write_sparse(source, shapes)
            convert = context.qdist("convert", source, folder / "model.qd", "--scheme", "int8")
            add_row(table, work, context.run(convert))
    except Skipped as reason:
        table.add(work, mebibytes(TARGET_BYTES), "", f"skipped: {reason}")


def run(context: Context) -> Iterator[Table]:
    """a rank's peak memory, also at ten times the size and for one huge tensor"""
    table = Table(
        "Peak memory of a rank",
        ["Work", "Target", "Measured", "Result"],
        note="The largest resident size of any rank, as the kernel reports it to the rank's parent. The last "
        "two inputs are sparse files of zeros, on disk.",
    )
    measure_checkpoint(context, table)

    tensors = map_tensors(context.checkpoint)
    tenfold = {f"copy{i}.{name}": tensor.shape for i in range(10) for name, tensor in tensors.items()}
    measure_sparse(context, table, "ten times the checkpoint", tenfold)

    n_rows = 1 + context.scaled(HUGE_TENSOR_BYTES) // (BF16_BYTES * HUGE_TENSOR_COLUMNS)
    measure_sparse(context, table, "a single tensor", {"embedding.weight": (n_rows, HUGE_TENSOR_COLUMNS)})
    yield table
