"""Reads what Linux has counted for this process's TCP connections.

Only `getsockopt`, `getsockname` and `getpeername` are called, on the descriptors as they are. A Python socket
object is never made: it could change a descriptor's blocking mode, and closing even a duplicate drops the
process's locks on a file that has taken the number meanwhile.
"""

import ctypes
import os
import socket
import struct
import sys
import zlib
from functools import cache
from typing import Any, NamedTuple

# These are bytes_acked, delivery_rate, busy_time and rwnd_limited of `struct tcp_info`, since Linux 4.10.
_TCP_INFO = struct.Struct("=120xQ32xQQQ")
_SOCKADDR_BYTES = 28
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


class Sent(NamedTuple):
    bytes: int
    bytes_per_s: int  # the kernel's latest sample of the rate at which data arrives
    busy_us: int
    blocked_us: int


class Ends(NamedTuple):
    """Checksums of a connection's two addresses, and the ports that tell it from others between them."""

    local: int
    peer: int
    ports: bytes


def descriptors() -> list[int]:
    try:
        return list(map(int, os.listdir("/proc/self/fd"))) if sys.platform == "linux" else []
    except OSError:
        return []


def sent_on(descriptor: int) -> Sent | None:
    """The kernel's counters for a TCP socket.

    None if `descriptor` is none, or the kernel does not time it.
    """
    info, size = ctypes.create_string_buffer(_TCP_INFO.size), ctypes.c_uint(_TCP_INFO.size)
    failed = _libc().getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return None if failed or size.value < _TCP_INFO.size else Sent(*_TCP_INFO.unpack(info))


def ends_of(descriptor: int) -> Ends | None:
    """The two ends of a connection, or None unless `descriptor` is connected to another host."""
    peer = _address(_libc().getpeername, descriptor)
    local = peer and _address(_libc().getsockname, descriptor)
    if not peer or not local or peer[0] == local[0] or (len(peer[0]) == 4 and peer[0][0] == 127):
        return None
    return Ends(zlib.crc32(local[0]), zlib.crc32(peer[0]), local[1] + peer[1])


def _address(call: Any, descriptor: int) -> tuple[bytes, bytes] | None:
    buffer, size = ctypes.create_string_buffer(_SOCKADDR_BYTES), ctypes.c_uint(_SOCKADDR_BYTES)
    if call(descriptor, buffer, ctypes.byref(size)):
        return None
    raw = buffer.raw
    family, port = int.from_bytes(raw[:2], sys.byteorder), raw[2:4]
    if family == socket.AF_INET6:
        return raw[8:24].removeprefix(_MAPPED_IPV4), port
    return (raw[4:8], port) if family == socket.AF_INET else None


@cache
def _libc() -> ctypes.PyDLL:
    """libc, loaded so that its calls keep the GIL.

    Each takes a microsecond; regaining the GIL can take 5 ms.
    """
    return ctypes.PyDLL(None)
