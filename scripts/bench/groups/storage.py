"""Conversions from and to a disk with a cold cache, against the longer of a copy and the encoding alone."""

import os
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench.context import Context
from bench.hardware import file_system
from bench.page_cache import cached_share, evict
from bench.process import BenchError, Command, Run, Word, remove, size_of
from bench.report import MIB, Spread, Table, progress, seconds, size, verdict

TARGET = 1.2
OUTPUT_NAMES = {"q4_k_m": "model.gguf", "int8": "model.qd"}
DELAYS_MICROSECONDS = {"disk": 0, "disk + 2 ms": 2000}
BLOCK_BYTES = 16 * MIB


@dataclass(frozen=True)
class ColdRun:
    run: Run
    cached_input: float
    cached_output: float


@dataclass(frozen=True)
class Disk:
    context: Context
    model: Path
    delay_microseconds: int

    @property
    def weights(self) -> Path:
        return self.model / "model.safetensors"

    def slowed(self, command: Command) -> Command:
        if not self.delay_microseconds:
            return command
        variables = [
            f"LD_PRELOAD={self.context.helper_program('libslow_calls.so')}",
            f"SLOW_FOLDER={self.model.parent}",
            f"SLOW_MICROSECONDS={self.delay_microseconds}",
        ]
        return replace(command, words=["env", *variables, *command.words])

    def check_delay(self) -> None:
        """The loader only warns of a library that it cannot preload."""
        output, n_blocks = self.model.with_name("check"), 25
        words: list[Word] = ["dd", f"if={self.weights}", f"of={output}", f"count={n_blocks}"]
        run = self.context.run_and_discard(self.slowed(Command(words, output)))
        if run.seconds < 2 * n_blocks * self.delay_microseconds / 1e6:
            raise BenchError("calls were not delayed; build the target slow_calls")

    def run(self, command: Command) -> ColdRun:
        evict(self.model)
        self.context.warm_for_model(2)
        run = self.context.run(self.slowed(command))
        cold = ColdRun(run, cached_share(self.model), cached_share(command.output))
        remove(command.output)
        # The file system frees the blocks now, and not during the next run.
        folder = os.open(self.model.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
        return cold

    def copies(self, n_bytes: int) -> dict[str, Command]:
        """Ways to read all the weights, and to write and sync so many bytes."""
        context, output = self.context, self.model.with_name("copy")
        ways = {
            "`dd`": parallel_dd(self.weights, output, n_bytes, n_writers=1, is_direct=False),
            "direct `dd`": parallel_dd(self.weights, output, n_bytes, context.ranks, is_direct=True),
        }
        if n_bytes == size_of(self.weights):
            # cp has the kernel copy, in a call or two. On XFS or Btrfs it may share the blocks instead.
            script = 'cp "$1" "$2" && sync "$2"'
            return ways | {"`cp`": Command(["sh", "-c", script, "sh", self.weights, output], output)}
        floor: list[Word] = [context.helper_program("floor"), self.weights, output, n_bytes, BLOCK_BYTES]
        return ways | {"the floor": Command(floor, output, context.ranks)}

    def fastest_copy(self, n_bytes: int) -> str:
        trials = {way: self.run(command).run.seconds for way, command in self.copies(n_bytes).items()}
        progress(f"writing {size(n_bytes)}: " + ", ".join(f"{way} {s:.2f} s" for way, s in trials.items()))
        return min(trials, key=trials.__getitem__)


def parallel_dd(source: Path, output: Path, n_bytes: int, n_writers: int, *, is_direct: bool) -> Command:
    """Writers share the source's first bytes, while one more dd reads the rest."""
    direct = ",direct" if is_direct else ""
    read = ["dd", f"if={source}", f"bs={BLOCK_BYTES}", f"iflag=skip_bytes,count_bytes{direct}"]
    write = [f"of={output}", f"oflag=seek_bytes{direct}", "conv=notrunc,fsync"]
    # Direct I/O takes only aligned ranges, except at the end of the file.
    source_bytes = size_of(source)
    share_bytes = -(-n_bytes // (n_writers * MIB)) * MIB
    starts = range(0, n_bytes, share_bytes)
    jobs = [[*read, *write, f"skip={start}", f"seek={start}", f"count={share_bytes}"] for start in starts]
    if (rest := starts[-1] + share_bytes) < source_bytes:
        jobs.append([*read, "of=/dev/null", f"skip={rest}"])
    # Writes that extend a file wait for each other.
    lines = ["set -e", shlex.join(["fallocate", "-l", str(n_bytes), str(output)])]
    lines += [f"{shlex.join(job)} & job{i}=$!" for i, job in enumerate(jobs)]
    lines += [f"wait $job{i}" for i in range(len(jobs))]
    return Command(["sh", "-c", "\n".join(lines)], output)


def convert(context: Context, model: Path, folder: Path, scheme: str) -> Command:
    return context.qdist("convert", model, folder / OUTPUT_NAMES[scheme], "--scheme", scheme)


def encode_alone(context: Context) -> dict[str, list[Run]]:
    progress("the encoding alone")
    model = context.model_folder
    with context.scratch(size_of(model)) as folder:
        commands = [convert(context, model, folder, scheme) for scheme in OUTPUT_NAMES]
        runs = context.interleave(*commands, prepare=partial(context.warm_for_model, 1))
    return dict(zip(OUTPUT_NAMES, runs, strict=True))


def judge(ours: list[Run], copies: list[Run], alone: list[Run]) -> str:
    encoding = Spread.of(run.seconds for run in alone).median
    pairs = zip(ours, copies, strict=True)
    ratio = Spread.of(own.seconds / max(copy.seconds, encoding) for own, copy in pairs)
    return f"{ratio.text('x')}, {verdict(ratio.median <= TARGET)}"


def race(disk: Disk, condition: str, alone: dict[str, list[Run]], ratios: Table, times: Table) -> None:
    context, input_bytes = disk.context, size_of(disk.weights)
    output_bytes = {scheme: runs[0].output_bytes for scheme, runs in alone.items()}
    whole_way, equal_way = disk.fastest_copy(input_bytes), disk.fastest_copy(max(output_bytes.values()))
    commands = [disk.copies(input_bytes)[whole_way]]
    for scheme, n_bytes in output_bytes.items():
        commands += [convert(context, disk.model, disk.model.parent, scheme), disk.copies(n_bytes)[equal_way]]
    cold = context.take_turns(*(partial(disk.run, command) for command in commands))
    whole, *others = ([each.run for each in runs] for runs in cold)
    for scheme, ours, equal, cached in zip(alone, others[::2], others[1::2], cold[1::2], strict=True):
        work = f"`{scheme}`, {condition}"
        ratios.add(
            work,
            judge(ours, whole, alone[scheme]),
            judge(ours, equal, alone[scheme]),
            f"{max(each.cached_input for each in cached):.0%} of {size(input_bytes)}",
            f"{max(each.cached_output for each in cached):.0%} of {size(output_bytes[scheme])}",
        )
        copies = f"{seconds(whole)}, {whole_way}", f"{seconds(equal)}, {equal_way}"
        times.add(work, seconds(ours), seconds(alone[scheme]), *copies)


def run(context: Context) -> Iterator[Table]:
    """on a disk with a cold cache, and with 2 ms added to every file call"""
    ratios = Table(
        "Cold storage",
        ["Work", "With a whole copy", "With an equal copy", "Input left cached", "Output left cached"],
        note=f"{context.model_name}, on {file_system(context.disk_dir)}. A ratio is qdist's time over the "
        f"longer of a copy and the encoding alone, and the target is {TARGET}x. A whole copy writes all of "
        "the input. An equal copy reads all of it and writes as many bytes as qdist, which is stricter.",
    )
    times = Table(
        "Cold storage: the times",
        ["Work", "qdist", "Encoding alone", "Whole copy", "Equal copy"],
        note="The input is evicted before each run, and every output is synced. The encoding alone is the "
        f"same conversion in {file_system(context.work_dir)}. Each copy is the fastest of three ways.",
    )
    alone = encode_alone(context)
    with context.scratch(2 * size_of(context.model_folder), on_disk=True) as folder:
        model = folder / "model"
        shutil.copytree(context.model_folder, model)
        for condition, delay_microseconds in DELAYS_MICROSECONDS.items():
            progress(condition)
            disk = Disk(context, model, delay_microseconds)
            disk.check_delay()
            race(disk, condition, alone, ratios, times)
    yield ratios
    yield times
