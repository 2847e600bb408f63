"""Runs the program with its stderr on a pseudo-terminal."""

import contextlib
import os
import pty
import termios
from concurrent.futures import ThreadPoolExecutor

from support import qdist


def _read_until_closed(fd):
    shown = b""
    # Linux ends a terminal's output with EIO.
    with contextlib.suppress(OSError):
        while chunk := os.read(fd, 4096):
            shown += chunk
    return shown.decode()


def run(*arguments, **options):
    """The result's stderr has the program's own carriage returns only."""
    screen, device = pty.openpty()
    modes = termios.tcgetattr(device)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(device, termios.TCSANOW, modes)
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(_read_until_closed, screen)
        try:
            result = qdist.run(*arguments, stderr=device, **options)
        finally:
            os.close(device)
        result.stderr = shown.result()
    os.close(screen)
    return result
