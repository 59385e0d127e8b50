"""A bounded sample of a run's rounds or steps.

It is a priority sample. An item is kept with a chance in proportion to its duration and is weighted to match,
so a rare long checkpoint is not missed. The chance comes from the step's number, which makes the live
analysis and a later one of the run folder agree.
"""

import numpy as np

from ..records.steps import Array

# Of each place: the item's first step, its duration and weight, and its order. The lowest is dropped first.
_HELD = np.dtype([("step", "i8"), ("ms", "f8"), ("weight", "f8"), ("order", "f8")])


class Sample:
    """Chooses the items, and a place below `capacity` for each. The caller stores them in those places."""

    def __init__(self, capacity: int, reach_ms: float | None = None) -> None:
        """With `reach_ms` the sample covers about that much recent time, and otherwise the whole run."""
        self._is_recent = reach_ms is not None
        self._threshold = (reach_ms or 0) / capacity  # An item needs a priority above this.
        self._held, self._is_used = np.zeros(capacity, _HELD), np.zeros(capacity, bool)

    @property
    def is_complete(self) -> bool:
        return not self._threshold

    def is_finer_than(self, other: "Sample") -> bool:
        return self._threshold < other._threshold

    def add(self, steps: Array, ms: Array, weights: Array) -> tuple[Array, Array]:
        """Offer some items, each with its first step. Returns the indices of those kept, and their places."""
        priorities = _priority(ms * weights, steps)
        entering = np.flatnonzero(priorities > self._threshold)
        if not len(entering):
            return entering, entering
        held, orders = self._held, steps if self._is_recent else priorities
        everyone = np.concatenate([held["order"][self._is_used], orders[entering]])
        if (too_many := len(everyone) - len(held)) > 0:
            dropped = float(np.partition(everyone, too_many - 1)[too_many - 1])
            self._threshold = self._threshold if self._is_recent else dropped
            self._is_used &= held["order"] > dropped
            entering = entering[orders[entering] > dropped]
        places = np.flatnonzero(~self._is_used)[: len(entering)]
        for name, values in zip(_HELD.names or (), (steps, ms, weights, orders), strict=True):
            held[name][places] = values[entering]
        self._is_used[places] = True
        return entering, places

    def steps_at(self, places: Array) -> Array:
        return self._held["step"][places]

    def items(self) -> tuple[Array, Array]:
        """The items' places in the order of their steps, and how many each stands for."""
        places = np.flatnonzero(self._is_used)
        places = places[np.argsort(self.steps_at(places))]
        held = self._held[places]
        return places, np.maximum(held["weight"], self._threshold / np.maximum(held["ms"], 1e-9))


def _priority(ms: Array, steps: Array) -> Array:
    """`ms` divided by a hash of the step in (0, 1], which is unrelated to epochs and logging intervals."""
    bits = (steps.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return ms / (((bits >> np.uint64(11)) + 1.0) / 2.0**53)
