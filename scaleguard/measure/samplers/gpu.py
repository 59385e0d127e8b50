"""A GPU's load, clock, throttling and memory. NVML, unlike CUDA, is safe to ask during graph capture."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...background.retry import Retry
from ..gpu.allocator import AllocatorReading
from . import Sampled, Sampler

# These are NVML's nvmlClocksEventReason bits. Idle and application clocks are no throttling.
REASONS = {
    0x04: "the power cap",
    0x08: "hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "the power brake",
}


class Gpu(Sampler):
    """Reads NVML. Its numbers are running sums, so that any two readings give the mean between them."""

    interval_s = 0.0
    levels = ("gpu_memory_bytes", "gpu_memory_left_bytes")

    def __init__(self, rank: Sampled, nvml: Any = None, now: Callable[[], float] = time.monotonic) -> None:
        super().__init__(rank)
        self._sums: Counter[str] = Counter()
        self._handle, self._now, self._read_at = None, now, now()
        self._highest_mhz = 0
        if rank.device.kind != "cuda":
            return
        if nvml is None:
            import pynvml as nvml  # type: ignore[no-redef]
        self._nvml, self._retry = nvml, Retry(now)

    def read(self) -> dict[str, float]:
        if self.rank.device.kind != "cuda":
            return {}
        if self._retry.due:
            try:
                self._add_sample()
                self._retry = Retry(self._now)
            except self._nvml.NVMLError:  # The driver is busy or missing, or this is a MIG slice.
                self._retry.failed()
        readings: dict[str, float] = dict(self._sums)
        if allocator := self.rank.allocator():
            readings["gpu.allocator_retries"] = allocator.retries
            if allocator.allocated_bytes is not None:
                readings["gpu_memory_bytes"] = allocator.allocated_bytes
                # A step runs out of memory at its peak.
                readings["gpu_memory_left_bytes"] = max(self._room(allocator) - allocator.peak_bytes, 0)
        return readings

    def _room(self, allocator: AllocatorReading) -> int:
        """How many bytes the allocator could hold, beside the contexts and the other processes."""
        if self._handle is not None:
            with contextlib.suppress(self._nvml.NVMLError):
                return int(self._nvml.nvmlDeviceGetMemoryInfo(self._handle).free) + allocator.reserved_bytes
        return allocator.device_bytes

    def _add_sample(self) -> None:
        nvml = self._nvml
        if self._handle is None:
            nvml.nvmlInit()
            self._handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{self.rank.device.uuid.removeprefix('GPU-')}")
        handle = self._handle
        busy = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        self._highest_mhz = self._highest_mhz or nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)
        mhz = nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)
        try:
            bits = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        except nvml.NVMLError_FunctionNotFound:  # Drivers before 535 have only its deprecated forerunner.
            bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        # The intervals vary, so a reading is weighted by the time since the last one, unless that one failed.
        before, self._read_at = self._read_at, self._now()
        seconds = 0.0 if self._retry.failures else self._read_at - before
        self._sums.update({"gpu.seconds": seconds, "gpu.busy_s": seconds * busy / 100})
        self._sums.update({"gpu.samples": 1, "gpu.clock_share": mhz / max(self._highest_mhz, 1)})
        self._sums.update({f"gpu.throttled.{reason}" for bit, reason in REASONS.items() if bits & bit})
