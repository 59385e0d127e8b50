"""What CUDA's caching allocator has counted."""

import time
from dataclasses import dataclass

from ..core.instrument import Instrument, Rank
from .clock import DeviceClock

# Reading the allocator's statistics builds a large dictionary, so it is done only this often.
PAUSE_S = 2.0


@dataclass(frozen=True)
class AllocatorReading:
    retries: int = 0  # how often it has emptied its cache to find room
    allocated_bytes: int | None = None  # in the tensors that outlive a step
    peak_bytes: int = 0
    reserved_bytes: int = 0
    device_bytes: int = 0


class Allocator(Instrument):
    """Reads the allocator's statistics on the training thread, between two steps.

    torch holds the GIL while it waits for the allocator's lock. So a read from a background thread would
    freeze the process for as long as the training thread is stuck in the allocator.
    """

    def __init__(self, rank: Rank, clock: DeviceClock) -> None:
        super().__init__(rank)
        cuda, index = clock.cuda, clock.index
        self.latest: AllocatorReading | None = None
        self._cuda, self._index, self._due = cuda, index, 0.0
        self._device_bytes = getattr(cuda.get_device_properties(index), "total_memory", 0)

    def step_ends(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + PAUSE_S
            stats = self._cuda.memory_stats_as_nested_dict(self._index)
            allocated = stats.get("allocated_bytes", {}).get("all", {})
            self.latest = AllocatorReading(
                retries=stats.get("num_alloc_retries", 0),
                allocated_bytes=allocated.get("current"),
                peak_bytes=allocated.get("peak", 0),
                reserved_bytes=stats.get("reserved_bytes", {}).get("all", {}).get("current", 0),
                device_bytes=self._device_bytes,
            )
