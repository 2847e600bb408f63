"""Describes the machine and the software that the figures belong to."""

import os
import platform
from pathlib import Path

from bench.context import Context
from bench.process import capture


def describe_hardware(context: Context) -> list[list[str]]:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return [
        ["Processor", f"{processor_name()}, {len(os.sched_getaffinity(0))} cores"],
        ["Memory", f"{memory_bytes / 2**30:.0f} GiB"],
        ["Load at the start", f"{os.getloadavg()[0]:.2f}"],
        ["System", f"{platform.system()} {platform.release()}, {platform.machine()}"],
        ["MPI", capture("mpirun", "--version").splitlines()[0]],
        ["Program", capture(context.qdist_program, "--version").splitlines()[0]],
    ]


def processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return platform.machine()


def file_system(folder: Path) -> str:
    return capture("df", "--output=fstype", folder).split()[-1]
