"""Turns the timing of collectives on and off between updates, as the budget says."""

import time
from typing import Any

from ...records.steps import Flag
from ..core.instrument import Instrument, Rank
from .budget import Budget
from .calls import Collectives


class Schedule(Instrument):
    """Switches the timing. A timed step is timed from its own fetch until the next step's batch has come."""

    def __init__(self, rank: Rank, collectives: Collectives, warmup_steps: int) -> None:
        super().__init__(rank)
        self._collectives, self._warmup_steps, self._budget = collectives, warmup_steps, Budget()
        self._times_next, self._has_updated = True, False
        self._decided_in = 0
        self._began, self._calls_before = time.perf_counter(), 0  # as the update began

    def fetch_begins(self) -> None:
        recorder, collectives = self.recorder, self._collectives
        if self._decided_in == recorder.steps or recorder.thread is None:
            return
        self._decided_in, now = recorder.steps, time.perf_counter()
        self._has_updated |= bool(recorder.flags & Flag.UPDATED)
        if self._has_updated and recorder.flags & (Flag.BACKWARD | Flag.UPDATED) == Flag.BACKWARD:
            return  # The gradients are being accumulated.
        if recorder.steps > self._warmup_steps:
            was_timed = self._times_next
            self._times_next = self._budget.times_next(
                recorder.steps, now - self._began, collectives.calls - self._calls_before
            )
            if self._times_next and not was_timed:
                collectives.start_timing()
        self._began, self._calls_before = now, collectives.calls

    def step_ends(self) -> None:
        self.fetch_begins()

    def step_begins(self, batch: Any) -> None:
        if not self._times_next:
            self.recorder.flag(Flag.ESTIMATED)
            self._collectives.stop_timing(self._budget.takes_kernels_out)
