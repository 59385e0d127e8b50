"""When a tracker is written to: often while a run is young, and rarely once little changes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from scaleguard import Finding, Update


@dataclass
class Backoff:
    """Due at once, and then after pauses of `growth` times the run's age, within the two limits."""

    growth: float
    longest_s: float
    shortest_s: float = 0.0
    _began: float | None = None
    _next: float = -math.inf

    def due(self, now: float, forced: bool = False) -> bool:
        """Whether to write now. A yes starts the next pause."""
        if now < self._next and not forced:
            return False
        if self._began is None:
            self._began = now
        self._next = now + min(max((now - self._began) * self.growth, self.shortest_s), self.longest_s)
        return True


class ScalarFeed:
    """The series at a tracker's own pace. Each point covers all steps since the one before."""

    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff
        self._logged: Update | None = None

    def take(self, update: Update, now: float) -> dict[str, float]:
        # One point of warm-up would set the scale of every chart. Under accumulation, a point waits until the
        # trainer's step has moved on.
        moved = self._logged is None or update.trainer_step > self._logged.trainer_step
        if not (update.final or (update.run.warmed_up and moved)) or not self._backoff.due(now, update.final):
            return {}
        scalars, self._logged = update.scalars_since(self._logged), replace(update)  # The copy holds no view.
        return scalars


class FindingFeed:
    """Each finding once: when the live run is sure of it, or else at the end."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, tuple[int, ...], str | None]] = set()

    def take(self, update: Update) -> Iterator[Finding]:
        for finding in update.new_findings:
            self._logged.add(_identity(finding))
            yield finding
        if update.final:
            yield from (f for f, _ in update.report.problems if _identity(f) not in self._logged)


def _identity(finding: Finding) -> tuple[str, tuple[int, ...], str | None]:
    return finding.rule, tuple(finding.ranks), finding.phase
