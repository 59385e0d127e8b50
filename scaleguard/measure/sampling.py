"""Runs every sampler at its own pace, off the training thread."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..plugins import subclasses_in
from . import samplers
from .samplers import Sampled, Sampler

# A sampler's pause is at most this share of the time since sampling began.
AGE_PER_PAUSE = 4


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
                self._running.append(_Running(sampler, first if sampler.cumulative else {}))
                self._latest |= dict.fromkeys(first, 0.0) if sampler.cumulative else first
            except Exception as error:
                warn(f"could not start the sampler {kind.__name__}", error)

    def latest(self, now: float, step: int) -> dict[str, float]:
        """Every number as it was last read, with the time since sampling began and the steps done."""
        return self._latest | {"seconds": now - self._began, "step": step}

    def read(self, now: float, everything: bool = False) -> None:
        """Run the samplers that are due. One that fails is dropped, with one warning."""
        for running in [one for one in self._running if everything or now >= one.due]:
            sampler, first = running.sampler, running.first
            running.due = now + min((now - self._began) / AGE_PER_PAUSE, sampler.interval_s)
            try:
                self._latest |= {name: value - first.get(name, 0) for name, value in sampler.read().items()}
            except Exception as error:
                self._running.remove(running)
                self._warn(f"stopped the sampler {type(sampler).__name__}", error)
