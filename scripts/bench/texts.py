"""Text to calibrate and to evaluate on."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

from bench.context import Context
from bench.report import Skipped

TEXT = Path(__file__).with_name("prose.txt")
CALIBRATION_WINDOW, EVALUATION_WINDOW = 512, 256
# Tokenizers may differ about the last word of a text, so a few tokens follow its last window.
SPARE_TOKENS = 16
EXCERPT_LINES = 40


@dataclass(frozen=True)
class Sample:
    """Whole windows of tokens. Given the file, qdist and llama.cpp have no others to choose from."""

    file: Path
    windows: list[list[int]]

    @property
    def n_tokens(self) -> int:
        return sum(map(len, self.windows))

    def __str__(self) -> str:
        return f"{len(self.windows)} windows of {len(self.windows[0])} tokens"


def halves(context: Context) -> tuple[bytes, bytes]:
    """Of --text: one to calibrate on, and one to evaluate on."""
    text = context.require_text().read_bytes()
    middle = text.rindex(b" ", 0, len(text) // 2)
    return text[:middle], text[middle:]


def python_code() -> bytes:
    """An excerpt from the middle of each long module of the standard library."""
    lines = []
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = module.read_bytes().splitlines(keepends=True)
        if len(source) >= 10 * EXCERPT_LINES:
            lines += source[len(source) // 2 :][:EXCERPT_LINES]
    return b"".join(lines)


def _cut(model: Path, content: bytes, n_tokens: int, window: int, file: Path) -> Sample:
    from transformers import AutoTokenizer

    # llama.cpp's programs refuse fewer than two windows.
    n_tokens = max(2, n_tokens // window) * window
    text = content.decode(errors="replace")
    tokens = AutoTokenizer.from_pretrained(model)(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    if len(tokens.input_ids) <= n_tokens + SPARE_TOKENS:
        raise Skipped(f"the text for {file.stem} has {len(tokens.input_ids)} tokens, too few for {n_tokens}")
    end, _ = tokens.offset_mapping[n_tokens + SPARE_TOKENS]
    file.write_bytes(text[:end].encode())
    return Sample(file, [tokens.input_ids[first : first + window] for first in range(0, n_tokens, window)])


def calibration_sample(context: Context, model: Path, folder: Path) -> Sample:
    return _cut(model, halves(context)[0], context.tokens, CALIBRATION_WINDOW, folder / "calibration.txt")


def evaluation_samples(context: Context, model: Path, folder: Path) -> dict[str, Sample]:
    """By kind. The calibration has seen neither."""
    return {
        kind: _cut(model, content, context.evaluation_tokens, EVALUATION_WINDOW, folder / f"{kind}.txt")
        for kind, content in {"prose": halves(context)[1], "code": python_code()}.items()
    }
