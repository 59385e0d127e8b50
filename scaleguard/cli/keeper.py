"""Runs a command, and ends every process that it has started: keeper.py COMMAND...

That happens when the command ends, or when this program's standard input closes, which it also does if the
parent is killed. The exit status is the command's. It is run as a file, and imports nothing of ScaleGuard.
"""

import contextlib
import ctypes
import select
import signal
import subprocess
import sys

import psutil

POLL_S = 0.05
# A launcher gets this long to pass SIGTERM on to its processes on other machines.
TERMINATE_S = 3.0
# A process that is stuck in a driver cannot be killed, and is given up after this many tries.
KILLS = 10
PR_SET_CHILD_SUBREAPER = 36


def keep(command: list[str]) -> int:
    if sys.platform == "linux":  # Processes that lose their parent then become children of this one.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    told_to_end: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: told_to_end.append(number))
    try:
        # In a session of its own, a command that signals its whole process group does not end this one.
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while child.poll() is None and not told_to_end and not select.select([sys.stdin], [], [], POLL_S)[0]:
        pass
    status = -signal.SIGTERM if child.returncode is None else child.returncode
    for ending, patience_s in ((signal.SIGTERM, TERMINATE_S), *[(signal.SIGKILL, 1.0)] * KILLS):
        for process in (left := psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.send_signal(ending)
        psutil.wait_procs(left, patience_s)
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))
