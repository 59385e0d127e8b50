"""What the samplers read, as time series that stay bounded however long the run."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from ..records.facts import Counters, GpuCounters
from ..records.steps import Array

SERIES_CELLS = 8192  # readings times ranks
MIN_READINGS, MAX_READINGS = 8, 128
MAX_NAMES = 64


@dataclass(frozen=True)
class Series:
    """The samplers' numbers over time. Old readings lie further apart than recent ones.

    Each reading has `seconds` since warm-up ended and the `step` at which it was taken.
    """

    readings: Array = field(default_factory=lambda: np.zeros((0, 0), [("seconds", "f8"), ("step", "f8")]))

    def __len__(self) -> int:
        return len(self.readings)

    @property
    def names(self) -> tuple[str, ...]:
        return self.readings.dtype.names or ()

    def __getitem__(self, name: str) -> Array:
        """One number as [reading, rank]. It is NaN where a rank had not read it."""
        return self.readings[name] if name in self.names else np.full(self.readings.shape, np.nan)

    def before_freeing(self, name: str) -> "Series":
        """The readings, with any fall of `name` after a rank's last step replaced by its highest reading.

        A program frees its memory once it has trained, which would hide a leak. The run's last reading counts
        one step more than those before it.
        """
        steps, places = self["step"], np.arange(len(self))[:, None]
        last_in_training = (~(steps >= steps[-1:] - 1)).sum(axis=0) - 1
        values = np.where(places >= last_in_training, np.nan_to_num(self[name]), -np.inf)
        highest = np.maximum.accumulate(places * (values >= np.maximum.accumulate(values)))
        return Series(np.take_along_axis(self.readings, highest, axis=0))

    def between(self, step: int, stop: float) -> dict[int, dict[str, float]]:
        """By rank, how much each number has grown from about `step` to `stop`, or to the last step's end."""
        if len(self) < 2:
            return {}
        steps = self["step"]
        # The first reading from `step` on is best, but there must be a later one.
        end, ranks = (steps >= np.minimum(steps[-1], stop)).argmax(axis=0), np.arange(steps.shape[1])
        before = np.minimum((~(steps >= step)).sum(axis=0), end - 1)
        first, last = self.readings[np.maximum(before, 0), ranks], self.readings[end, ranks]
        grown = np.stack([last[name] - np.nan_to_num(first[name]) for name in self.names], axis=1).tolist()
        return {
            rank: {name: value for name, value in zip(self.names, row, strict=True) if not math.isnan(value)}
            for rank, row in enumerate(grown)
        }


class SeriesBuilder:
    def __init__(self, world_size: int) -> None:
        self.latest: dict[int, dict[str, float]] = {}  # by rank
        self._world_size = world_size
        self._capacity = int(np.clip(SERIES_CELLS // world_size, MIN_READINGS, MAX_READINGS))
        self._names: dict[str, int] = {}  # the place of each on the last axis
        self._values = np.zeros((0, world_size, 0))
        self._times: list[float] = []

    def keep(self, now: float) -> None:
        """Add every rank's latest numbers as one reading."""
        if not self.latest:
            return
        for name in sorted(set().union(*self.latest.values()) - self._names.keys()):
            if len(self._names) < MAX_NAMES:
                self._names[name] = len(self._names)
        values = np.full((len(self._times) + 1, self._world_size, len(self._names)), np.nan)
        values[:-1, :, : self._values.shape[2]] = self._values
        names, unread = list(self._names), itertools.repeat(math.nan)
        rows = (map(numbers.get, names, unread) for numbers in self.latest.values())
        latest = np.fromiter(itertools.chain.from_iterable(rows), float)
        values[-1, list(self.latest)] = latest.reshape(len(self.latest), len(names))
        self._values, self._times = values, [*self._times, now]
        if len(self._times) > self._capacity:
            # Drop the reading whose removal leaves the smallest gap for its age.
            times = np.array(self._times)
            dropped = 1 + int(((times[2:] - times[:-2]) / np.sqrt(now - times[:-2] + 1e-9)).argmin())
            self._values = np.delete(values, dropped, axis=0)
            del self._times[dropped]

    def series(self) -> Series:
        if not self._names:
            return Series()
        return Series(self._values.view([(name, "f8") for name in self._names])[..., 0])


def with_readings(counters: Counters, readings: Mapping[str, float]) -> Counters:
    """`counters` with its fields filled in from the built-in samplers' `readings`."""
    get, names = readings.get, tuple(readings)

    def group(prefix: str) -> dict[str, int]:
        return {rest: round(readings[name]) for name, rest in _under(prefix, names) if readings[name] > 0}

    gpu, samples = None, get("gpu.samples", 0)
    if samples or "gpu.allocator_retries" in readings:
        gpu = GpuCounters(
            samples=round(samples),
            utilisation=get("gpu.busy_s", 0) / (get("gpu.seconds") or 1),
            clock_share=get("gpu.clock_share", 0) / samples if samples else 1.0,
            throttled=group("gpu.throttled."),
            allocator_retries=round(get("gpu.allocator_retries", 0)),
        )
    return replace(
        counters,
        seconds=max(get("seconds", 0.0), 0.0),
        cpu_s=max(get("cpu_s", 0.0), 0.0),
        background_cpu_s=max(get("background_cpu_s", 0.0), 0.0),
        run_queue_s=max(get("run_queue_s", 0.0), 0.0),
        throttled_s=max(get("throttled_s", 0.0), 0.0),
        cores_busy_s=max(get("cores_busy_s", 0.0), 0.0),
        cores_stolen_s=max(get("cores_stolen_s", 0.0), 0.0),
        worker_cpu_s=max(get("worker_cpu_s", 0.0), 0.0),
        worker_queue_s=max(get("worker_queue_s", 0.0), 0.0),
        worker_samples=round(get("worker_samples", 0)),
        compilations=max(round(get("compilations", 0)), 0),
        sent_bytes=group("sent_bytes."),
        rdma_sent_bytes=round(readings["rdma_sent_bytes"]) if "rdma_sent_bytes" in readings else None,
        gpu=gpu,
    )


@lru_cache(maxsize=64)
def _under(prefix: str, names: tuple[str, ...]) -> list[tuple[str, str]]:
    """The names that begin with `prefix`, each with the rest of it. Cached, as most ranks have the same."""
    return [(name, name.removeprefix(prefix)) for name in names if name.startswith(prefix)]
