"""Tracks each warning that has been logged, until it is over or withdrawn."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ..records.report import SEVERITIES, Alert, Finding
from .moment import Moment

# A fault that has closed MAX_CLOSINGS times within FLAPPING_S stays open until it has been gone for QUIET_S.
# So one that comes and goes soon becomes a single open warning.
MAX_CLOSINGS, FLAPPING_S, QUIET_S = 2, 3600.0, 600.0
MAX_OPEN = 256


@dataclass
class _Open:
    finding: Finding  # as it was last reported
    level: int  # the worst severity that has been logged
    ranks: set[int]  # those that have been named
    change: str = ""  # the event that the latest reports point to
    since: Moment | None = None  # when the reports began to point to that event


class OpenFindings:
    def __init__(self) -> None:
        self.is_confirming = False  # whether a change has yet to last long enough to be reported
        self._open: list[_Open] = []
        self._closed: deque[tuple[float, Finding]] = deque(maxlen=MAX_OPEN)

    @property
    def findings(self) -> list[Finding]:
        return [one.finding for one in self._open]

    def said(self, finding: Finding) -> Alert | None:
        """Record a finding that has just been logged. Returns its alert, or None if it needs none."""
        if finding.severity == "info" and not finding.is_hang:
            return None
        level = SEVERITIES.index(finding.severity)
        known = [one for one in self._open if is_the_same(one.finding, finding)]
        if finding.until_step:
            if known and not finding.is_hang:
                return None  # `follow` closes it, unless another episode of the fault is still going on.
            self._open = [one for one in self._open if not any(one is old for old in known)]
            return Alert("ended", finding)
        if not known:
            self._open = [*self._open[1 - MAX_OPEN :], _Open(finding, level, set(finding.ranks))]
            return Alert("opened", finding)
        one = known[0]
        is_worse = level > one.level or not one.ranks.issuperset(finding.ranks)
        one.finding, one.level = finding, max(level, one.level)
        one.ranks.update(finding.ranks)
        return Alert("worsened", finding) if is_worse else None

    def follow(self, findings: Sequence[Finding], now: Moment, final: bool) -> list[Alert]:
        """The alerts for what a new report says of the open findings."""
        alerts, self.is_confirming = [], False
        for one in [one for one in self._open if not one.finding.is_hang]:
            alert = self._change(one, findings)
            event = alert.event if alert else ""
            if event != one.change or one.since is None:
                one.change, one.since = event, now
            if alert is None:
                continue
            if alert.closes and not final and self._flaps(one.finding, now.seconds):
                is_sure = now.seconds - one.since.seconds >= QUIET_S
            else:
                is_sure = final or now.is_long_after(one.since)
                self.is_confirming |= not is_sure
            if is_sure:
                alerts.append(alert)
                one.level = max(one.level, SEVERITIES.index(alert.finding.severity))
            if is_sure and alert.closes:
                self._open = [other for other in self._open if other is not one]
                self._closed.append((now.seconds, one.finding))
        return alerts

    def _change(self, one: _Open, findings: Sequence[Finding]) -> Alert | None:
        old = one.finding
        # The phase that a fault shows in may change, unless that phase has a warning of its own.
        others = [other.finding for other in self._open if other is not one and _fits(old, other.finding)]
        fitting = [new for new in findings if _fits(old, new) and not any(is_at(new, o) for o in others)]
        fitting.sort(key=lambda new: not is_at(old, new))
        if lasting := [new for new in fitting if new.stands]:
            one.finding = lasting[0]
            return (
                Alert("worsened", lasting[0]) if SEVERITIES.index(lasting[0].severity) > one.level else None
            )
        ended = [new for new in fitting if new.until_step and new.until_step >= (old.since_step or 0)]
        return Alert("ended", ended[0]) if ended else Alert("withdrawn", old)

    def _flaps(self, finding: Finding, now_s: float) -> bool:
        closings = sum(now_s - at < FLAPPING_S and _fits(old, finding) for at, old in self._closed)
        return closings >= MAX_CLOSINGS


def is_the_same(old: Finding, new: Finding) -> bool:
    return _fits(old, new) and is_at(old, new)


def is_at(one: Finding, other: Finding) -> bool:
    """Whether two findings are about the same phase, and the same callback in it."""
    places = [(finding.phase, finding.evidence.get("callback")) for finding in (one, other)]
    return places[0] == places[1]


def _fits(old: Finding, new: Finding) -> bool:
    """Whether two findings have the same rule, and do not blame entirely different ranks."""
    return old.rule == new.rule and not (old.ranks and new.ranks and set(old.ranks).isdisjoint(new.ranks))
