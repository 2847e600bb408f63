"""Real Slurm on the hosts of hosts.py, with its configuration, key, sockets and state in their folder."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from support import qdist
from support.hosts import HEAD, NAMES

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}

# A requeued job waits for cred_expire, which is two minutes by default. The nodes' CPUs are make-believe.
CONFIGURATION = """
ClusterName=qdist
SlurmctldHost={head}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/%n/spool
SlurmdPidFile={folder}/%n/slurmd.pid
SlurmdLogFile={folder}/%n/slurmd.log
TmpFS={folder}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
PropagateResourceLimits=NONE
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
MessageTimeout=30
MinJobAge=3600
NodeName={nodes} CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


def wait_until(condition, describe):
    deadline = time.monotonic() + qdist.TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain: {describe()}"
        time.sleep(0.2)


@dataclass
class Job:
    slurm: "Slurm"
    number: str
    folder: Path

    def field(self, name):
        record = self.slurm.output_of("scontrol", "--oneliner", "show", "job", self.number)
        return re.search(rf"\b{name}=(\S*)", record)[1]

    @property
    def log(self):
        path = self.folder / f"slurm-{self.number}.out"
        return path.read_text() if path.exists() else ""

    @property
    def n_requeues(self):
        return int(self.field("Restarts"))

    def task(self, index):
        return Job(self.slurm, f"{self.number}_{index}", self.folder)

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.field("JobState") in ENDED, lambda: self.log)
        assert condition(), self.log

    def wait(self):
        """The job's end, with its log as stderr."""
        self.wait_until(lambda: self.field("JobState") in ENDED)
        status, signal = map(int, self.field("ExitCode").split(":"))
        return qdist.Result(f"job {self.number}", -signal or status, "", self.log)


class Slurm:
    """The daemons end with the hosts."""

    def __init__(self, hosts):
        self.hosts, folder = hosts, hosts.folder
        configuration, key = folder / "slurm.conf", folder / "munge.key"
        configuration.write_text(CONFIGURATION.format(head=HEAD, nodes=",".join(NAMES), folder=folder))
        hosts.environment["SLURM_CONF"] = str(configuration)
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
        # --force, because munged wants a socket that every user can reach, and this folder is private.
        self.output_of("munged", "--force", f"--socket={folder}/munge.socket", *files)
        self.output_of("slurmctld")
        for name in NAMES:
            (folder / name / "spool").mkdir(parents=True)
            hosts.output_of(name, "slurmd")
        wait_until(
            lambda: self.run("sinfo", "--noheader", "--format=%D %t").stdout == f"{len(NAMES)} idle\n",
            lambda: [path.read_text() for path in folder.rglob("*.log")],
        )

    def run(self, *command, env=None):
        return self.hosts.run(HEAD, *command, env=env)

    def output_of(self, *command, env=None):
        return self.hosts.output_of(HEAD, *command, env=env)

    def submit(self, *command, env=None):
        """Runs sbatch, or a script that ends in it."""
        return Job(self, self.output_of(*command, env=env).split()[-1], Path.cwd())
