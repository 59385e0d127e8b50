"""Samples a GPU off the training thread, through NVML, which unlike CUDA is safe during graph capture."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..records.facts import GpuCounters

# NVML's nvmlClocksEventReason bits. Idle and application clocks are no throttling.
REASONS = {
    0x04: "the power cap",
    0x08: "hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "the power brake",
}


class GpuSampler:
    """`nvml` is the `pynvml` module, and `retries` reads the allocator's count of retries."""

    def __init__(self, nvml: Any, uuid: str, retries: Callable[[], int]) -> None:
        self._nvml, self._retries = nvml, retries
        self._first_retries = retries()
        self._samples = 0
        self._utilisation = self._clock_share = 0.0
        self._throttled: Counter[str] = Counter()
        try:
            nvml.nvmlInit()
            self._handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.removeprefix('GPU-')}")
            self._highest_mhz = nvml.nvmlDeviceGetMaxClockInfo(self._handle, nvml.NVML_CLOCK_SM)
        except nvml.NVMLError:  # no driver library in the container, or a MIG slice
            self._handle = None

    def sample(self) -> GpuCounters:
        if self._handle is not None:
            try:
                self._read()
            except self._nvml.NVMLError:
                self._handle = None
        samples = self._samples
        return GpuCounters(
            samples=samples,
            utilisation=self._utilisation / samples if samples else 0.0,
            clock_share=self._clock_share / samples if samples else 1.0,
            throttled=dict(self._throttled),
            allocator_retries=self._retries() - self._first_retries,
        )

    def _read(self) -> None:
        nvml, handle = self._nvml, self._handle
        busy = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        mhz = nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)
        bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        self._samples += 1
        self._utilisation += busy / 100
        self._clock_share += mhz / max(self._highest_mhz, 1)
        self._throttled.update({reason for bit, reason in REASONS.items() if bits & bit})
