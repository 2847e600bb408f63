"""Draws the README's chart from the tables of docs/performance.md: python scripts/bench/chart.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"

# A bar's label, and how its row starts.
BARS = {
    "GGUF Q4_K_M, against llama.cpp": "Q4_K_M |",
    "GGUF IQ2_M, against llama.cpp": "IQ2_M |",
    "GGUF IQ4_NL, against llama.cpp": "IQ4_NL |",
    "GGUF Q8_0, against llama.cpp": "BF16 GGUF to Q8_0 |",
    "int8, against a torch script": "`int8`, a scale a row |",
    "torch file to safetensors, against torch": "torch file to safetensors | `torch",
    "DCP to a torch file, against torch": "DCP to a torch file |",
    "tensor train, against tensorly (one core)": "the model's token embedding |",
    "lossless archive, against a plain copy": "lossless archive, against a plain copy |",
}


def read_speedup(text: str, start: str) -> tuple[float, float, float]:
    """The median, the least and the most, from the row's first ratio."""
    pattern = rf"^\| {re.escape(start)}.*? ([\d.]+)x(?: \(([\d.]+) to ([\d.]+)\))?"
    match = re.search(pattern, text, re.MULTILINE)
    if not match:
        raise SystemExit(f"docs/performance.md has no row that starts with {start}")
    return float(match[1]), float(match[2] or match[1]), float(match[3] or match[1])


def main() -> None:
    text = (DOCS / "performance.md").read_text(encoding="utf-8")
    rows = sorted((read_speedup(text, start), label) for label, start in BARS.items())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qdist"})
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for place, ((median, least, most), label) in enumerate(rows):
        axes.barh(label, median - 1, left=1, xerr=[[median - least], [most - median]], color="#2f7ed8")
        axes.text(max(most, 1) * 1.08, place, f"{median:.2g}x", va="center")
    ends = [end for speedup, _ in rows for end in speedup]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.8 * min(1, *ends), 1.5 * max(ends)))
    axes.set_xlabel("times the peer's speed: SmolLM2-1.7B, 2 cores, files in memory")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speedups.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
