"""The guide's commands run on tiny models and print what it shows, and the manual's links lead somewhere."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import adapter_files, calibrating, llama_folders, qdist, tokenizer_files, zero_files
from support.tensors import Tensor

PAGES = [*qdist.REPOSITORY.glob("*.md"), *(qdist.REPOSITORY / "docs").rglob("*.md")]
GUIDE = (qdist.REPOSITORY / "docs/guide.md").read_text()
JOBS = {section.split("\n")[0]: section for section in GUIDE.split("\n## ") if "```console" in section}
FOR_TINY_MODELS = {"--size 95MB": "--size 125KB", "--tokens 4K": "--tokens 1K"}
# Other tests show that ranks change nothing, and cluster/ runs the job script under real Slurm.
STAND_INS = {
    "mpirun": '[ "$1" != -n ] || shift 2; exec "$@"',
    "squeue": "echo /no/such/folder/job.sh",
    "sbatch": """while [ "${1#--}" != "$1" ]; do case $1 in --output=*) log=${1#*=} ;; esac; shift; done
SLURM_JOB_ID=1 exec "$@" >"$log" 2>&1""",
}
# What depends on the model or the machine.
VARIABLES = {
    r"\S+\.weight\b": "TENSOR",
    r"^ +(i?q\d|tt:)\S+": "SCHEME",
    r"\bi?q\d\w+ filled(.*) so the \w+": r"MIX filled\1",
    r"\((scalar|avx2|avx512|neon)\)": "(LEVEL)",
    r"-?\d[\d.]*(e[-+]\d+)?( [kMG]?B\b)?": "N",
    r"\b(tensor|rank)s\b": r"\1",
    r"\s+": " ",
}


def shape_of(line: str) -> str:
    for pattern, name in VARIABLES.items():
        line = re.sub(pattern, name, line)
    return line.strip()


def fits(shown: str, printed: str) -> bool:
    start, cut, _ = shape_of(shown).partition("...")
    return shape_of(printed).startswith(start) if cut else shape_of(printed) == start


def check_output(shown: list[str], done: subprocess.CompletedProcess[str]) -> None:
    """Each line that the guide shows must be printed, and in that order. Its tables may have more rows."""
    printed, last = iter(done.stdout.splitlines()), None
    for line in shown:
        if line == "..." or shape_of(line) == last:
            continue
        candidates = done.stderr.splitlines() if line.startswith("qdist:") else printed
        assert any(fits(line, other) for other in candidates), f"{line}\n{done.stdout}{done.stderr}"
        last = shape_of(line)
    assert shown or not done.stdout


def write_inputs() -> None:
    """SmolLM2's features that the guide mentions: a tied head, three KV heads, a width that K-quants miss."""
    sizes = {"num_attention_heads": 3, "num_key_value_heads": 3, "tie_word_embeddings": True}
    config = llama_folders.config(width=96, ffn=96, vocabulary=288, **sizes)
    masters = {name: Tensor.of(array) for name, array in calibrating.arrays_for(config).items()}
    weights = {name: tensor.cast("BF16") for name, tensor in masters.items()}
    llama_folders.write("SmolLM2", config, weights, {"tokenizer.model": tokenizer_files.sentencepiece()})
    zero_files.write("zero-run/global_step1000", [masters], n_ranks=2)
    adapter_files.write("my-adapter", adapter_files.factors(weights))
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), (2, 1500), np.uint8)
    Path("text.txt").write_bytes(letters[0].tobytes())
    Path("other.txt").write_bytes(letters[1].tobytes())
    Path("scripts").symlink_to(qdist.REPOSITORY / "scripts")
    Path("bin").mkdir()
    Path("bin/qdist").symlink_to(qdist.BINARY)
    for name, script in STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)


@pytest.mark.parametrize("job", JOBS)
def test_the_guides_commands_print_what_it_shows(job: str) -> None:
    write_inputs()
    path = {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    environment = qdist.LAUNCHER_ENVIRONMENT | qdist.NO_DEVICES | os.environ | path
    session = "".join(re.findall(r"```console\n(.*?)```", JOBS[job], re.DOTALL))
    for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        for real, tiny in FOR_TINY_MODELS.items():
            command = command.replace(real, tiny)
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            env=environment,
            capture_output=True,
            text=True,
            timeout=qdist.TIMEOUT_SECONDS,
        )
        assert done.returncode == 0, f"{command}\n{done.stderr}"
        check_output(shown, done)


def prose_of(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page: Path) -> list[tuple[Path, str]]:
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def test_every_link_leads_to_a_page_and_a_heading() -> None:
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page() -> None:
    readme = qdist.REPOSITORY / "README.md"
    assert set((qdist.REPOSITORY / "docs").rglob("*.md")) <= {target for target, _ in links_of(readme)}
