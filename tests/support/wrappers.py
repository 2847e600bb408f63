"""Scripts that stand in for the program where another launcher starts it, with a fault on every rank."""

import shlex
from pathlib import Path

from support import faults, qdist


def write(name, fault, when="true"):
    """`when` is a shell condition. The fault's own rank is ignored."""
    script = Path(name).absolute()
    log = script.with_suffix(".log")
    log.touch()
    variables = {
        "LD_PRELOAD": faults.INJECTOR,
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "FAULT_LOG": log,
        "FAULT_CALL": fault.call,
        "FAULT_PATH": fault.path,
        "FAULT_FIRST": fault.first,
        "FAULT_LAST": 2**62 if fault.persists else fault.first,
        "FAULT_DELAY_MS": fault.delay_ms,
        "FAULT_SIGNAL": int(fault.signal),
    }
    settings = shlex.join(f"{name}={value}" for name, value in variables.items())
    script.write_text(
        f"#!/bin/sh\nif {when}; then export {settings} FAULT_RANK=$PMIX_RANK; fi\n"
        f'exec {shlex.quote(qdist.BINARY)} "$@"\n'
    )
    script.chmod(0o755)
    return script


def ranks_that_called(script, call):
    lines = map(str.split, script.with_suffix(".log").read_text().splitlines())
    return {int(rank) for name, rank, *_ in lines if name == call}
