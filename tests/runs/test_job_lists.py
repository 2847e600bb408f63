"""How scripts/slurm/array.sh reads a list, and what job.sh makes of a status.

Stand-ins play Slurm here; cluster/ has the real one.
"""

import os
import subprocess
from pathlib import Path

import pytest

from support import qdist
from support.folders import write_files

ARRAY = qdist.REPOSITORY / "scripts/slurm/array.sh"
STAND_INS = {
    "sbatch": """
        n_tasks=${1#--array=1-}
        cp "$2" slurm_script
        shift 2
        eval "$WHILE_QUEUED"
        for task in $(seq "$n_tasks"); do
            SLURM_JOB_ID=7 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task ./slurm_script "$@" || exit
        done""",
    "squeue": 'echo "$ORIGINAL"',
    "program": r'printf "%s -> %s\n" "$2" "$3"',
}
CLEAN = "a.pt\nrun 1/Llama-3.1/\n"
CONVERSIONS = ["a.pt -> out/a.qd", "run 1/Llama-3.1/ -> out/Llama-3.1.qd"]


def write_stand_ins(scripts):
    write_files("bin", {name: f"#!/bin/sh\n{text}\n".encode() for name, text in scripts.items()})
    for path in Path("bin").iterdir():
        path.chmod(0o755)


def submit(content, while_queued=""):
    write_stand_ins(STAND_INS)
    names = ["a.pt", "b/a.pt", "run 1/Llama-3.1/config.json", "out/a.qd", "-$(x) & #1*.pt"]
    write_files(".", dict.fromkeys(names, b"") | {"list": content})
    env = {"PATH": f"bin:{os.environ['PATH']}", "HOME": ".", "ORIGINAL": ARRAY, "WHILE_QUEUED": while_queued}
    command = [ARRAY, "--launcher=env", "--qdist=program", "convert", "list", "out/{}.qd"]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        b"# models\n\n  a.pt \t\n \n\t# old\nrun 1/Llama-3.1/  # the best\n",
        b"\"a.pt\" # quoted\n'run 1/Llama-3.1/'\n",
    ],
    ids=["clean", "unended", "CR", "BOM and CRLF", "UTF-16", "comments", "quotes"],
)
def test_a_list_as_users_save_it(content):
    ended = submit(content)
    assert (ended.returncode, ended.stdout.splitlines()) == (0, CONVERSIONS), ended.stderr


def test_paths_stay_text_and_a_line_may_name_its_output():
    ended = submit(b"-$(x) & #1*.pt\n~/a.pt\nb/a.pt\tout/the other.qd # renamed\n")
    assert ended.stdout.splitlines() == [
        "./-$(x) & #1*.pt -> out/-$(x) & #1*.qd",
        "./a.pt -> out/a.qd",
        "b/a.pt -> out/the other.qd",
    ], ended.stderr


@pytest.mark.parametrize(
    ("content", "saying"),
    [
        (b"a.pt\n\nb/a.pt\n", "lines 1 and 3 would both write out/a.qd"),
        (b"a.pt\nb/a.pt\tb/../out/a.qd\n", "lines 1 and 2 would both write"),
        (b"a.pt\nout/a.qd\tother.qd\n", "line 1 would write out/a.qd, the input of line 2"),
        (b"a.pt\nabsent\x1b.pt\n", r"line 2: $'absent\E.pt' does not exist"),
        (b"a.pt\tx.qd\ty.qd\n", "line 1: more than"),
        (b"# nothing\n", "no checkpoint"),
    ],
)
def test_a_bad_list_is_refused_before_it_is_submitted(content, saying):
    ended = submit(content)
    assert ended.returncode == qdist.WRONG_USAGE
    assert saying in ended.stderr
    assert not Path("slurm_script").exists()


def test_a_list_that_changes_in_the_queue_is_noticed():
    ended = submit(CLEAN.encode(), while_queued="sed -i 1d list")
    assert (ended.returncode, ended.stdout) == (qdist.WRONG_USAGE, "")
    assert "has changed" in ended.stderr


@pytest.mark.parametrize(("is_finished", "status"), [(False, qdist.STOPPED), (True, 0)])
def test_a_launchers_0_after_a_signal_does_not_end_an_unfinished_job(is_finished, status):
    work = "" if is_finished else "mkdir out.qdist-partial; echo marks >out.qdist-partial/journal"
    write_stand_ins(
        {"launcher": f"trap '' USR1; {work}\nkill -USR1 $PPID; sleep 0.2", "scontrol": 'echo "$@"'}
    )
    env = {"PATH": f"bin:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = [ARRAY.with_name("job.sh"), "--launcher=launcher", "--qdist=true", "convert", "in", "out"]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (status, "" if is_finished else "requeue 7\n"), ended.stderr


@pytest.mark.parametrize(
    ("command", "folder"),
    [("calibrate", "out"), ("convert", "out.calibration.qdist-partial/new/imatrix.gguf")],
)
def test_a_forward_pass_is_requeued_only_while_it_finishes_layers(command, folder):
    """Its journal keeps its size."""
    journal = f"{folder}.qdist-partial/journal"
    write_files(".", {journal: b"layer 1\n"})
    launcher = f'echo "$@" >words; echo layer 2 >{journal}; exit {qdist.STOPPED}'
    write_stand_ins({"launcher": launcher, "scontrol": 'echo "$@"'})
    env = {"PATH": f"bin:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "5"}
    words = [ARRAY.with_name("job.sh"), "--launcher=launcher", "--qdist=true", command, "in", "out"]
    for printed in ("requeue 7\n", ""):
        ended = subprocess.run(words, env=env, capture_output=True, text=True, check=False)
        assert (ended.returncode, ended.stdout) == (qdist.STOPPED, printed), ended.stderr
    output = "--output out" if command == "calibrate" else "out"
    assert Path("words").read_text().endswith(f"{command} in {output} --resume\n")
