"""Tells the journal of each system call by which a trial changes a file, before the kernel carries it out.

This sees native libraries, shells and other programs too. Calls that only read are never held.
"""

import contextlib
import ctypes
import errno
import os
import platform
import select
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from . import seccomp
from .journal import SHARED_MEMORY, WRITING, Journal, OurOwn, resolved

WORKING_FOLDER, MAX_PATH_BYTES = -100, 4096
# A process finds out that its calls are held by removing this path, which then fails with this error.
PROBE_PATH, PROBE_ERROR = "/proc/scaleguard-trial", errno.EALREADY

WRITE, CREATE, REMOVE, ATTRIBUTES, RENAME = range(5)


@dataclass(frozen=True)
class _Call:
    numbers: tuple[int, int | None]  # on x86-64 and on ARM64
    effect: int
    # For each path, the indices of two arguments: the descriptor that it is relative to, and its text.
    paths: tuple[tuple[int | None, int | None], ...]
    flags: int | None = None  # the index of the flags, for a call that may open for reading alone


CALLS = {
    "open": _Call((2, None), WRITE, ((None, 0),), flags=1),
    "openat": _Call((257, 56), WRITE, ((0, 1),), flags=2),
    "openat2": _Call((437, 437), WRITE, ((0, 1),)),
    "creat": _Call((85, None), WRITE, ((None, 0),)),
    "truncate": _Call((76, 45), WRITE, ((None, 0),)),
    "unlink": _Call((87, None), REMOVE, ((None, 0),)),
    "unlinkat": _Call((263, 35), REMOVE, ((0, 1),)),
    "rmdir": _Call((84, None), REMOVE, ((None, 0),)),
    "mkdir": _Call((83, None), CREATE, ((None, 0),)),
    "mkdirat": _Call((258, 34), CREATE, ((0, 1),)),
    "mknod": _Call((133, None), CREATE, ((None, 0),)),
    "mknodat": _Call((259, 33), CREATE, ((0, 1),)),
    "link": _Call((86, None), CREATE, ((None, 1),)),
    "linkat": _Call((265, 37), CREATE, ((2, 3),)),
    "symlink": _Call((88, None), CREATE, ((None, 1),)),
    "symlinkat": _Call((266, 36), CREATE, ((1, 2),)),
    "rename": _Call((82, None), RENAME, ((None, 0), (None, 1))),
    "renameat": _Call((264, 38), RENAME, ((0, 1), (2, 3))),
    "renameat2": _Call((316, 276), RENAME, ((0, 1), (2, 3))),
    "chmod": _Call((90, None), ATTRIBUTES, ((None, 0),)),
    "fchmod": _Call((91, 52), ATTRIBUTES, ((0, None),)),
    "fchmodat": _Call((268, 53), ATTRIBUTES, ((0, 1),)),
    "fchmodat2": _Call((452, 452), ATTRIBUTES, ((0, 1),)),
    "chown": _Call((92, None), ATTRIBUTES, ((None, 0),)),
    "fchown": _Call((93, 55), ATTRIBUTES, ((0, None),)),
    "fchownat": _Call((260, 54), ATTRIBUTES, ((0, 1),)),
    "utimes": _Call((235, None), ATTRIBUTES, ((None, 0),)),
    "utimensat": _Call((280, 88), ATTRIBUTES, ((0, 1),)),
}
_BY_NUMBER = {
    number: call for call in CALLS.values() if (number := call.numbers[platform.machine() == "aarch64"])
}


def hold_changes() -> int:
    """As `seccomp.hold_calls`, for every call that can change a file."""
    return seccomp.hold_calls(
        {number: None if call.flags is None else (call.flags, WRITING) for number, call in _BY_NUMBER.items()}
    )


def are_changes_held() -> bool:
    try:
        os.rmdir(PROBE_PATH)
    except OSError as error:
        return error.errno == PROBE_ERROR
    return False


def serve(listener: int, journal: Journal) -> None:
    """Answer the held calls until no process is left. If this process dies, all such calls fail."""
    events = select.poll()
    events.register(listener, select.POLLIN)
    # A signal can fail a call that has not been received yet, so copying a large file must not hold that up.
    with ThreadPoolExecutor(1) as keeping:
        while events.poll()[0][1] & select.POLLIN:
            with contextlib.suppress(OSError):
                held = seccomp.receive(listener)
                _look_at(held, listener, journal, keeping.submit)


