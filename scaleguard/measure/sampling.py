"""Runs every sampler at its own pace, off the training thread."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..plugins import subclasses_in
from . import samplers
from .samplers import Sampled, Sampler

# A sampler's pause is at most this share of the time since sampling began.
AGE_PER_PAUSE = 4
# Within that, a sampler with an interval pauses for this many times as long as its last reading took.
PAUSE_FACTOR = 10_000


def all_samplers() -> list[type[Sampler]]:
    return subclasses_in(samplers, Sampler)


@dataclass
class _Running:
    sampler: Sampler
    first: dict[str, float]
    due: float = 0.0


class Sampling:
    def __init__(
        self,
        kinds: Iterable[Callable[[Sampled], Sampler]],
        rank: Sampled,
        now: float,
        warn: Callable[[str, Exception], None],
    ) -> None:
        self._began, self._warn = now, warn
        self._running: list[_Running] = []
        self._latest: dict[str, float] = {}
        for kind in kinds:
            try:
                sampler = kind(rank)
                first = sampler.read()
                counted = first.keys() - sampler.levels if sampler.cumulative else set()
                self._running.append(_Running(sampler, {name: first[name] for name in counted}))
                self._latest |= first | dict.fromkeys(counted, 0.0)
            except Exception as error:
                warn(f"could not start the sampler {kind.__name__}", error)

    def latest(self, now: float, step: int) -> dict[str, float]:
        """Every number as it was last read, with the time since sampling began and the steps done."""
        return self._latest | {"seconds": now - self._began, "step": step}

    def counters(self) -> dict[str, Any]:
        """The fields of `Counters` that the samplers have filled."""
        return {name: value for one in self._running for name, value in one.sampler.counters.items()}

    def read(self, now: float, everything: bool = False) -> None:
        """Run the samplers that are due. One that fails is dropped, with one warning."""
        for running in [one for one in self._running if everything or now >= one.due]:
            sampler, first, began = running.sampler, running.first, time.thread_time()
            try:
                self._latest |= {name: value - first.get(name, 0) for name, value in sampler.read().items()}
            except Exception as error:
                self._running.remove(running)
                self._warn(f"stopped the sampler {type(sampler).__name__}", error)
            if sampler.interval_s:
                pause_s = max(sampler.interval_s, PAUSE_FACTOR * (time.thread_time() - began))
                running.due = now + min((now - self._began) / AGE_PER_PAUSE, pause_s)
