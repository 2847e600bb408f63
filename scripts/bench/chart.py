"""Draws the README's chart from the tables of docs/performance.md: python scripts/bench/chart.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"

# A bar's label, and how its row starts.
BARS = {
    "lossless save, against tar and gzip -9": "`none` against `tar`",
    "tensor train, against tensorly's full SVD": "1M rows, against tensorly's `truncated_svd`",
    "GGUF Q4_K_M, against llama-quantize": "Q4_K_M |",
    "GGUF IQ2_M, against llama-quantize": "IQ2_M |",
    "W4A16, against llm-compressor": "`int4` against W4A16 |",
    "int8, against a torch script": "`int8` against a torch",
    "DCP to one file, against torch": "DCP to torch zip, against",
    "int8, against llama-quantize's Q8_0": "`int8` against `llama-quantize",
    "intgemm8, against marian-conv": "intgemm8",
}


def read_speedup(text: str, start: str) -> tuple[float, float, float]:
    """The median, the least and the most."""
    match = re.search(rf"^\| {re.escape(start)}.*?([\d.]+)x \(([\d.]+) to ([\d.]+)\)", text, re.MULTILINE)
    if not match:
        raise SystemExit(f"docs/performance.md has no row that starts with {start}")
    return float(match[1]), float(match[2]), float(match[3])


def main() -> None:
    text = (DOCS / "performance.md").read_text(encoding="utf-8")
    rows = sorted((read_speedup(text, start), label) for label, start in BARS.items())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qdist"})
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for place, ((median, least, most), label) in enumerate(rows):
        axes.barh(label, median - 1, left=1, xerr=[[median - least], [most - median]], color="#2f7ed8")
        axes.text(most * 1.08, place, f"{median:.3g}x", va="center")
    axes.set(xscale="log", xlim=(1, 2 * rows[-1][0][2]), xlabel="times faster, on the same 2 cores")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speedups.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
