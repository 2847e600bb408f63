"""Runs the program, alone or under mpiexec, and checks how it ended."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.folders import snapshot

REPOSITORY = Path(__file__).resolve().parents[2]
SAMPLES_FOLDER = REPOSITORY / "tests/data/checkpoints"
BINARY = os.environ.get("QDIST_BINARY", str(REPOSITORY / "build/qdist"))
MPIEXEC = os.environ.get("QDIST_MPIEXEC", "mpiexec")
IS_SANITIZED = os.environ.get("QDIST_SANITIZED") == "1"
TIMEOUT_SECONDS = 300
IS_HYDRA = "hydra" in os.path.realpath(shutil.which(MPIEXEC) or MPIEXEC)  # MPICH's launcher

FAILED, WRONG_USAGE, STOPPED = 1, 2, 75
ERROR_PREFIX = "qdist: error:"

# Open MPI 4 and 5 each need leave to run as root and on fewer cores than ranks.
LAUNCHER_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # After a rank exits non-zero, mpiexec would wait a second or two for ranks that have already gone.
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}
# Looking for PCI devices and GPUs takes a quarter of a small run, and one host needs none. The cluster tests,
# the demo and the benchmark still look.
NO_DEVICES = {"HWLOC_COMPONENTS": "-linuxio", "HWLOC_PLUGINS_PATH": ""}


@dataclass
class Result:
    command: str
    status: int
    stdout: str
    stderr: str

    def __repr__(self):
        return f"<status {self.status}>"

    @property
    def transcript(self):
        streams = f"stdout: {self.stdout[-2000:]}\nstderr: {self.stderr[-4000:]}"
        return f"{self.command}\nstatus {self.status}\n{streams}"

    @property
    def error(self):
        """The one error message of a failed run."""
        lines = [line for line in self.stderr.split("\n") if ERROR_PREFIX in line]
        assert len(lines) == 1, self.transcript
        assert lines[0].startswith(ERROR_PREFIX), self.transcript
        return lines[0]

    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON\n{self.transcript}")

        return json.loads(self.stdout, parse_constant=refuse)


def run(*arguments, ranks=None, env=None, stderr=subprocess.PIPE, stdout=subprocess.PIPE, meanwhile=None):
    """Runs without a launcher unless `ranks` is given. `env` reaches the ranks and not the launcher.

    `meanwhile` is called with the process once it has started.
    """
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks else []
    # Far more ranks than cores can starve mpiexec, which then misses a rank's MPI_Finalize and fails the job.
    starved = {"OMPI_MCA_orte_allowed_exit_without_sync": "1"} if ranks and ranks > 16 else {}
    settings = ["env", *(f"{name}={value}" for name, value in env.items())] if env else []
    command = [*launcher, *settings, BINARY, *map(str, arguments)]
    # Launchers that run side by side remove each other's session folder if they share a TMPDIR.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=LAUNCHER_ENVIRONMENT | NO_DEVICES | starved | os.environ | {"TMPDIR": scratch},
        ) as process,
    ):
        if meanwhile:
            meanwhile(process)
        try:
            streams = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            _stop(process)
            raise AssertionError(f"hung: {shlex.join(command)}") from None
    return Result(shlex.join(command), process.returncode, *((stream or b"").decode() for stream in streams))


def _stop(process):
    """SIGTERM comes first, so that mpiexec takes its ranks with it."""
    process.terminate()
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()


def succeeds(*arguments, **options):
    result = run(*arguments, **options)
    assert result.status == 0, result.transcript
    assert ERROR_PREFIX not in result.stderr, result.transcript
    return result


def convert(*arguments, **options):
    return succeeds("convert", *arguments, "--json", **options).json()


def restore(*arguments, **options):
    return succeeds("restore", *arguments, "--json", **options).json()


def synth(*arguments, **options):
    return succeeds("synth", *arguments, "--json", **options).json()


def verify(*arguments, **options):
    return succeeds("verify", *arguments, "--json", **options).json()


def inspect(path):
    return succeeds("inspect", path, "--json").json()


def listed(heading):
    """The names under a heading of `qdist --help`."""
    (section,) = (part for part in succeeds("--help").stdout.split("\n\n") if part.startswith(heading))
    return [line.split()[0] for line in section.splitlines()[1:] if line[2] != " "]


def column(report, field):
    """One field of a JSON report, by tensor name, for the tensors that have it."""
    return {tensor["name"]: tensor[field] for tensor in report["tensors"] if field in tensor}


def assert_failed(result, saying, status=FAILED):
    """`saying` is a key word or several, each of which may list alternatives with '|'."""
    assert result.status == status, result.transcript
    message = result.error.lower()
    for words in [saying] if isinstance(saying, str) else saying:
        assert any(word in message for word in words.lower().split("|")), f"no '{words}'\n{result.transcript}"
    for noise in ("HDF5-DIAG", "Sanitizer", "runtime error:", "Segmentation fault"):
        assert noise not in result.stderr, result.transcript


def refuses(*arguments, saying, status=FAILED, **options):
    """The run must fail with one message and leave everything under the current folder as it was."""
    before = snapshot(".")
    result = run(*arguments, **options)
    assert_failed(result, saying, status)
    assert snapshot(".") == before, result.transcript
    return result
