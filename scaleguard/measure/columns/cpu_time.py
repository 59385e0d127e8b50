"""The training thread's time on a core. Beside the wall time, it tells computing from blocking."""

import time

from . import StepColumn


class CpuTime(StepColumn):
    name = "cpu_ms"

    def __init__(self) -> None:
        self._began = time.thread_time()

    def step_ends(self) -> float:
        began, self._began = self._began, time.thread_time()
        return 1000 * max(self._began - began, 0)
