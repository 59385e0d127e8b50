"""A bounded sample of a run's rounds or steps.

It is a priority sample. An item is kept with a chance in proportion to its duration and is weighted to match,
so a rare long checkpoint is not missed. The chance comes from the step's number, which makes the live
analysis and a later one of the run folder agree.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ..records.steps import Array

T = TypeVar("T")


class _Held(NamedTuple):
    order: float  # The item with the lowest is dropped first.
    ms: float
    weight: float


class Sample(Generic[T]):
    def __init__(self, capacity: int, reach_ms: float | None = None) -> None:
        """With `reach_ms` the sample covers about that much recent time, and otherwise the whole run."""
        self._capacity, self._is_recent = capacity, reach_ms is not None
        self._threshold = (reach_ms or 0) / capacity  # An item needs a priority above this.
        self._held: dict[int, tuple[_Held, T]] = {}  # by first step

    @property
    def is_complete(self) -> bool:
        return not self._threshold

    def is_finer_than(self, other: "Sample[T]") -> bool:
        return self._threshold < other._threshold

    def add(self, steps: Array, ms: Array, weights: Array, item: Callable[[int], T]) -> None:
        """Offer some items, each with its first step.

        `item(index)` is called only for those that are kept.
        """
        priorities = _priority(ms * weights, steps)
        entering = np.flatnonzero(priorities > self._threshold)
        orders = steps if self._is_recent else priorities
        if len(entering) and len(self._held) + len(entering) > self._capacity:
            everyone = np.r_[[held.order for held, _ in self._held.values()], orders[entering]]
            dropped = float(np.sort(everyone)[-self._capacity - 1])
            self._threshold = self._threshold if self._is_recent else dropped
            self._held = {step: one for step, one in self._held.items() if one[0].order > dropped}
            entering = entering[orders[entering] > dropped]
        for at in entering.tolist():
            self._held[int(steps[at])] = _Held(float(orders[at]), float(ms[at]), float(weights[at])), item(at)

    def items(self) -> tuple[list[T], Array]:
        """The items in order, and how many each stands for."""
        held = self._held.values()
        weights = [max(one.weight, self._threshold / max(one.ms, 1e-9)) for one, _ in held]
        return [item for _, item in held], np.array(weights)


def _priority(ms: Array, steps: Array) -> Array:
    """`ms` divided by a hash of the step in (0, 1], which is unrelated to epochs and logging intervals."""
    bits = (steps.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return ms / (((bits >> np.uint64(11)) + 1.0) / 2.0**53)
