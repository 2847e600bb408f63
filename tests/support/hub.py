"""Real models, by name."""

import os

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


def download(name):
    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=MODEL_FILES)
    except OSError as error:
        if os.environ.get("CI") == "true" and name.startswith(("openai-community/", "google-bert/")):
            raise
        pytest.skip(f"cannot download {name}: {error}")
