"""Decides when to write to a tracker: often early in a run, and rarely once little changes."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from scaleguard import Update


@dataclass
class Backoff:
    """Due at once, and then after pauses of `growth` times the run's age, within the two limits.

    It is not due while more has been spent than `free_bytes` and `bytes_per_s` of the run's age allow.
    """

    growth: float
    longest_s: float
    shortest_s: float = 0.0
    free_bytes: float = math.inf
    bytes_per_s: float = 0.0
    spent_bytes: float = 0  # The writer adds to this.
    pause_s: float = 0.0  # the pause that began when `due` last returned True
    _began: float | None = None
    _next: float = -math.inf

    def due(self, now: float, urgent: bool = False) -> bool:
        """Whether to write now. True starts the next pause. `urgent` skips it and doubles the byte budget."""
        if self._began is None:
            self._began = now
        age_s = now - self._began
        allowed_bytes = (self.free_bytes + self.bytes_per_s * age_s) * (2 if urgent else 1)
        if (now < self._next and not urgent) or self.spent_bytes > allowed_bytes:
            return False
        self.pause_s = min(max(age_s * self.growth, self.shortest_s), self.longest_s)
        self._next = now + self.pause_s
        return True


class ScalarFeed:
    """The series at a tracker's own pace. Each point covers all steps since the one before."""

    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff
        self._logged: Update | None = None

    @contextlib.contextmanager
    def taking(self, update: Update, now: float) -> Iterator[dict[str, float]]:
        """The scalars that are due, if any. If the block raises, the next ones cover their steps too."""
        # One point of warm-up would set the scale of every chart. Under accumulation, a point waits until the
        # trainer's step has moved on.
        moved = self._logged is None or update.trainer_step > self._logged.trainer_step
        is_due = update.final or (update.run.warmed_up and moved and self._backoff.due(now))
        yield update.scalars_since(self._logged) if is_due else {}
        if is_due:
            self._logged = replace(update)  # The copy drops the cached view, which saves memory.


class HangPace:
    """When to write a hang again, so that its duration stays current. A long one is written less often."""

    def __init__(self) -> None:
        self._backoff: Backoff | None = None

    def due(self, update: Update, now: float) -> bool:
        if not any(finding.is_hang and finding.stands for finding in update.report.findings):
            self._backoff = None
            return False
        self._backoff = self._backoff or Backoff(growth=0.1, shortest_s=20.0, longest_s=3600.0)
        return self._backoff.due(now)