def _look_at(held: seccomp.HeldCall, listener: int, journal: Journal, later: Callable[..., object]) -> None:
    call = _BY_NUMBER[held.number]
    try:
        paths = _paths(held, call)
    except OSError as error:
        why = f"the path that process {held.thread} would change could not be read: {error.strerror}"
        # Where the process has given a wrong address or descriptor, the kernel would refuse the call too.
        is_wrong = error.errno in (errno.EIO, errno.ENOENT, errno.ESRCH)
        return seccomp.answer(listener, held, errno.EBADF if is_wrong else journal.refuse(why).errno or 0)
    if paths == [PROBE_PATH]:
        return seccomp.answer(listener, held, PROBE_ERROR)
    if all(SHARED_MEMORY.fullmatch(path) for path in paths):
        return seccomp.answer(listener, held)
    later(_keep_and_answer, held, call, paths, listener, journal)


def _keep_and_answer(
    held: seccomp.HeldCall, call: _Call, paths: list[str], listener: int, journal: Journal
) -> None:
    error: int | None = errno.EIO
    skip = False
    try:
        real = [resolved(path, follow=call.effect in (WRITE, ATTRIBUTES)) for path in paths]
        if not _sees_our_files(held.thread, paths[0]):
            raise journal.refuse(f"it would change {paths[0]} inside a container: start ScaleGuard in there")
        if call.effect == RENAME:
            journal.before_rename(*real)
        elif call.effect == WRITE:
            flags = 0 if call.flags is None else held.arguments[call.flags]
            journal.before_write(real[0], truncates=flags & (os.O_TRUNC | os.O_EXCL) == os.O_TRUNC)
        elif call.effect == CREATE:
            journal.before_create(real[0])
        else:
            (journal.before_remove if call.effect == REMOVE else journal.before_change)(real[0])
        error = 0
    except OurOwn:
        error, skip = 0, True
    except OSError as refusal:
        error = refusal.errno
    finally:
        seccomp.answer(listener, held, errno.EIO if error is None else error, skip)


def _paths(held: seccomp.HeldCall, call: _Call) -> list[str]:
    """The absolute paths that the call would change, in a form that is valid in this process."""
    process, paths = f"/proc/{held.thread}", []
    memory = os.open(f"{process}/mem", os.O_RDONLY)
    try:
        # The flags of `openat2` lie in memory, where the kernel's filter cannot look.
        if (
            call is CALLS["openat2"]
            and not int.from_bytes(os.pread(memory, 8, held.arguments[2]), "little") & WRITING
        ):
            return []
        for base_at, text_at in call.paths:
            address = 0 if text_at is None else held.arguments[text_at]
            text = (
                os.fsdecode(os.pread(memory, MAX_PATH_BYTES, address).partition(b"\0")[0]) if address else ""
            )
            base = WORKING_FOLDER if base_at is None else ctypes.c_int(held.arguments[base_at]).value
            if not text.startswith("/"):
                folder = os.readlink(f"{process}/cwd" if base == WORKING_FOLDER else f"{process}/fd/{base}")
                if not folder.startswith("/") or folder.endswith(" (deleted)"):  # It has no name to restore.
                    return []
                text = os.path.join(folder, text) if text else folder
            paths.append(_as_seen_by(process, text))
    finally:
        os.close(memory)
    return paths


def _as_seen_by(process: str, path: str) -> str:
    """Rewrites a path such as /proc/self or /dev/stdout, which differs by process, to that of `process`."""
    own = {"/proc/self/": "/", "/proc/thread-self/": "/", "/dev/fd/": "/fd/"}
    own |= {f"/dev/{name}": f"/fd/{at}" for at, name in enumerate(("stdin", "stdout", "stderr"))}
    return next((process + own[start] + path[len(start) :] for start in own if path.startswith(start)), path)


def _sees_our_files(thread: int, path: str) -> bool:
    """Whether `path` is the same in the thread as here, as in a container it may not be."""
    process = f"/proc/{thread}"
    if all(os.path.samefile(f"{process}/{part}", f"/proc/self/{part}") for part in ("root", "ns/mnt")):
        return True
    while not os.path.exists(f"{process}/root{path}"):
        path = os.path.dirname(path)
    is_device = path.startswith(("/proc/", "/dev/")) and not path.startswith("/dev/shm")
    return is_device or (os.path.exists(path) and os.path.samefile(f"{process}/root{path}", path))
