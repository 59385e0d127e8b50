"""Turns this process into the user's command, so that signals and the exit status are the command's own."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from ..paths import hide_from_git
from .environment import APPLY, OF_TUNE, switched_on
from .marker import FIRST_PROCESS, MARKER, PREFIX, say_if_nothing_trained

# The processes of these launchers may run on other machines, which share only the working folder.
CLUSTER_LAUNCHERS = ("srun", "salloc", "mpirun", "mpiexec", "deepspeed", "horovodrun")
POLL_S = 0.05


def become(command: Sequence[str], measured: bool, settings: str | None = None) -> NoReturn:
    """Replaces this process with `command`, or raises OSError. `settings` are those to apply, as JSON."""
    for name in OF_TUNE:
        os.environ.pop(name, None)
    if measured:
        os.environ.update(switched_on(os.environ) | ({APPLY: settings} if settings else {}))
        # Without the marker, only the message that nothing trained is lost.
        with contextlib.suppress(OSError):
            _leave_marker(command)
    # Python ignores these two, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))


def _leave_marker(command: Sequence[str]) -> None:
    on_a_cluster = "SLURM_JOB_ID" in os.environ or os.path.basename(command[0]) in CLUSTER_LAUNCHERS
    path = tempfile.mkdtemp(prefix=PREFIX, dir=os.getcwd() if on_a_cluster else None)
    hide_from_git(Path(path))
    os.environ.update({MARKER: path, FIRST_PROCESS: str(os.getpid())})
    watched = psutil.Process()
    # The second fork keeps the watcher from being a child of the command, which might wait for it.
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        if not os.fork():
            _watch(watched, path)
    finally:
        os._exit(0)


def _watch(command: psutil.Process, marker: str) -> None:
    """Prints a message if `command` ends without having trained, and returns as soon as something trains.

    It covers a command that cannot print that itself, because it is not Python or was killed.
    """
    os.setsid()
    os.closerange(0, 2)
    with contextlib.suppress(psutil.Error):
        while os.path.exists(marker) and command.is_running() and command.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_S)
    say_if_nothing_trained()
