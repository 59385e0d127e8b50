"""Chooses the steps whose collectives are timed, so that timing them takes a bounded share of the run.

The choice is made for whole updates, with all the steps that accumulate towards one. The ranks do not talk
about it. An update's first step gives it a number between 0 and 1, and each rank times those under its own
share, so all time those of the rank with the smallest share.
"""

import statistics
from collections import deque

BUDGET = 0.002
# These are the costs of timing one collective, of passing one on, and of taking the kernels out and in again.
CALL_S, PASS_S, SWITCH_S = 0.00012, 0.000015, 0.001
# A close look times every update. It lasts for this many, and then until its credit is used up. A run begins
# with one, and has another when its pace falls by `SLOWER`, if the credit is not overdrawn.
LOOK_UPDATES, CREDIT_S, SLOWER = 12, 0.25, 1.1
# Between looks, the rest of the budget refills the credit.
STEADY_SHARE = 0.75
# Means follow about this many updates.
MEMORY = 32
# Multiples of this number spread evenly, and share no rhythm with logging or validation.
GOLDEN_RATIO = 0.6180339887498949


class Budget:
    def __init__(self) -> None:
        self.takes_kernels_out = False  # from the updates that are not timed
        self._updates = self._timed_updates = 0
        self._is_timed = True
        self._wall_s = self._calls = 0.0
        self._recent_s: deque[float] = deque(maxlen=3)
        self._credit_s, self._look_until = CREDIT_S, LOOK_UPDATES
        self._is_looking = True

    def times_next(self, step: int, wall_s: float, calls: int) -> bool:
        """Take note of an update that ended with `step`, and decide on the next. `calls` have been timed."""
        self._updates += 1
        self._timed_updates += self._is_timed
        self._calls += self._is_timed * (calls - self._calls) / min(self._timed_updates, MEMORY)
        if self._is_timed:
            cost_s = calls * CALL_S + SWITCH_S * (self.takes_kernels_out and not self._is_looking)
        else:
            cost_s = self._calls * PASS_S * (not self.takes_kernels_out)
        self._recent_s.append(wall_s - cost_s)
        self._wall_s += (wall_s - cost_s - self._wall_s) / min(self._updates, MEMORY)
        self._credit_s = min(self._credit_s + BUDGET * wall_s - cost_s, CREDIT_S)
        if self._is_looking:
            self._is_looking = self._updates < self._look_until or self._credit_s > 0
        elif self._credit_s > 0 and statistics.median(self._recent_s) > SLOWER * self._wall_s:
            self._is_looking, self._look_until = True, self._updates + LOOK_UPDATES
        self._is_timed = self._is_looking or step * GOLDEN_RATIO % 1 < self._share()
        return self._is_timed

    def _share(self) -> float:
        """The share of updates that can be timed, with the kernels in or out between them."""
        timing_s, passing_s = self._calls * CALL_S, self._calls * PASS_S
        if timing_s <= BUDGET * self._wall_s:
            self.takes_kernels_out = False
            return 1.0
        allowed_s = STEADY_SHARE * BUDGET * self._wall_s
        when_in, when_out = (
            (allowed_s - passing_s) / (timing_s - passing_s),
            allowed_s / (timing_s + SWITCH_S),
        )
        self.takes_kernels_out = when_out > when_in
        return max(when_in, when_out)
