"""Logic common to all leaks: which ranks leak, how long is left, and whether it may be a filling cache."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analyse.growth import Growth
from ..analyse.run import Run
from ..records import wording
from ..records.steps import Array, Flag
from .rule import Cause, culprits, who

# A cache that is still filling looks like a leak. Growth counts as a leak once it has used USED_UP of the
# room that it had, has lasted for SHORT_S and EPOCHS epochs, or has lasted for LONG_S.
USED_UP, SHORT_S, EPOCHS, LONG_S = 0.25, 10.0, 1.5, 300.0
# With more time left than this, most jobs end first.
FAR_OFF_S = 3 * 24 * 3600


@dataclass(frozen=True)
class Leak:
    run: Run
    growth: Growth
    left_s: Array  # by rank; infinite where no limit is known

    @property
    def ranks(self) -> list[int]:
        return np.flatnonzero(self.growth.per_step).tolist()

    @property
    def first(self) -> int:
        """The rank that will reach its limit first."""
        return min(self.ranks, key=lambda rank: (self.left_s[rank], -self.growth.per_step[rank]))

    @property
    def whose(self) -> str:
        if culprits(self.run, self.ranks):
            return f"r{who(self.run, self.ranks)[1:]}"
        return "each rank" if self.ranks[1:] else "the job"

    def cause(self, message: str, end: str, evidence: dict[str, Any], fix: str) -> Cause:
        """The `Cause` that reports this leak. `end` says what happens at the limit."""
        run, growth, first = self.run, self.growth, self.first
        left_s = float(self.left_s[first])
        if math.isfinite(left_s):
            message += f" At that rate {end} in about {_duration(left_s)}."
        may_be_cache = not _is_no_cache(run, growth, first, left_s)
        steps_left = left_s * growth.steps[first] / growth.seconds[first]
        return Cause(
            ranks=culprits(run, self.ranks),
            at_least="info" if may_be_cache or FAR_OFF_S < left_s < math.inf else "warning",
            since_step=round(growth.since_step[first]) or None,
            message=message + " It may be a cache that is still filling." * may_be_cache,
            evidence=evidence | {"seconds_left": left_s, "steps_left": steps_left},
            fix=fix,
        )


def seconds_left(run: Run, name: str, room: str, per_second: Array) -> Array:
    """By rank, how long the series `room` lasts while `name` grows at that rate."""
    left = run.series.before_freeing(name)[room][-1]
    return np.where(np.isnan(left) | (per_second <= 0), np.inf, left / np.maximum(per_second, 1e-9))


def _is_no_cache(run: Run, growth: Growth, rank: int, left_s: float) -> bool:
    steps, seconds = growth.steps[rank], growth.seconds[rank]
    if run.meta.state != "running" or seconds >= USED_UP * (seconds + left_s):
        return True
    ended_epochs = run.ever(Flag.EPOCH_START)[rank] - 1
    if seconds >= SHORT_S and steps * ended_epochs >= EPOCHS * run.steps:
        return True
    # A cache of the samples is full after one epoch. If the memory will last that long, the verdict can wait.
    loader = run.facts(rank).loader
    samples = (loader.dataset_length or 0) / (loader.shard[1] if loader.shard else 1)
    to_go = EPOCHS * samples / run.work.batch_size - run.steps if run.work.batch_size else 0
    return bool(seconds >= LONG_S and not 0 < to_go * seconds / steps < left_s)


def _duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return wording.count(round(seconds / length), unit)
    return wording.count(round(seconds), "second")
