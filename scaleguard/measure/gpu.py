"""What is read of a CUDA device outside the clock: its identity, its memory's speed and its allocator."""

import ctypes
import time
import uuid
from typing import Any

import torch

# Reading the allocator's statistics builds a large dictionary, so it is done only this often.
ALLOCATOR_PAUSE_S = 2.0


def uuid_of(index: int) -> str:
    """The device's UUID, or "" where it cannot be had. torch 2.4 does not give it, but the driver does."""
    if known := getattr(torch.cuda.get_device_properties(index), "uuid", None):
        return str(known)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ""
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    failed = driver.cuDeviceGet(ctypes.pointer(device), index) or driver.cuDeviceGetUuid(raw, device)
    return "" if failed else str(uuid.UUID(bytes=raw.raw))


def copy_bytes_per_s(properties: Any) -> float:
    """The most that a copy within the device can move, or 0 where torch does not give the memory's figures.

    The memory transfers twice in each cycle, and a copy both reads and writes, so the two factors cancel.
    """
    khz, bits = (getattr(properties, name, 0) for name in ("memory_clock_rate", "memory_bus_width"))
    return 1000 * khz * bits / 8


class AllocatorRetries:
    """Counts how often the allocator has emptied its cache to find room.

    torch holds the GIL while it waits for the allocator's lock. From a background thread that would freeze
    the process for as long as the training thread is stuck in the allocator, so the training thread asks,
    between two steps.
    """

    def __init__(self, cuda: Any, index: int | None) -> None:
        self.count: int | None = None
        self._cuda, self._index, self._due = cuda, index, 0.0

    def look(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + ALLOCATOR_PAUSE_S
            self.count = self._cuda.memory_stats_as_nested_dict(self._index).get("num_alloc_retries", 0)
