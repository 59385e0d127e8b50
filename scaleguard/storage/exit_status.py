"""Records the exit status of a process whose run lasted until its exit.

Python's exit handlers cannot see it.
"""

import contextlib
import ctypes
import os
from pathlib import Path

from .documents import require_plain_file

EXIT_STATUS_FILE = "exit-status"


def record_exit_status(folder: Path) -> None:
    """Have glibc write the status as one byte, once Python has ended."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.fopen.restype = ctypes.c_void_p
        if file := libc.fopen(os.fsencode(folder / EXIT_STATUS_FILE), b"we"):
            libc.on_exit(libc.fputc, ctypes.c_void_p(file))


def read_exit_status(folder: Path) -> int:
    """The recorded exit status, or 0 where none was recorded."""
    with contextlib.suppress(OSError):
        if require_plain_file(folder / EXIT_STATUS_FILE) == 1:
            return (folder / EXIT_STATUS_FILE).read_bytes()[0]
    return 0
