"""Runs whole processes, and measures their time and memory from outside."""

import mmap
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

Word = str | int | Path


class BenchError(Exception):
    """A case could not be measured."""


@dataclass(frozen=True)
class Command:
    words: Sequence[Word]
    output: Path
    """The file or folder that the command creates."""
    ranks: int | None = None
    """None for a program that does not start under mpirun."""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: list[int]
    """The peak resident size of each rank, in rank order."""
    anonymous_bytes: list[int]
    """The same without mapped files, which are the page cache's and not the program's."""
    output_bytes: int


def capture(*words: Word) -> str:
    """Runs a command to its end and returns its stdout."""
    argv = [str(word) for word in words]
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BenchError(f"cannot run {argv[0]}: {error.strerror}") from error
    if done.returncode != 0:
        raise BenchError(f"{shlex.join(argv)}\nended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def files_in(path: Path) -> list[Path]:
    return [file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_in(path))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def warm_free_memory(n_bytes: int) -> None:
    """A virtual machine hands free pages back to its host, and the next run to need them may take twice as
    long. Pages that were just in use are the first to be reused."""
    with mmap.mmap(-1, n_bytes, flags=mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, n_bytes, mmap.PAGESIZE)))


def measure(command: Command, peak_memory_program: Path) -> Run:
    """Times one run, launcher included. The output is left in place."""
    launcher: list[Word] = ["mpirun", "-n", command.ranks] if command.ranks else []
    with tempfile.TemporaryDirectory() as peaks:
        started = time.perf_counter()
        capture(*launcher, peak_memory_program, peaks, *command.words)
        seconds = time.perf_counter() - started
        by_rank = sorted(Path(peaks).iterdir(), key=lambda file: int(file.name))
        sizes = [file.read_text().split() for file in by_rank]
    if len(sizes) != (command.ranks or 1):
        raise BenchError(f"{len(sizes)} of {command.ranks} ranks reported; all must run on this host")
    if not command.output.exists():
        raise BenchError(f"{command.words[0]} did not write {command.output}")
    peak_bytes, anonymous_bytes = ([int(text) for text in column] for column in zip(*sizes, strict=True))
    return Run(seconds, peak_bytes, anonymous_bytes, size_of(command.output))
