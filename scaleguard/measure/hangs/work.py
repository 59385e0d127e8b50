"""Tells a process that works without any sign of progress from one that only waits."""

import contextlib
import sys
import time

import psutil

# A process counts as busy if it uses this share of a core, or reads and writes files at this rate.
BUSY_CORES, BUSY_BYTES_PER_S = 0.2, 100_000


class Work:
    """Measures this process's and its children's file I/O and CPU time, less the calling thread's CPU."""

    def __init__(self) -> None:
        self._before = _done()

    def since(self) -> tuple[bool, bool]:
        """Whether they have been computing, and whether they have been reading or writing files."""
        seconds, cpu_s, moved_bytes = (now - then for now, then in zip(_done(), self._before, strict=True))
        return cpu_s > BUSY_CORES * seconds, moved_bytes > BUSY_BYTES_PER_S * seconds


def _done() -> tuple[float, float, float]:
    own, cpu_s, moved_bytes = psutil.Process(), -time.thread_time(), 0
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            cpu_s += sum(process.cpu_times()[:4])
            if sys.platform == "linux":
                counters = process.io_counters()
                moved_bytes += counters.read_bytes + counters.write_chars
    return time.monotonic(), cpu_s, moved_bytes
