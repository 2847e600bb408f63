"""llama.cpp's programs."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from support import gguf_files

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
