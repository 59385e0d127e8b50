"""When a tracker is written to: often while a run is young, and rarely once little changes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..analyse.totals import Totals
from ..records.report import Finding
from .scalars import scalars_since
from .update import Update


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
        self._logged: Totals | None = None

    def take(self, update: Update, now: float) -> dict[str, float]:
        # One point of warm-up would set the scale of every chart.
        if not (update.run.warmed_up or update.final) or not self._backoff.due(now, update.final):
            return {}
        scalars = scalars_since(self._logged, update.run, update.report)
        self._logged = update.run.totals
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
            yield from (f for f in update.report.findings if _identity(f) not in self._logged)


def _identity(finding: Finding) -> tuple[str, tuple[int, ...], str | None]:
    return finding.rule, tuple(finding.ranks), finding.phase
