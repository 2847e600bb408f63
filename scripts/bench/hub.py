"""Trained models, by name."""

from pathlib import Path

from bench.report import Skipped


def download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.safetensors", "*.json", "*.txt"]
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except OSError as error:
        raise Skipped(f"{name} could not be downloaded ({type(error).__name__})") from error
