"""A GPU's load, clock and throttling. They come from NVML, which unlike CUDA is safe during graph capture."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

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
    """Its numbers are sums over the samples, so that any two readings give the mean between them."""

    interval_s = 0.0

    def __init__(self, rank: Sampled, nvml: Any = None, now: Callable[[], float] = time.monotonic) -> None:
        super().__init__(rank)
        self._sums: Counter[str] = Counter()
        self._handle, self._now, self._read_at = None, now, now()
        if rank.device.kind != "cuda":
            return
        if nvml is None:
            import pynvml as nvml  # type: ignore[no-redef]
        self._nvml = nvml
        try:
            nvml.nvmlInit()
            self._handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{rank.device.uuid.removeprefix('GPU-')}")
            self._highest_mhz = nvml.nvmlDeviceGetMaxClockInfo(self._handle, nvml.NVML_CLOCK_SM)
        except nvml.NVMLError:  # The container has no driver library, or this is a MIG slice.
            self._handle = None

    def read(self) -> dict[str, float]:
        if self.rank.device.kind != "cuda":
            return {}
        if self._handle is not None:
            try:
                self._add_sample()
            except self._nvml.NVMLError:
                self._handle = None
        retries = self.rank.allocator_retries()
        return {**self._sums, **({} if retries is None else {"gpu.allocator_retries": retries})}

    def _add_sample(self) -> None:
        nvml, handle = self._nvml, self._handle
        busy = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        mhz = nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)
        try:
            bits = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        except nvml.NVMLError_FunctionNotFound:  # Drivers before 535 have only its deprecated forerunner.
            bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        # A young run is read more often, so each reading counts for the time since the last.
        before, self._read_at = self._read_at, self._now()
        self._sums.update(
            {
                "gpu.samples": 1,
                "gpu.seconds": (seconds := self._read_at - before),
                "gpu.busy_s": seconds * busy / 100,
                "gpu.clock_share": mhz / max(self._highest_mhz, 1),
            }
        )
        self._sums.update({f"gpu.throttled.{reason}" for bit, reason in REASONS.items() if bits & bit})
