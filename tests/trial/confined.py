"""Runs a command with less than the tests have: confined.py (container | old-kernel) COMMAND...

As in a container without privileges, it has no capability, and can neither mount nor make a namespace. On an
old kernel, it cannot have system calls held either.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

# By machine: mount, unshare and setns, and then seccomp.
NUMBERS = {"x86_64": (165, 272, 308, 317), "aarch64": (40, 97, 268, 277)}
LOAD, IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
DROP_FROM_BOUNDS, NO_NEW_PRIVILEGES, SET_SECCOMP = 24, 38, 22

libc, steps = ctypes.CDLL(None), [(LOAD, 0, 0, 0)]
for number in NUMBERS[platform.machine()][: 4 if sys.argv[1] == "old-kernel" else 3]:
    steps += [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | errno.EPERM)]
steps.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
for capability in range(64):
    libc.prctl(DROP_FROM_BOUNDS, capability, 0, 0, 0)
assert libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
assert libc.prctl(SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
