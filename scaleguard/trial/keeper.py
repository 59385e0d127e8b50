"""Runs a trial's command, ends every process that it has started, and undoes their changes to files.

    keeper.py JOURNAL OWNER COMMAND...

That happens when the command ends, or when this program's standard input closes, which it also does if the
parent is killed. The exit status is the command's. OWNER is the descriptor from `undo.owning`. It is "-" for
a rank that a scheduler has started, whose changes the first keeper undoes.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil

from scaleguard.autostart.environment import TRIAL, UNHELD
from scaleguard.trial import syscalls
from scaleguard.trial.audit import require_visible
from scaleguard.trial.journal import Journal
from scaleguard.trial.undo import TOUCH_S, remove_unshared, undo

POLL_S = 0.05
# A launcher gets this long to pass SIGTERM on to its processes on other machines.
TERMINATE_S = 3.0
# A process that is stuck in a driver cannot be killed, and is given up after this many tries.
KILLS = 10
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def keep(journal: Journal, command: list[str], owner: int | None) -> int:
    is_first = owner is not None
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # Processes that lose their parent then become children of this one.
    told_to_end: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: told_to_end.append(number))
    child, status = _start(journal, command, is_first), -signal.SIGTERM
    if owner is not None:
        threading.Thread(target=_keep_touching, args=(owner,), daemon=True).start()
    while not told_to_end and not select.select([sys.stdin] * is_first, [], [], POLL_S)[0]:
        while (ended := os.waitpid(-1, os.WNOHANG))[0] not in (0, child):
            pass  # The command may be waiting for that orphan to be gone.
        if ended[0]:
            status = os.waitstatus_to_exitcode(ended[1])
            break
    for ending, patience_s in ((signal.SIGTERM, TERMINATE_S), *[(signal.SIGKILL, 1.0)] * KILLS):
        for process in (left := psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.send_signal(ending)
        psutil.wait_procs(left, patience_s)
    return 128 - status if status < 0 else status


def _start(journal: Journal, command: list[str], is_first: bool) -> int:
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        try:
            _become(journal, command, is_first, theirs)
        except OSError as error:
            print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        finally:
            os._exit(127)
    theirs.close()
    for listener in socket.recv_fds(ours, 1, 1)[1]:
        threading.Thread(target=syscalls.serve, args=(listener, journal), daemon=True).start()
    return child


def _become(journal: Journal, command: list[str], is_first: bool, keeper: socket.socket) -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program inherits that.
        signal.signal(number, signal.SIG_DFL)
    if is_first:
        os.setsid()  # A command that signals its whole process group then does not end the keeper.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ[TRIAL] = str(journal.folder)
    try:
        listener = syscalls.hold_changes()
    except OSError as error:
        journal.remark(f"only Python's own writes were undone, since seccomp failed: {error.strerror}")
        os.environ[UNHELD] = "1"
        require_visible(command, journal)
    else:
        socket.send_fds(keeper, [b"."], [listener])
    os.execvp(command[0], command)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _keep_touching(owner: int) -> None:
    while True:
        os.utime(owner)
        time.sleep(TOUCH_S)


def main(folder: str, owner: str, *command: str) -> int:
    journal = Journal(Path(folder))
    if owner == "-":
        status = keep(journal, list(command), None)
        remove_unshared(journal.folder)
        return status
    os.set_inheritable(int(owner), False)
    try:
        return keep(journal, list(command), int(owner))
    finally:
        undo(journal.folder.parent)


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stderr.flush()
    os._exit(status)  # The thread that answers system calls never ends.
