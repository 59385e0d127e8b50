"""Chooses the steps whose collectives are timed, so that timing them takes a bounded share of the run.

The choice is made for whole updates, with all the steps that accumulate towards one. The ranks do not talk
about it. Each keeps the updates whose place in a fixed sequence is under its own share, so all keep those of
the rank with the smallest share.
"""

import statistics
from collections import deque

BUDGET = 0.002
# This is what one timed collective costs, as `make bench` measures it.
CALL_S = 0.00012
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
        self._updates = self._timed_updates = 0
        self._is_timed = True
        self._wall_s = self._cost_s = 0.0
        self._recent_s: deque[float] = deque(maxlen=3)
        self._credit_s, self._look_until = CREDIT_S, LOOK_UPDATES
        self._is_looking = True

    def times_next(self, wall_s: float, calls: int) -> bool:
        """Take note of an update that had `calls` timed collectives, and decide on the next one."""
        cost_s = calls * CALL_S
        self._updates += 1
        self._timed_updates += self._is_timed
        self._cost_s += self._is_timed * (cost_s - self._cost_s) / min(self._timed_updates, MEMORY)
        self._recent_s.append(wall_s - cost_s)
        self._wall_s += (wall_s - cost_s - self._wall_s) / min(self._updates, MEMORY)
        self._credit_s = min(self._credit_s + BUDGET * wall_s - cost_s, CREDIT_S)
        if self._is_looking:
            self._is_looking = self._updates < self._look_until or self._credit_s > 0
        elif self._credit_s > 0 and statistics.median(self._recent_s) > SLOWER * self._wall_s:
            self._is_looking, self._look_until = True, self._updates + LOOK_UPDATES
        allowed_s, place = BUDGET * self._wall_s, self._updates * GOLDEN_RATIO % 1
        self._is_timed = (
            self._is_looking or self._cost_s <= allowed_s or place * self._cost_s < STEADY_SHARE * allowed_s
        )
        return self._is_timed
