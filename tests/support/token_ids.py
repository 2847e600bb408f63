"""The ids that qdist gives a file of text, and texts that are hard to tokenize."""

import random
import subprocess
from pathlib import Path
from typing import NamedTuple

from support import qdist

DRIVER = Path(qdist.BINARY).parent / "tests/tokenize"

_WORDS = """
    the The THE people camelCase x_2 didn't I'LL we've 'Re '\u017f \u2019s 7 42 1969 12345678 3.14 ² ½ Ⅷ
    ٣٤٥٦ １２ . , ... ?! $ += a/b // # ( ) [ ] { } <a> ~^`| — “ 。 、 « Привет мир 你好 世界 々
    こんにちは カタカナー 한국어 \u1112\u1161\u11ab مرحبا שָׁלוֹם नमस्ते \u0958 สวัสดี Ωμέγα naïve
    e\u0301 \u0301 a\u0323\u0307 q\u0307\u0323 \u212b ǅ ʰ ﬁ ＷＩＤＥ İ ß Ⓐ 🙂 ☃ 👩\u200d👩\u200d👧 🇩🇪
    ❤\ufe0f 𝒜 ▁ ▁▁ \u180e \u200b \xad \x01 \x7f \ufffd <0x41>
"""
_SPACES = [
    "  ",
    "   ",
    " " * 9,
    "\n",
    "\n\n",
    " \n",
    "\n ",
    "\t",
    "\t\t",
    *"\x0b\x0c\x1c\x85\xa0\u2003\u2028\u3000",
]


class Ids(NamedTuple):
    bos: int | None
    ids: list


def awkward_texts(specials=(), n_parts=1000):
    """One long text, and short ones that differ in how they start and end."""
    rng = random.Random(17)
    parts = [*_WORDS.split(), *_SPACES, *[" "] * 40, *list(specials) * 3]
    short = [f"{edge}the end{edge}" for edge in ["", " ", "  ", "\n", "▁", *specials]]
    return ["".join(["A", *rng.choices(parts, k=n_parts)]), *short]


def of_files(model, *paths, n_vocabulary=1000):
    """For each file its ids, or the message that refuses it."""
    command = [DRIVER, model, str(n_vocabulary), *paths]
    done = subprocess.run(command, capture_output=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
    return [_parse(line) for line in done.stdout.decode(errors="replace").split("\n")[:-1]]


def _parse(line):
    first, rest = line.split(" ", 1)
    return (
        rest
        if first == "refused"
        else Ids(None if first == "-" else int(first), list(map(int, rest.split())))
    )


def of_texts(model, texts, **options):
    paths = [Path(f"{number}.txt") for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return of_files(model, *paths, **options)
