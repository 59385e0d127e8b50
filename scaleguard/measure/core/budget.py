"""Chooses the steps that are measured in full ("timed"), so that this takes a bounded share of the run.

The choice is made for whole updates, with all the steps that accumulate towards one. The ranks do not
communicate about it. The number of an update's first step is mapped to a value between 0 and 1, and a rank
times the update if that is below its own share. So all ranks time the updates that the rank with the smallest
share times.
"""

import statistics
from collections import deque

BUDGET = 0.002
# These are the costs of timing one collective, of passing one through untimed, and of removing our dispatcher
# kernels and registering them again.
CALL_S, PASS_S, SWITCH_S = 0.00012, 0.000015, 0.001
# A step costs this much less if it is brief: it then has its phases timed, and no batch or weight is read.
STEP_S = 0.0001
# During a "look" every update is timed. A look lasts LOOK_UPDATES, and then until the unspent budget (the
# credit, at most CREDIT_S) is used up. A run begins with one, and has another when its updates take SLOWER
# times as long, if any credit is left.
LOOK_UPDATES, CREDIT_S, SLOWER = 12, 0.25, 1.1
# A single process has no late rank to find, so its looks are shorter.
CREDIT_ALONE_S = 0.025
# Between looks, timing uses this share of the budget, and the rest refills the credit.
STEADY_SHARE = 0.75
# The running means cover about this many updates.
MEMORY = 32
# The fractional parts of this number's multiples spread evenly, and never align with logging or validation.
GOLDEN_RATIO = 0.6180339887498949


class Budget:
    def __init__(self, is_alone: bool = False) -> None:
        self.share = 1.0  # of the updates that are timed
        self.step_is_costly = False  # whether the steps are so short that untimed ones should be brief
        self.takes_kernels_out = False  # whether our dispatcher kernels are removed for untimed updates
        self._updates = self._timed_updates = 0
        self._is_timed = True
        self._wall_s = self._calls = 0.0
        self._recent_s: deque[float] = deque(maxlen=3)
        self._credit_s = self._most_credit_s = CREDIT_ALONE_S if is_alone else CREDIT_S
        self._look_until = LOOK_UPDATES
        self._is_looking = True

    def times_next(self, step: int, wall_s: float, calls: int, steps: int = 1, updates: int = 1) -> bool:
        """Take note of `updates` that ended with `step`, and decide on the next one.

        They took `wall_s` and `steps` together, and `calls` collectives were timed in them.
        """
        self._updates += 1
        self._timed_updates += self._is_timed
        self._calls += self._is_timed * (calls - self._calls) / min(self._timed_updates, MEMORY)
        step_s = STEP_S * steps / updates * self.step_is_costly
        if self._is_timed:
            cost_s = step_s + calls * CALL_S + SWITCH_S * (self.takes_kernels_out and not self._is_looking)
        else:
            cost_s = updates * self._calls * PASS_S * (not self.takes_kernels_out)
        self._recent_s.append(own_s := (wall_s - cost_s) / updates)
        self._wall_s += (own_s - self._wall_s) / min(self._updates, MEMORY)
        self._credit_s = min(self._credit_s + BUDGET * wall_s - cost_s, self._most_credit_s)
        if self._is_looking:
            self._is_looking = self._updates < self._look_until or self._credit_s > 0
        elif self._credit_s > 0 and statistics.median(self._recent_s) > SLOWER * self._wall_s:
            self._is_looking, self._look_until = True, self._updates + LOOK_UPDATES
        self.step_is_costly = STEP_S * steps / updates > BUDGET * self._wall_s / 2
        self.share = 1.0 if self._is_looking else self._share(step_s)
        self._is_timed = self.next_timed(step, 1) == step
        return self._is_timed

    def next_timed(self, step: int, count: int) -> int:
        """The first step from `step` on after which an update is timed. It is at most `count` later."""
        share = self.share
        for one in range(step, step + count):
            if one * GOLDEN_RATIO % 1 < share:
                return one
        return step + count

    def _share(self, step_s: float) -> float:
        """The share of updates that can be timed. Also decides whether to remove the kernels in between."""
        timing_s, passing_s = step_s + self._calls * CALL_S, self._calls * PASS_S
        if timing_s <= BUDGET * max(self._wall_s, 0):
            self.takes_kernels_out = False
            return 1.0
        allowed_s = STEADY_SHARE * BUDGET * self._wall_s
        when_in, when_out = (
            (allowed_s - passing_s) / (timing_s - passing_s),
            allowed_s / (timing_s + SWITCH_S),
        )
        self.takes_kernels_out = when_out > when_in
        return max(when_in, when_out)
