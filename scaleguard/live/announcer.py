"""Logs each fault as soon as it is confirmed, and again when it is worse, over or withdrawn."""

import contextlib
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ..analyse.run import Run
from ..diagnose.catalogue import built_in_rules
from ..diagnose.hangs import is_the_same_hang
from ..diagnose.model.words import WORSE_SINCE
from ..diagnose.rule import Rule
from ..present.terminal import finding_text
from ..records.report import Alert, Finding, Report
from ..records.wording import printable
from .faults import LOG
from .moment import Moment
from .open_findings import OpenFindings, is_at, is_the_same

MAX_REMEMBERED = 256
# A recurring fault is logged this many times, and after that only if its last warning has been closed.
MAX_TIMES = 3


def say(finding: Finding, changes: Sequence[Finding] = ()) -> None:
    # That a hang is over matters as much as the hang did.
    quiet = finding.severity == "info" and not finding.is_hang
    _log(logging.INFO if quiet else logging.WARNING, finding_text(finding, changes))


def _say_change(alert: Alert) -> None:
    """Logs that a warning is worse, over or withdrawn, at WARNING so that it reaches the same readers."""
    word, _, rest = alert.summary.partition(": ")
    _log(logging.WARNING, printable(f"ScaleGuard {word.lower()}: {rest}"))


def _log(level: int, text: str) -> None:
    if level == logging.WARNING and LOG.isEnabledFor(level):
        _leave_progress_bar()
    LOG.log(level, "%s", text)


def _leave_progress_bar() -> None:
    """End the line of a tqdm bar. `tqdm.write` would take a lock that the training thread needs."""
    bars = getattr(getattr(sys.modules.get("tqdm"), "tqdm", None), "_instances", None)
    with contextlib.suppress(Exception):
        if bars:
            sys.stderr.write("\n")


@dataclass
class _Said:
    finding: Finding
    at_step: int  # at which it was last seen
    is_closed: bool  # It had ended when it was logged, or has since been logged as over or withdrawn.


class Announcer:
    def __init__(self, own_rules: Sequence[Rule]) -> None:
        self.is_confirming = False  # whether a serious finding or a change has yet to last long enough to log
        self.open = OpenFindings()
        self._immediate = {rule.name for rule in (*built_in_rules().values(), *own_rules) if rule.immediate}
        self._said: list[_Said] = []
        self._held_since: dict[tuple[object, ...], Moment] = {}

    def announce(
        self, report: Report, run: Run, now: float, final: bool
    ) -> tuple[list[Finding], list[Alert]]:
        """Log the findings that are new and confirmed. Returns those findings, and the alerts."""
        moment = Moment(now, run.steps / float(run.rounds.steps[-1] if len(run.rounds) else 1))
        new = self._say_new(report, run, moment, final)
        alerts = [alert for finding in new if (alert := self.open.said(finding))]
        for alert in self.open.follow(report.findings, moment, final):
            alerts.append(alert)
            _say_change(alert)
            if alert.closes:
                self._close(alert.finding)
        self.is_confirming |= self.open.is_confirming
        return new, alerts

    def _say_new(self, report: Report, run: Run, now: Moment, final: bool) -> list[Finding]:
        # Until every rank has reported, a mistake that all of them make would be blamed on a few.
        everyone = final or len(run.meta.ranks) + len(run.meta.absent) >= run.world_size
        held: dict[tuple[object, ...], Moment] = {}
        new, self.is_confirming = [], False
        for finding, changes in report.problems:
            if not (everyone or finding.is_hang) or self._was_said(finding, report.findings, run.steps):
                continue
            serious = finding.severity != "info"
            key = finding.rule, serious, finding.phase, *finding.ranks
            since = held[key] = self._held_since.get(key, now)
            # Small costs come and go, so information from timings waits for the end.
            if final or finding.rule in self._immediate or (serious and now.is_long_after(since)):
                said = _Said(finding, run.steps, is_closed=bool(finding.until_step))
                self._said = [*self._said[-MAX_REMEMBERED:], said]
                new.append(finding)
                say(finding, changes)
            else:
                self.is_confirming |= serious
        self._held_since = held
        return new

    def _was_said(self, finding: Finding, current: Sequence[Finding], step: int) -> bool:
        if finding.is_hang:
            return any(is_the_same_hang(said.finding, finding) for said in self._said)
        # A warning that comes back after it was closed is logged again.
        known = [said for said in self._said if not (finding.stands and said.is_closed)]
        times = [said for said in self._said if _is_alike(said.finding, finding)]
        if len(times) >= MAX_TIMES and not (finding.stands and times[-1].is_closed):
            return True
        alike = [said for said in known if _may_be_the_same(said, finding, current)]
        for said in alike if not finding.until_step else ():
            said.at_step = step
        return bool(alike) and {rank for one in alike for rank in one.finding.ranks}.issuperset(finding.ranks)

    def _close(self, closed: Finding) -> None:
        still_open = [one for one in self.open.findings if one.rule == closed.rule]
        for said in self._said:
            if said.finding.rule == closed.rule:
                said.is_closed |= not any(is_the_same(one, said.finding) for one in still_open)


def _may_be_the_same(said: _Said, finding: Finding, current: Sequence[Finding]) -> bool:
    """Whether `finding` may be the fault that was already logged as `said`.

    It is not if it began after `said` was last seen, or if the report lists the two separately. A fault that
    suddenly gets much worse is logged once more, when that makes it critical.
    """
    old = said.finding
    if old.rule != finding.rule or (old.severity == "info" and finding.severity != "info"):
        return False
    if WORSE_SINCE in finding.evidence:
        if finding.severity == "critical" != old.severity:
            return False
    elif (finding.since_step or 0) > max(said.at_step, 1):
        return False
    return is_at(old, finding) or not any(other.rule == old.rule and is_at(other, old) for other in current)


def _is_alike(one: Finding, other: Finding) -> bool:
    return (one.rule, one.ranks) == (other.rule, other.ranks) and is_at(one, other)
