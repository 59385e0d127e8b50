"""Has Linux hold a process's chosen system calls until another process answers. It needs no privilege."""

import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

# By machine: the architecture's number in a filter, and the number of the call `seccomp`.
MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
OLDEST_KERNEL = (5, 5)  # the first that can let a held call go on
# io_uring changes files without system calls. Libraries do without it where it is missing.
IO_URING_SETUP = 425

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _HOLD, _MISSING = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_SET_FILTER, _NO_NEW_PRIVILEGES = 1, 38
# _KEEP_SPECULATION keeps old kernels from slowing the process, and _UNINTERRUPTED keeps signals from failing
# a held call.
_KEEP_SPECULATION, _NEW_LISTENER, _UNINTERRUPTED = 4, 8, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")


@dataclass(frozen=True)
class HeldCall:
    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


def hold_calls(calls: Mapping[int, tuple[int, int] | None]) -> int:
    """Hold these calls of this thread and its descendants, and return the descriptor that receives them.

    A call with an argument's index and a mask is held only if that argument has one of the mask's bits.
    Raises OSError where the kernel cannot do it.
    """
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if sys.platform != "linux" or platform.machine() not in MACHINES or version < OLDEST_KERNEL:
        raise OSError(errno.ENOSYS, "it needs Linux 5.5 on x86-64 or ARM64")
    architecture, seccomp = MACHINES[platform.machine()]
    steps = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _MISSING)]
    steps += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_EQUAL, 0, 1, IO_URING_SETUP), (_RETURN, 0, 0, _MISSING)]
    for number, condition in calls.items():
        then = [(_RETURN, 0, 0, _HOLD)]
        if condition:
            test = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * condition[0]), (_IF_ANY_BIT, 0, 1, condition[1])]
            then = [*test, *then, (_RETURN, 0, 0, _ALLOW)]
        steps += [(_IF_EQUAL, 0, len(then), number), *then]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, libc = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None, use_errno=True)
    flags = _KEEP_SPECULATION | _NEW_LISTENER | _UNINTERRUPTED * (version >= (5, 19))
    install = partial(libc.syscall, *map(ctypes.c_long, (seccomp, _SET_FILTER, flags)), program)
    listener: int = install()
    if listener < 0 and ctypes.get_errno() == errno.EACCES:  # An ordinary user must first give up setuid.
        libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        listener = install()
    if listener < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return listener


def receive(listener: int) -> HeldCall:
    """The next held call. Raises OSError where its caller has been killed or interrupted meanwhile."""
    fcntl.ioctl(listener, _RECEIVE, buffer := bytearray(_NOTIFICATION.size))
    call, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    return HeldCall(call, thread, number, tuple(arguments))


def answer(listener: int, call: HeldCall, error: int = 0, skip: bool = False) -> None:
    """Let the call go on, fail with `error`, or succeed without effect. Raises OSError as `receive` does."""
    fcntl.ioctl(
        listener, _SEND, bytearray(struct.pack("QqiI", call.id, 0, -error, 0 if error or skip else _CONTINUE))
    )
