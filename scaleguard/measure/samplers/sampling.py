"""Runs every sampler at its own pace, off the training thread."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ...background.retry import Retry
from ...plugins import subclasses_in
from .. import samplers
from . import Sampled, Sampler

# A sampler's pause is at most this share of the time since sampling began.
AGE_PER_PAUSE = 4
# Within that, a sampler with an interval pauses for this many times as long as its last reading took.
PAUSE_FACTOR = 10_000


def all_samplers() -> list[type[Sampler]]:
    return subclasses_in(samplers, Sampler)


@dataclass
class _Running:
    kind: Callable[[Sampled], Sampler]
    sampler: Sampler | None = None  # until it has started
    first: dict[str, float] = field(
        default_factory=dict
    )  # of the numbers that count from their first reading
    due: float = 0.0
    retry: Retry = field(default_factory=Retry)


class Sampling:
    def __init__(
        self,
        kinds: Iterable[Callable[[Sampled], Sampler]],
        rank: Sampled,
        now: float,
        warn: Callable[[str, Exception], None],
    ) -> None:
        self._began, self._rank, self._warn = now, rank, warn
        self._running = [_Running(kind) for kind in kinds]
        self._latest: dict[str, float] = {}
        self.read(now)

    def latest(self, now: float, step: int) -> dict[str, float]:
        """Every number as it was last read, with the time since sampling began and the steps done."""
        return self._latest | {"seconds": now - self._began, "step": step}

    def counters(self) -> dict[str, Any]:
        """The fields of `Counters` that the samplers have filled."""
        started = (one.sampler for one in self._running if one.sampler)
        return {name: value for sampler in started for name, value in sampler.counters.items()}

    def read(self, now: float, everything: bool = False) -> None:
        """Run the samplers that are due. One that fails has one warning, and is tried again after a pause."""
        for running in self._running:
            if everything or (now >= running.due and running.retry.due):
                try:
                    self._read(running, now)
                    running.retry = Retry()
                except Exception as error:
                    running.retry.failed()
                    self._warn(f"could not read the sampler {running.kind.__name__}, and keeps trying", error)

    def _read(self, running: _Running, now: float) -> None:
        began, sampler = time.thread_time(), running.sampler or running.kind(self._rank)
        numbers = sampler.read()
        if running.sampler is None and sampler.cumulative:
            running.first = {name: numbers[name] for name in numbers.keys() - sampler.levels}
        running.sampler = sampler
        self._latest |= {name: value - running.first.get(name, 0) for name, value in numbers.items()}
        if sampler.interval_s:
            pause_s = max(sampler.interval_s, PAUSE_FACTOR * (time.thread_time() - began))
            running.due = now + min((now - self._began) / AGE_PER_PAUSE, pause_s)
