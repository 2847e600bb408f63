"""Runs groups of benchmark cases. Markdown goes to stdout, progress to stderr."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.context import TARGET_PARAMS, Context
from bench.groups import GROUPS
from bench.hardware import describe_hardware, file_system
from bench.process import BenchError
from bench.report import Skipped, Table, count, progress


def parse_count(text: str) -> int:
    factors = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
    suffix = text[-1:].upper()
    try:
        value = round(float(text[:-1]) * factors[suffix]) if suffix in factors else int(text)
    except (ValueError, OverflowError):
        value = 0
    if value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 5, 50M or 1.1B")
    return value


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:16}{group.__doc__}" for name, group in GROUPS.items())
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh",
        description=__doc__,
        epilog=f"groups:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help="which groups to run (all)")
    add("--params", type=parse_count, default=TARGET_PARAMS, help="size of the checkpoint (1.1B)")
    add("--repeats", type=parse_count, default=5, help="timed runs of each command (5)")
    add("--ranks", type=parse_count, default=2, help="ranks for qdist, and threads for its peers (2)")
    add("--work-dir", type=Path, default=Path("/dev/shm"), help="where timed runs keep files (/dev/shm)")
    add("--disk-dir", type=Path, help="where the largest files go (the build folder)")
    add("--llama-quantize", default="llama-quantize", metavar="PATH", help="llama.cpp's program (from PATH)")
    add("--marian-conv", default="", metavar="PATH", help="the Bergamot fork's own converter, for marian")
    add("--llm-compressor", metavar="PATH", help="a Python that has llmcompressor, for compressed and gptq")
    add(
        "--model",
        type=Path,
        metavar="PATH",
        help="a Hugging Face folder of trained weights, for peers, storage, tt, gguf, compressed, "
        "compressed_fp4 and the groups that take --text",
    )
    add(
        "--text",
        type=Path,
        metavar="PATH",
        help="prose to calibrate and evaluate on, for gguf_low_bit, calibration, compensation and gptq",
    )
    add("--tokens", type=parse_count, default=16384, help="how many the last three calibrate on (16384)")
    add(
        "--evaluation-tokens",
        type=parse_count,
        default=4096,
        metavar="TOKENS",
        help="how many of prose, and of code, compensation and gptq evaluate on (4096)",
    )
    add("--deepspeed", metavar="PATH", help="a Python that has deepspeed, for zero")
    add("--word-vectors", type=Path, metavar="PATH", help="a table in a .npy file, for tt_quality")
    add("--plot", type=Path, metavar="PATH", help="where tt_quality draws error against size (.svg or .png)")
    add("--earlier-build", type=Path, metavar="PATH", help="another version's build folder, for scaling")
    add("--build-dir", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for name in arguments.groups:
        if name not in GROUPS:
            parser.error(f"no group {name!r}; choose from {', '.join(GROUPS)}")
    for folder in (arguments.work_dir, arguments.disk_dir, arguments.model, arguments.earlier_build):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return arguments


def print_setting(context: Context) -> None:
    table = Table("Setting", ["What", "Value"])
    table.rows += [
        *describe_hardware(context),
        ["Files", f"in {file_system(context.work_dir)}"],
        ["Checkpoint", f"{count(context.params)} BF16 parameters from `qdist synth`"],
        ["Trained model", str(context.model or "none")],
        ["Parallelism", f"{context.ranks} ranks against {context.ranks} threads"],
        ["Timing", f"whole processes; median (least to most) of {context.repeats} interleaved repeats"],
    ]
    if context.params != TARGET_PARAMS:
        table.note = f"The targets are set for {count(TARGET_PARAMS)} parameters; here they are only a guide."
    print(table.markdown(), flush=True)


def run_groups(context: Context, names: list[str]) -> bool:
    """Returns whether no group failed. A missed target is a result, not a failure."""
    succeeded = True
    for name in names:
        progress(f"[{name}]")
        try:
            for table in GROUPS[name](context):
                print(table.markdown(), flush=True)
        except Skipped as reason:
            print(f"The rest of `{name}` was skipped: {reason}.\n", flush=True)
        except BenchError as error:
            print(f"The group `{name}` FAILED.\n", flush=True)
            progress(str(error))
            succeeded = False
    return succeeded


def main() -> int:
    arguments = parse_arguments()
    # Unwinding removes the gigabytes that would otherwise stay in tmpfs.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    # Without bytecode, a peer would compile torch at every start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(arguments.build_dir.resolve() / "bytecode"))
    with ExitStack() as stack:

        def scratch(parent: Path) -> Path:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="qdist-bench-", dir=parent))
            return Path(folder).resolve()

        context = Context(
            build_dir=arguments.build_dir.resolve(),
            earlier_build=arguments.earlier_build,
            work_dir=scratch(arguments.work_dir),
            disk_dir=scratch(arguments.disk_dir or arguments.build_dir),
            params=arguments.params,
            repeats=arguments.repeats,
            ranks=arguments.ranks,
            llama_quantize=shutil.which(arguments.llama_quantize),
            marian_conv=shutil.which(arguments.marian_conv),
            llm_compressor=arguments.llm_compressor,
            model=arguments.model,
            text=arguments.text,
            tokens=arguments.tokens,
            evaluation_tokens=arguments.evaluation_tokens,
            deepspeed=arguments.deepspeed,
            word_vectors=arguments.word_vectors,
            plot=arguments.plot,
        )
        print_setting(context)
        return 0 if run_groups(context, arguments.groups or list(GROUPS)) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
