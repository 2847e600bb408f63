"""Hosts on one machine. Each has its own name, network, mounts and processes, and they share its files.

Their network is a bridge with no way out, so nothing that runs on them meets the machine's own ports.
"""

import os
import shlex
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support import qdist

ADDRESSES = {"head": "10.0.0.10", "node1": "10.0.0.1", "node2": "10.0.0.2", "node3": "10.0.0.3"}
HEAD, *NAMES = ADDRESSES
UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork"]

# A host's first process ends when its stdin closes, and the kernel then ends all others there. So not even a
# killed test leaves anything running.
BOOT = """
    set -e
    read -r outer_pid _ </proc/self/stat
    mount -t proc proc /proc
    mount --bind "$2" /etc/hosts
    hostname "$1"
    ip link set lo up
    echo "$outer_pid"
    read -r
"""


def require(*programs):
    """Skips the test where hosts cannot be made. In CI, root must have the programs."""
    if os.geteuid() != 0:
        pytest.skip("only root can make hosts from namespaces")
    missing = [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]
    if missing:
        assert os.environ.get("CI") != "true", f"not installed: {missing}"
        pytest.skip(f"not installed: {', '.join(missing)}")
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True, check=False)
    if trial.returncode != 0:
        pytest.skip(f"namespaces are not allowed here: {trial.stderr.strip()}")


class Hosts:
    def __init__(self, folder, pids):
        self.folder, self._pids = folder, pids
        self.environment = qdist.LAUNCHER_ENVIRONMENT | {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_"))
        }
        self.environment["TMPDIR"] = str(folder)

    def _entry(self, name):
        return ["nsenter", f"--target={self._pids[name]}", "--net", "--uts", "--mount", "--pid"]

    def _run(self, words, env):
        ended = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=self.environment | env,
            timeout=qdist.TIMEOUT_SECONDS,
            check=False,
        )
        return qdist.Result(shlex.join(map(str, words)), ended.returncode, ended.stdout, ended.stderr)

    def run(self, name, *command, env=None):
        """Runs a command on a host, in the current folder."""
        return self._run([*self._entry(name), "env", f"--chdir={Path.cwd()}", *command], env or {})

    def output_of(self, name, *command, env=None):
        result = self.run(name, *command, env=env)
        assert result.status == 0, result.transcript
        return result.stdout.strip()

    @contextmanager
    def showing(self, name, own, in_place_of):
        """Has one host see a file or folder of its own at a path, as it would on a local disk."""
        self.output_of(name, "mount", "--bind", own, in_place_of)
        try:
            yield
        finally:
            self.output_of(name, "umount", "--lazy", in_place_of)

    def mpiexec(self, *arguments):
        """Runs it on the bridge's own host, from where it reaches the others as if by ssh."""
        shell = self.folder / "remote-shell"
        cases = "".join(f'{name}) exec {" ".join(self._entry(name))} sh -c "${{*:2}}" ;;\n' for name in NAMES)
        shell.write_text(f"#!/bin/bash\ncase $1 in\n{cases}esac\n")
        shell.chmod(0o755)
        settings = {"OMPI_MCA_plm_rsh_agent": str(shell), "OMPI_MCA_plm_rsh_no_tree_spawn": "1"}
        # It stays among the machine's processes, because a host cannot enter its neighbours.
        entry = ["nsenter", f"--target={self._pids[HEAD]}", "--net", "--uts"]
        return self._run([*entry, qdist.MPIEXEC, *arguments], settings)


def _connect(pids):
    def ip(name, commands):
        enter = ["nsenter", f"--target={pids[name]}", "--net"]
        subprocess.run([*enter, "ip", "-batch", "-"], input=commands, text=True, check=True)

    ip(HEAD, "link add eth0 type bridge")
    for name in NAMES:
        ip(HEAD, f"link add {name} type veth peer name eth0 netns {pids[name]}")
        ip(HEAD, f"link set {name} master eth0 up")
    for name, address in ADDRESSES.items():
        ip(name, f"address add {address}/24 dev eth0\nlink set eth0 up")


@contextmanager
def started(folder):
    names = folder / "hosts"
    names.write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items()))
    with ExitStack() as stack:
        pids = {}
        for name in ADDRESSES:
            command = [*UNSHARE, "bash", "-c", BOOT, "boot", name, names]
            boot = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            pids[name] = int(boot.stdout.readline())
        _connect(pids)
        yield Hosts(folder, pids)
