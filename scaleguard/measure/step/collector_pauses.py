"""Times the pauses of Python's garbage collector."""

import gc
import operator
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from ..core.instrument import Instrument, Rank

# The youngest generation's collections are shorter than this, and happen all the time.
MIN_PAUSE_S = 0.0005
# This many readings wait for the background thread at most, and as many pauses for their step.
MAX_WAITING = 32_768


class CollectorPauses:
    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._readings: deque[float] = deque(maxlen=MAX_WAITING)  # The starts are negative.
        self._pauses: deque[tuple[float, float]] = deque(maxlen=MAX_WAITING)
        self._began = 0.0
        # A signal's handler runs as soon as any Python code does, and Python drops an exception raised in a
        # callback of the collector. So this callback is made of built-in functions alone. The collector
        # calls it with "start" or "stop", and getting that attribute advances an iterator that notes the
        # time.
        starts = map(self._readings.append, map(operator.neg, iter(now, None)))
        stops = map(self._readings.append, iter(now, None))
        stages = {"start": property(partial(next, starts)), "stop": property(partial(next, stops))}
        self.callback = partial(getattr, type("Stages", (), stages)())

    def update(self) -> None:
        """Pair the readings that have come, and keep the pauses that are long enough to matter."""
        for _ in range(len(self._readings)):
            reading = self._readings.popleft()
            if reading > 0 and self._began and reading - self._began >= MIN_PAUSE_S:
                self._pauses.append((self._began, reading))
            self._began = max(-reading, 0.0)

    def starts(self) -> list[float]:
        return [start for start, _ in self._pauses]

    def until(self, moment: float) -> Iterator[tuple[float, float]]:
        """Take out the pauses that began before `moment`, each as its start and its end."""
        while self._pauses and self._pauses[0][0] < moment:
            yield self._pauses.popleft()


class PauseTimer(Instrument):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.seen = CollectorPauses()

    def install(self) -> None:
        gc.callbacks.append(self.seen.callback)

    def close(self) -> None:
        if self.seen.callback in gc.callbacks:
            gc.callbacks.remove(self.seen.callback)
