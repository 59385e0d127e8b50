"""What is read of a CUDA device outside the clock: its identity and its memory's speed."""

import ctypes
import uuid
from typing import Any

import torch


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
