"""The run over time, in a bounded number of intervals that widen as the run goes on."""

from dataclasses import dataclass

import numpy as np

from ..records.phases import PHASES
from ..records.steps import Array, Block
from .rounds import excess, own_time
from .stages import Stages

TIMELINE_CELLS = 32_768  # intervals times ranks: about 2 MB
MIN_INTERVALS, MAX_INTERVALS = 16, 256
_P = len(PHASES)
_STEPS, _SAMPLES, _INPUT, _LATE, _CHANNELS = range(_P, _P + 5)


@dataclass(frozen=True)
class Timeline:
    """Means per step for each interval after warm-up. Arrays are [interval, rank] unless marked."""

    first_step: Array  # [interval], counted from 0
    steps: Array  # 0 where a rank recorded nothing
    phases_ms: Array  # [interval, rank, phase]
    samples: Array
    input_size: Array
    late_ms: Array  # own time above the peers' pace, taken step by step

    def __len__(self) -> int:
        return len(self.first_step)

    def over_ranks(self, values: Array) -> Array:
        """The mean of `values` [interval, rank] over the ranks that recorded the interval."""
        return (values * self.steps).sum(axis=1) / self.steps.sum(axis=1)  # type: ignore[no-any-return]

    @property
    def step_ms(self) -> Array:
        return self.over_ranks(self.phases_ms.sum(axis=2))


class TimelineBuilder:
    def __init__(self, world_size: int) -> None:
        capacity = int(np.clip(TIMELINE_CELLS // world_size, MIN_INTERVALS, MAX_INTERVALS)) // 2 * 2
        self._sums = np.zeros((capacity, world_size, _CHANNELS), np.float32)
        self._width = 1
        self._origin: int | None = None

    def add(self, block: Block, stages: Stages) -> None:
        if self._origin is None:
            self._origin = block.first_step
        rows = block.rows
        offsets = np.maximum(block.first_step - self._origin + np.arange(len(rows)), 0)
        while offsets[-1] >= self._width * len(self._sums):
            half = len(self._sums) // 2
            self._sums[:half] = self._sums[0::2] + self._sums[1::2]
            self._sums[half:] = 0
            self._width *= 2
        values = np.empty((*rows.shape, _CHANNELS), np.float32)
        values[..., :_P] = rows["phases"]
        values[..., _STEPS] = present = block.present
        values[..., _SAMPLES] = rows["samples"]
        values[..., _INPUT] = rows["input_size"]
        own = own_time(values[..., :_P])
        values[..., _LATE] = stages.each(excess, own) * present.all(axis=1, keepdims=True)
        intervals = offsets // self._width
        starts = np.flatnonzero(np.r_[True, intervals[1:] != intervals[:-1]])
        for start, stop in zip(starts, np.r_[starts[1:], len(rows)], strict=True):
            self._sums[intervals[start]] += values[start:stop].sum(axis=0) * block.weight

    def timeline(self) -> Timeline:
        used = np.flatnonzero(self._sums[..., _STEPS].any(axis=1))
        means = self._sums[used]
        steps = means[..., _STEPS].copy()
        means /= np.maximum(steps, 1)[..., None]
        return Timeline(
            first_step=(self._origin or 0) + used * self._width,
            steps=steps,
            phases_ms=means[..., :_P],
            samples=means[..., _SAMPLES],
            input_size=means[..., _INPUT],
            late_ms=means[..., _LATE],
        )
