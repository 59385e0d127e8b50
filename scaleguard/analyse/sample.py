"""Bounded samples of a run's rounds: one of the whole run, and one of its last half minute or so.

Both are priority samples. A round is kept with a chance in proportion to its duration and is weighted to
match, so a rare long checkpoint is not missed. The chance comes from the step's number, which makes the live
analysis and a later one of the run folder agree.
"""

import numpy as np

from ..records.phases import ASIDE, WAIT
from ..records.steps import Array
from .cutting import CHANNELS, INFO, RoundCutter, as_rounds
from .rounds import Rounds

SAMPLE_CELLS, RECENT_CELLS = 65_536, 32_768  # rounds times ranks
MIN_ROUNDS, MAX_ROUNDS, MAX_RECENT_ROUNDS = 32, 1024, 512
# The recent sample reaches back at least about this far, and further where rounds are long.
RECENT_MS = 30_000


class WholeSample:
    def __init__(self, world_size: int) -> None:
        self._capacity = int(np.clip(SAMPLE_CELLS // world_size, MIN_ROUNDS, MAX_ROUNDS))
        self._info = np.zeros(0, INFO)
        self._priority = np.zeros(0)
        self._values = np.zeros((self._capacity, world_size, CHANNELS), np.float32)
        self._threshold = 0.0  # the highest priority that was dropped

    @property
    def is_complete(self) -> bool:
        return not self._threshold

    def add(self, info: Array, values: Array) -> None:
        offered = priority(info["wall"] * info["weight"], info["first_step"])
        candidates = np.flatnonzero(offered > self._threshold)
        held = len(self._info)
        everyone = np.r_[self._priority, offered[candidates]]
        if len(everyone) > self._capacity:
            self._threshold = float(np.sort(everyone)[-self._capacity - 1])
        entering = candidates[offered[candidates] > self._threshold]
        vacant = np.r_[np.flatnonzero(self._priority <= self._threshold), held : self._capacity]
        places = vacant[: len(entering)]
        size = max(held, int(places.max(initial=-1)) + 1)
        self._info, self._priority = np.resize(self._info, size), np.resize(self._priority, size)
        self._info[places], self._priority[places] = info[entering], offered[entering]
        self._values[places] = values[entering]

    def rounds(self, cutter: RoundCutter) -> Rounds:
        order = np.argsort(self._info["first_step"])
        info, values = self._info[order], self._values[order]
        if len(info) and self.is_complete and cutter.whole:
            _add_last_pause(info, values, cutter)
        return as_rounds(info, values, self._threshold)


class RecentSample:
    def __init__(self, world_size: int) -> None:
        self.capacity = int(np.clip(RECENT_CELLS // world_size, MIN_ROUNDS, MAX_RECENT_ROUNDS))
        self.threshold = RECENT_MS / self.capacity
        self._info = np.zeros(self.capacity, INFO)
        self._values = np.zeros((self.capacity, world_size, CHANNELS), np.float32)
        self._count = 0  # of all that have entered; each takes the place of the oldest

    def add(self, info: Array, values: Array) -> None:
        entering = np.flatnonzero(
            priority(info["wall"] * info["weight"], info["first_step"]) > self.threshold
        )
        self._count += len(entering)
        entering = entering[-self.capacity :]
        places = np.arange(self._count - len(entering), self._count) % self.capacity
        self._info[places], self._values[places] = info[entering], values[entering]

    def rounds(self) -> Rounds:
        order = np.arange(max(self._count - self.capacity, 0), self._count) % self.capacity
        return as_rounds(self._info[order], self._values[order], self.threshold)


def priority(ms: Array, steps: Array) -> Array:
    """`ms` over a number in (0, 1] for each step, which shares no rhythm with epochs or logging intervals."""
    bits = (steps.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return ms / (((bits >> np.uint64(11)) + 1.0) / 2.0**53)


def _add_last_pause(info: Array, values: Array, cutter: RoundCutter) -> None:
    """Add a checkpoint or validation after the last meeting to the last round, as if it were waited for.

    Epochs end in those, so a short run would otherwise lose a large part of them.
    """
    usual = np.sort(values[..., ASIDE] / info["steps"][:, None, None], axis=0)[(len(info) - 1) // 2]
    pause = np.maximum(cutter.open[:, ASIDE] - usual * (cutter.open_steps + 1), 0)
    own = pause.sum(axis=1)
    values[-1][:, ASIDE] += pause
    values[-1, :, WAIT] += own.max() - own
    info["wall"][-1] += own.max()
