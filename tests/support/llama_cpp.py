"""llama.cpp's programs."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from support import gguf_files, qdist

PATH = os.pathsep.join([os.environ.get("QDIST_LLAMA_CPP", ""), os.environ["PATH"]])
needed = pytest.mark.skipif(
    not shutil.which("llama-debug", path=PATH), reason="set QDIST_LLAMA_CPP to llama.cpp's bin"
)


def run(program, *arguments):
    done = subprocess.run(
        [shutil.which(f"llama-{program}", path=PATH), *map(str, arguments)],
        capture_output=True,
        text=True,
        errors="replace",
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


MIXES = [
    *["q8_0", "q6_k", "q5_k_m", "q5_k", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k", "q4_k_s", "q4_1", "q4_0"],
    *["iq4_nl", "iq4_xs", "mxfp4_moe", "q3_k_l", "q3_k_m", "q3_k", "q3_k_s", "iq3_m", "iq3_s", "iq3_xs"],
    *["iq3_xxs", "q2_k", "q2_k_s", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s", "tq2_0", "tq1_0"],
]


def planned_types(source, mix, *options):
    """What qdist and llama-quantize would give each tensor that the second quantizes."""
    log = run("quantize", "--dry-run", *options, source, mix).stderr
    theirs = {name: kind.lower() for name, kind in re.findall(r"\] (\S+) +- \[.*-> .*\((\w+)\)", log)}
    assert theirs, log
    report = qdist.convert(source, "planned.gguf", "--scheme", mix, "--dry-run", *options)
    ours = {name: kind for name, kind in qdist.column(report, "scheme").items() if name in theirs}
    return ours, theirs


@functools.cache
def _knows(architecture):
    with tempfile.TemporaryDirectory() as folder:
        gguf_files.write(f"{folder}/empty.gguf", {}, architecture)
        command = [shutil.which("llama-tokenize", path=PATH), "-m", f"{folder}/empty.gguf", "-p", "a"]
        return b"unknown model architecture" not in subprocess.run(command, capture_output=True).stderr


def require(architecture):
    """Skips the test on a build that is too old for it."""
    if not _knows(architecture):
        pytest.skip(f"this llama.cpp has no {architecture}")


def evaluate(path, text, *more):
    """The token ids, and the logits after the last."""
    options = ["-t", 1, "-c", 512, "--no-escape", "--save-logits", "--logits-output-dir", "logits"]
    run("debug", "-m", path, "-p", text, *options, *more)
    stem = f"logits/llamacpp-{Path(path).stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)
