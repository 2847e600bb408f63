"""The forward pass on one rank, through support/logits.c."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support import qdist
from support.small_models import VOCABULARY

DRIVER = Path(qdist.BINARY).parent / "tests/logits"


@dataclass
class Pass:
    logits: np.ndarray  # of all sequences' tokens
    inputs: list  # that an observer was shown
    totals: dict


def _start(source, sequences, job):
    text = json.dumps({"sequences": sequences} | job)
    return subprocess.run(
        [DRIVER, source, "logits.f32"], input=text, capture_output=True, text=True, timeout=60
    )


def run(source, *sequences, **job):
    done = _start(source, sequences, job)
    assert done.returncode == 0, done.stderr
    *inputs, totals = map(json.loads, done.stdout.splitlines())
    return Pass(np.fromfile("logits.f32", np.float32).reshape(-1, VOCABULARY), inputs, totals)


def refuses(source, *sequences, saying):
    done = _start(source, sequences, {})
    assert done.returncode == 1
    [message] = done.stderr.splitlines()
    assert all(words in message for words in [f"{source}: ", "; ", *saying]), message
