"""llama.cpp's programs."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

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


def evaluate(path, text, *more):
    """The token ids, and the logits after the last."""
    options = ["-t", 1, "-c", 512, "--no-escape", "--save-logits", "--logits-output-dir", "logits"]
    run("debug", "-m", path, "-p", text, *options, *more)
    stem = f"logits/llamacpp-{Path(path).stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)
