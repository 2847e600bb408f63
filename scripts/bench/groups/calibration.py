"""qdist calibrate against llama-imatrix, on the same tokens and cores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bench.context import Context
from bench.groups.gguf_low_bit import MODEL
from bench.hub import download
from bench.peers.gguf_file import imatrix_differences
from bench.process import Command, Run, Word, remove, size_of
from bench.report import Table, anonymous_bytes, mebibytes, progress, seconds, time_ratio, verdict
from bench.texts import CALIBRATION_WINDOW, Sample, calibration_sample

LEAST_SPEEDUP = 1.2
MOST_MEMORY_SHARE = 0.25
MOST_DIFFERENCE = 0.01
LEAST_EFFICIENCY = 0.9
N_TRIAL_WINDOWS = 4


@dataclass(frozen=True)
class Setting:
    """Of llama-imatrix: the type of the file that it reads, and its options."""

    dtype: str
    options: str = ""


def llama_imatrix(context: Context, source: Path, sample: Sample, output: Path, *options: Word) -> Command:
    files: list[Word] = ["-m", source, "-f", sample.file, "-o", output]
    sizes: list[Word] = ["-c", CALIBRATION_WINDOW, "--chunks", len(sample.windows), "-t", context.ranks]
    return Command([context.llama("imatrix"), *files, *sizes, "--no-ppl", *options], output)


def qdist_calibrate(context: Context, model: Path, sample: Sample, output: Path, *options: Word) -> Command:
    text: list[Word] = ["--text", sample.file, "--context", CALIBRATION_WINDOW, "--tokens", sample.n_tokens]
    words: list[Word] = [context.qdist_program, "calibrate", model, *text, "--output", output, *options]
    return Command(words, output, context.ranks)


def peer(context: Context, setting: Setting, sample: Sample, folder: Path) -> Command:
    source = folder / f"{setting.dtype}.gguf"
    return llama_imatrix(context, source, sample, folder / "theirs.gguf", *setting.options.split())


def try_settings(context: Context, model: Path, sample: Sample, folder: Path) -> dict[Setting, Run]:
    """The fastest type is found first, and then each option stays if it helps. That type's file is left."""
    trials: dict[Setting, Run] = {}

    def fastest_with(setting: Setting) -> Setting:
        progress(f"llama-imatrix {setting.dtype} {setting.options}")
        context.warm(1)
        trials[setting] = context.run_and_discard(peer(context, setting, sample, folder))
        return min(trials, key=lambda tried: trials[tried].seconds)

    for dtype in ("bf16", "f16", "f32"):
        context.run(context.qdist("convert", model, folder / f"{dtype}.gguf", "--scheme", dtype))
        best = fastest_with(Setting(dtype))
        for slower in set(trials) - {best}:
            remove(folder / f"{slower.dtype}.gguf")
    for option in ("-fa off", f"-ub {N_TRIAL_WINDOWS * CALIBRATION_WINDOW}"):
        best = fastest_with(replace(best, options=f"{best.options} {option}".strip()))
    return trials


def speed_row(work: str, least_speedup: float, ours: list[Run], others: list[Run]) -> list[str]:
    speedup = time_ratio(others, ours)
    is_met = speedup.median >= least_speedup
    return [work, f"{least_speedup:g}x", speedup.text("x"), verdict(is_met), seconds(ours), seconds(others)]


def share_row(work: str, most: float, share: float) -> list[str]:
    return [work, f"{most:.0%}", f"{share:.2%}", verdict(share <= most)]


def run(context: Context) -> Iterator[Table]:
    """llama-imatrix at its fastest setting: time, memory and the sums; several ranks against one"""
    context.llama("imatrix")
    context.require_text()
    model = context.model or download(MODEL)
    with context.scratch(4 * size_of(model)) as folder:
        sample = calibration_sample(context, model, folder)
        start = replace(sample, windows=sample.windows[:N_TRIAL_WINDOWS])
        trials = try_settings(context, model, start, folder)
        table = Table("Settings of llama-imatrix", ["File", "Options", "Time", "Memory"])
        table.note = f"One run each, on {start}. The fastest is used below."
        for setting, trial in trials.items():
            cells = f"{trial.seconds:.1f} s", mebibytes(anonymous_bytes([trial]))
            table.add(setting.dtype, setting.options, *cells)
        yield table

        progress("the whole text")
        theirs = peer(context, min(trials, key=lambda tried: trials[tried].seconds), sample, folder)
        ours = qdist_calibrate(context, model, sample, folder / "ours.gguf")
        alone = replace(qdist_calibrate(context, model, sample, folder / "alone.gguf"), ranks=1)
        their_runs, our_runs, lone_runs = context.interleave(
            theirs, ours, alone, bytes_a_parameter=1, keeps_outputs=True
        )
        of_tensor, of_column = imatrix_differences(ours.output, theirs.output)

    our_bytes, their_bytes = anonymous_bytes(our_runs), anonymous_bytes(their_runs)
    table = Table(
        "Calibration",
        ["What", "Target", "Measured", "Result", "qdist", "Peer"],
        note=f"On {sample}. qdist reads the folder, and llama-imatrix a GGUF file that is made off the "
        "clock. A tensor's difference is the norm of the difference over that of llama-imatrix's sums.",
    )
    table.add(*speed_row("Faster than llama-imatrix", LEAST_SPEEDUP, our_runs, their_runs))
    memory = share_row("Anonymous memory, summed over ranks", MOST_MEMORY_SHARE, our_bytes / their_bytes)
    table.add(*memory, mebibytes(our_bytes), mebibytes(their_bytes))
    table.add(*share_row("Difference of the sums, worst tensor", MOST_DIFFERENCE, of_tensor))
    table.add(*share_row("Difference of the sums, worst column", MOST_DIFFERENCE, of_column))
    scaling = LEAST_EFFICIENCY * context.ranks
    table.add(*speed_row(f"{context.ranks} ranks, faster than 1", scaling, our_runs, lone_runs))
    yield table
