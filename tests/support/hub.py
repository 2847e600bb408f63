"""Real models, by name."""

import os
from pathlib import Path

import huggingface_hub
import pytest

MODEL_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.*",
    "merges.txt",
    "model.safetensors",
]


def download(name, files=MODEL_FILES):
    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=files)
    except OSError as error:
        if os.environ.get("CI") == "true" and name.startswith(("openai-community/", "google-bert/")):
            raise
        pytest.skip(f"cannot download {name}: {error}")


def download_file(name, file):
    return Path(download(name, [file]), file).read_bytes()
