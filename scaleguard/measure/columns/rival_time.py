"""The time on a core of the rank's other threads that compete for the GIL."""

from ...records.steps import RIVAL_MS
from ..stacks.rivals import RIVAL_THREADS
from . import StepColumn


class RivalTime(StepColumn):
    name = RIVAL_MS

    def __init__(self) -> None:
        RIVAL_THREADS.clear()

    def step_ends(self) -> float:
        return 1000 * RIVAL_THREADS.new_cpu_s()
