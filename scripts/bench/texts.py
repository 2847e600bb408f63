"""Text to calibrate and to evaluate on."""

from pathlib import Path

TEXT = Path(__file__).with_name("prose.txt")
