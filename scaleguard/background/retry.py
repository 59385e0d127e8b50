"""When to try a store, a disk, a tracker or a device again after it has failed."""

import time
from collections.abc import Callable

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 8.0


class Retry:
    """The pause doubles with each failure in a row."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self.failures = 0  # in a row
        self._first_at = self._next_at = 0.0

    @property
    def due(self) -> bool:
        return self._now() >= self._next_at

    @property
    def left_s(self) -> float:
        return max(self._next_at - self._now(), 0.0)

    @property
    def failing_s(self) -> float:
        return self._now() - self._first_at if self.failures else 0.0

    def failed(self) -> None:
        now = self._now()
        self._first_at = self._first_at if self.failures else now
        self._next_at = now + min(FIRST_PAUSE_S * 2 ** min(self.failures, 16), LONGEST_PAUSE_S)
        self.failures += 1

    def hurry(self) -> None:
        """Make the next try due at once."""
        self._next_at = 0.0
