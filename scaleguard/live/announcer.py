"""Says each fault once, through logging, as soon as it is sure."""

import contextlib
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ..analyse.run import Run
from ..diagnose.catalogue import built_in_rules
from ..diagnose.model.words import WORSE_SINCE
from ..diagnose.rule import Rule
from ..present.terminal import finding_text
from ..records.report import Finding, Report
from .faults import LOG

# A finding from timings is sure once it has held over this many further rounds and seconds. Where rounds are
# long, one more is enough once the longer time has passed.
LASTING_ROUNDS, LASTING_S, LONG_S = 8, 0.5, 3.0
MAX_REMEMBERED = 256
# A fault that keeps coming back is said this often.
MAX_TIMES = 3


def say(finding: Finding, changes: Sequence[Finding] = ()) -> None:
    # That a hang is over matters as much as the hang did.
    quiet = finding.severity == "info" and not finding.is_hang
    if not quiet and LOG.isEnabledFor(logging.WARNING):
        _leave_progress_bar()
    LOG.log(logging.INFO if quiet else logging.WARNING, "%s", finding_text(finding, changes))


def _leave_progress_bar() -> None:
    """End the line of a tqdm bar. Its own way to write takes a lock that the training thread needs."""
    bars = getattr(getattr(sys.modules.get("tqdm"), "tqdm", None), "_instances", None)
    with contextlib.suppress(Exception):
        if bars:
            sys.stderr.write("\n")


@dataclass
class _Said:
    finding: Finding
    at_step: int  # at which it was last seen


class Announcer:
    def __init__(self, own_rules: Sequence[Rule]) -> None:
        self.is_confirming = False  # whether a serious finding is waiting to have lasted
        self._immediate = {rule.name for rule in (*built_in_rules().values(), *own_rules) if rule.immediate}
        self._said: list[_Said] = []
        self._held_since: dict[tuple[object, ...], tuple[float, float]] = {}

    def announce(self, report: Report, run: Run, now: float, final: bool) -> list[Finding]:
        """Say the report's problems that are new and sure, and return them."""
        # Until every rank has been heard of, a mistake that all of them make would be laid on a few.
        everyone = final or len(run.meta.ranks) + len(run.meta.absent) >= run.world_size
        rounds = run.steps / float(run.rounds.steps[-1] if len(run.rounds) else 1)
        held: dict[tuple[object, ...], tuple[float, float]] = {}
        new, self.is_confirming = [], False
        for finding, changes in report.problems:
            if not (everyone or finding.is_hang) or self._was_said(finding, report.findings, run.steps):
                continue
            serious = finding.severity != "info"
            key = finding.rule, serious, finding.phase, *finding.ranks
            since, rounds_then = held[key] = self._held_since.get(key, (now, rounds))
            lasted = now - since >= (LASTING_S if rounds - rounds_then >= LASTING_ROUNDS else LONG_S)
            # Small costs come and go, so information from timings waits for the end.
            if final or finding.rule in self._immediate or (serious and lasted and rounds >= rounds_then + 1):
                self._said = [*self._said[-MAX_REMEMBERED:], _Said(finding, run.steps)]
                new.append(finding)
                say(finding, changes)
            else:
                self.is_confirming |= serious
        self._held_since = held
        return new

    def _was_said(self, finding: Finding, current: Sequence[Finding], step: int) -> bool:
        if finding.is_hang:
            return any(said.finding == finding for said in self._said)
        if sum(_is_alike(said.finding, finding) for said in self._said) >= MAX_TIMES:
            return True
        alike = [said for said in self._said if _may_be_the_same(said, finding, current)]
        for said in alike if not finding.until_step else ():
            said.at_step = step
        return bool(alike) and {rank for one in alike for rank in one.finding.ranks}.issuperset(finding.ranks)


def _may_be_the_same(said: _Said, finding: Finding, current: Sequence[Finding]) -> bool:
    """A fault is another one if it began after `said` was last seen, or if the two now stand side by side.

    One that suddenly gets much worse is said once more, when that makes it critical.
    """
    old = said.finding
    if old.rule != finding.rule or (old.severity == "info" and finding.severity != "info"):
        return False
    if WORSE_SINCE in finding.evidence:
        if finding.severity == "critical" != old.severity:
            return False
    elif (finding.since_step or 0) > max(said.at_step, 1):
        return False
    return _place(old) == _place(finding) or not any(
        other.rule == old.rule and _place(other) == _place(old) for other in current
    )


def _is_alike(one: Finding, other: Finding) -> bool:
    return (one.rule, one.ranks, _place(one)) == (other.rule, other.ranks, _place(other))


def _place(finding: Finding) -> tuple[object, ...]:
    return finding.phase, finding.evidence.get("callback")
