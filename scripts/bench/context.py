"""What every group gets: the settings, the shared checkpoint and the ways to run a command."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from bench.process import Command, Run, Word, measure, remove, size_of, warm_free_memory
from bench.report import Skipped, count, progress, size

TARGET_PARAMS = 1_100_000_000

Result = TypeVar("Result")


@dataclass
class Context:
    build_dir: Path
    earlier_build: Path | None
    work_dir: Path
    disk_dir: Path
    params: int
    repeats: int
    ranks: int
    llama_quantize: str | None
    marian_conv: str | None
    llm_compressor: str | None
    model: Path | None
    text: Path | None
    tokens: int
    evaluation_tokens: int
    deepspeed: str | None
    word_vectors: Path | None
    plot: Path | None

    @property
    def qdist_program(self) -> Path:
        return self.build_dir / "qdist"

    def helper_program(self, name: str) -> Path:
        return self.build_dir / "scripts" / "bench" / name

    def llama(self, name: str) -> Path:
        """One of llama.cpp's programs, which lie side by side."""
        if not self.llama_quantize:
            raise Skipped("llama-quantize was not found; put it on PATH or give --llama-quantize")
        return Path(self.llama_quantize).with_name(f"llama-{name}")

    def require_text(self) -> Path:
        if not self.text:
            raise Skipped("it needs --text, a file of at least 200 kB such as WikiText-2's validation split")
        return self.text

    def scaled(self, quantity: int) -> int:
        """Shrinks or grows a case's size along with --params."""
        return quantity * self.params // TARGET_PARAMS

    @cached_property
    def checkpoint(self) -> Path:
        """One safetensors file of synthetic weights, with its config.json beside it."""
        require_space(self.work_dir, 2 * self.params)
        progress("making the checkpoint")
        folder = self.work_dir / "checkpoint"
        options: list[Word] = ["--params", self.params, "--shard-size", "100TB"]
        self.run(Command([self.qdist_program, "synth", folder, *options], folder, self.ranks))
        return folder / "model.safetensors"

    @cached_property
    def model_folder(self) -> Path:
        """--model's weights, or else the checkpoint: one model.safetensors under the work folder."""
        if not self.model:
            return self.checkpoint.parent
        require_space(self.work_dir, size_of(self.model))
        folder = self.work_dir / "model"
        self.run(self.qdist("convert", self.model, folder, "--to", "hf", "--shard-size", "100TB"))
        return folder

    @property
    def model_name(self) -> str:
        return self.model.name if self.model else f"{count(self.params)} synthetic parameters"

    @contextmanager
    def scratch(self, needed_bytes: int, *, on_disk: bool = False) -> Iterator[Path]:
        """A folder for one case's files, removed afterwards."""
        parent = self.disk_dir if on_disk else self.work_dir
        require_space(parent, needed_bytes)
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            yield Path(folder)

    def qdist(self, verb: str, source: Path, output: Path, *options: Word) -> Command:
        return Command([self.qdist_program, verb, source, output, *options], output, self.ranks)

    def run(self, command: Command) -> Run:
        """Runs once and keeps the output."""
        return measure(command, self.helper_program("peak_memory"))

    def run_and_discard(self, command: Command) -> Run:
        """Freeing an old output takes time too, so it is done here, off the clock."""
        run = self.run(command)
        remove(command.output)
        return run

    def warm(self, bytes_a_parameter: int = 3) -> None:
        """Readies memory, by default more than a copy of the checkpoint takes."""
        warm_free_memory(bytes_a_parameter * self.params)

    def warm_for_model(self, n_copies: int) -> None:
        warm_free_memory(n_copies * size_of(self.model_folder) * 11 // 10)

    def take_turns(self, *cases: Callable[[], Result]) -> list[list[Result]]:
        """Returns each case's results. The order flips each round, so that neither a drift in the machine's
        speed nor going first favours one of them."""
        results: list[list[Result]] = [[] for _ in cases]
        turns = list(zip(cases, results, strict=True))
        for _ in range(self.repeats):
            for case, own_results in turns:
                own_results.append(case())
            turns.reverse()
        return results

    def interleave(
        self,
        *commands: Command,
        bytes_a_parameter: int = 3,
        keeps_outputs: bool = False,
        prepare: Callable[[], None] | None = None,
    ) -> list[list[Run]]:
        """The commands take turns. Before each run memory is warmed, by `prepare` if that is given."""
        warm = prepare or partial(self.warm, bytes_a_parameter)

        def run_once(command: Command) -> Run:
            if keeps_outputs:
                remove(command.output)
            warm()
            return self.run(command) if keeps_outputs else self.run_and_discard(command)

        return self.take_turns(*(partial(run_once, command) for command in commands))


def require_space(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < needed_bytes:
        raise Skipped(
            f"it needs {size(needed_bytes)} in {folder.parent}, which has {size(free_bytes)} free; "
            "see --work-dir, --disk-dir and --params"
        )
