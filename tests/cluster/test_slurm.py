"""The job scripts and the program under real Slurm, on three nodes."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from support import hosts, qdist, safetensors_files, wrappers
from support.faults import Fault
from support.folders import snapshot
from support.slurm import PROGRAMS, Slurm
from support.tensors import gaussian

SCRIPTS = qdist.REPOSITORY / "scripts/slurm"
JOB, ARRAY = SCRIPTS / "job.sh", SCRIPTS / "array.sh"
THE_PROGRAM = f"--qdist={qdist.BINARY}"
SRUN = "--launcher=srun --mpi=pmix"
INT8 = ["--scheme", "int8"]

FIRST_RUN = '[ -z "$SLURM_RESTART_COUNT" ]'
SLOW = Fault("pread", "model.safetensors", first=20, persists=True, delay_ms=500)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    hosts.require(*PROGRAMS)
    with hosts.started(tmp_path_factory.mktemp("slurm")) as started:
        yield Slurm(started)


@pytest.fixture(scope="module")
def model(slurm, tmp_path_factory):
    """Enough slices to last for minutes when reads are slow."""
    path = tmp_path_factory.mktemp("source") / "model.safetensors"
    safetensors_files.write(path, {f"layers.{i}.weight": gaussian(64, 64, seed=i) for i in range(1500)})
    return path


@pytest.fixture(scope="module")
def expected(model):
    qdist.convert(model, model.with_suffix(".qd"), *INT8)
    return snapshot(model.with_suffix(".qd"))


@pytest.fixture(scope="module", autouse=True)
def long_jobs(slurm, model, tmp_path_factory):
    """These mostly wait for Slurm, so they run beside the other tests and are judged last."""

    def submit(sbatch_options, fault, when="true", launcher="mpirun"):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("job"))
            # The shell of the job is this launcher's parent.
            Path("signalled").write_text('[ "$SLURM_RESTART_COUNT" ] || kill -USR1 $PPID\nexec mpirun "$@"\n')
            options = [f"--qdist={wrappers.write('qdist', fault, when)}", f"--launcher={launcher}"]
            return slurm.submit(
                "sbatch", *sbatch_options, JOB, *options, "convert", model, "out.qd", *INT8, "--json"
            )

    return {
        # Slurm looks at time limits every half minute, and this job is within the script's margin at once.
        "time limit": submit(["--nodes=2", "--time=2"], SLOW, FIRST_RUN),
        "early signal": submit(["--nodes=2"], SLOW, FIRST_RUN, launcher="sh signalled"),
        "no progress": submit([], Fault("pread", "model.safetensors", signal=signal.SIGUSR1)),
    }


def succeeds(result):
    assert result.status == 0, result.transcript
    return result


def reported(field, result):
    return int(re.findall(rf'"{field}": *(\d+)', result.stdout + result.stderr)[-1])


def wait_for_progress(job, output):
    journal = Path(f"{output}.qdist-partial/journal")
    job.wait_until(lambda: journal.exists() and journal.stat().st_size > 200)


@pytest.mark.parametrize("launcher", ["--launcher=mpirun", SRUN])
def test_a_job_spans_the_nodes(slurm, model, expected, launcher):
    command = ["convert", model, "an output.qd", *INT8, "--json"]
    job = slurm.submit("sbatch", "--nodes=3", "--ntasks=4", JOB, THE_PROGRAM, launcher, *command)
    assert reported("ranks", succeeds(job.wait())) == 4
    assert snapshot("an output.qd") == expected


def test_other_statuses_are_passed_on(slurm, model):
    failing = slurm.submit("sbatch", "--nodes=2", JOB, THE_PROGRAM, SRUN, "convert", "absent", "out.qd")
    misused = slurm.submit("sbatch", JOB, THE_PROGRAM, "convert", model, "out.qd", "--sheme=int8")
    qdist.assert_failed(failing.wait(), "absent")
    qdist.assert_failed(misused.wait(), "--sheme", qdist.WRONG_USAGE)
    assert failing.n_requeues == misused.n_requeues == 0


def test_a_cancelled_job_is_not_requeued_and_can_be_resumed(slurm, model, expected):
    command = ["convert", model, "out.qd", *INT8, "--json"]
    job = slurm.submit("sbatch", "--nodes=2", JOB, f"--qdist={wrappers.write('slow', SLOW)}", *command)
    wait_for_progress(job, "out.qd")
    slurm.output_of("scancel", job.number)
    job.wait()
    assert (job.field("JobState"), job.n_requeues) == ("CANCELLED", 0)
    assert not Path("out.qd").exists()

    again = slurm.submit("sbatch", "--nodes=3", JOB, THE_PROGRAM, SRUN, *command)
    assert reported("resumed_slices", succeeds(again.wait())) > 0
    assert snapshot("out.qd") == expected


def test_an_array_converts_a_list_and_requeues_one_task_alone(slurm, model, expected):
    # Slurm runs a copy of the script, which must still find job.sh and the program.
    shutil.copytree(SCRIPTS, "a clone/scripts/slurm")
    Path("a clone/build").mkdir()
    wrappers.write("a clone/build/qdist", SLOW, f'{FIRST_RUN} && [ "$SLURM_ARRAY_TASK_ID" = 2 ]')
    shutil.copy(model, "first try.safetensors")
    Path("list").write_text(f"\ufeff# two models\r\nfirst try.safetensors\r\n\r\n{model}")
    command = ["convert", "list", "int8/{}.qd", *INT8, "--json"]
    array = slurm.submit("a clone/scripts/slurm/array.sh", "--nodes=2", SRUN, *command)
    first, last = array.task(1), array.task(2)
    succeeds(first.wait())
    wait_for_progress(last, "int8/model.qd")
    slurm.output_of("scancel", "--batch", "--signal=USR1", last.number)
    assert reported("resumed_slices", succeeds(last.wait())) > 0
    assert (first.n_requeues, last.n_requeues) == (0, 1)
    assert snapshot("int8") == {"first try.qd": expected[""], "model.qd": expected[""]}


@pytest.mark.parametrize("wiring", ["--mpi=none", "--mpi=pmi2"])
def test_unconnected_copies_are_refused_once(slurm, model, wiring):
    result = slurm.run("srun", "--nodes=2", "--ntasks=3", wiring, qdist.BINARY, "convert", model, "out.qd")
    if wiring == "--mpi=pmi2" and result.status == 0:
        assert "on 3 ranks" in result.stdout, result.transcript
        pytest.skip("this MPI speaks PMI-2")
    qdist.assert_failed(result, ["3 copies", "--mpi=pmix"], qdist.WRONG_USAGE)
    assert "MPI_Init" not in result.stderr
    assert not list(Path().iterdir())


def test_a_lone_process_needs_no_wiring(slurm, model, expected):
    script = """#!/bin/sh -e
        "$@" plain.qd
        for wiring in none pmi2 pmix; do srun -N1 -n1 --mpi=$wiring "$@" $wiring.qd; done
        srun --mpi=none sh -c 'unset SLURM_STEP_NUM_TASKS; "$@" separate$SLURM_PROCID.qd' sh "$@"
    """
    Path("script").write_text(script)
    succeeds(slurm.submit("sbatch", "--nodes=2", "script", qdist.BINARY, "convert", *INT8, model).wait())
    for name in ("plain", "none", "pmi2", "pmix", "separate0", "separate1"):
        assert snapshot(f"{name}.qd") == expected


@pytest.mark.parametrize(("n_nodes", "looks"), [(1, False), (2, True)])
def test_a_fast_network_is_looked_for_only_between_nodes(slurm, n_nodes, looks):
    srun = ["srun", f"--nodes={n_nodes}", "--ntasks=2", "--mpi=pmix", "env", "OMPI_MCA_pml_base_verbose=10"]
    result = succeeds(slurm.run(*srun, qdist.BINARY, "synth", "out", "--params", "100K"))
    assert ("component cm" in result.stderr) == looks, result.transcript


def test_a_job_that_makes_no_progress_gives_up(long_jobs):
    job = long_jobs["no progress"]
    result = job.wait()
    assert (result.status, job.n_requeues) == (qdist.STOPPED, 2), result.transcript
    assert "finished nothing new" in result.stderr


def test_a_signal_before_the_ranks_have_started_is_not_lost(long_jobs, expected):
    job = long_jobs["early signal"]
    succeeds(job.wait())
    assert job.n_requeues >= 1
    assert snapshot(job.folder / "out.qd") == expected


def test_a_job_is_requeued_ahead_of_its_time_limit_and_finishes(long_jobs, expected):
    job = long_jobs["time limit"]
    result = succeeds(job.wait())
    assert job.n_requeues >= 1
    assert "on SIGUSR1" in result.stderr
    assert snapshot(job.folder / "out.qd") == expected
