"""The training thread's time on a core. Compared with the wall time, it tells computing from blocking."""

import time

from . import StepColumn

# Reading this clock is a system call that may deschedule the thread, so very short steps share one reading.
MIN_PAUSE_S = 0.02


class CpuTime(StepColumn):
    name = "cpu_ms"

    def __init__(self) -> None:
        self._began, self._due = time.thread_time(), 0.0

    def step_ends(self) -> float:
        if (now := time.perf_counter()) < self._due:
            return 0.0
        self._due = now + MIN_PAUSE_S
        began, self._began = self._began, time.thread_time()
        return 1000 * max(self._began - began, 0)
