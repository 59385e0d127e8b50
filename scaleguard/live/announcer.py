"""Says each finding once, through logging, as soon as it is sure."""

import contextlib
import logging
import sys
from collections.abc import Sequence

from ..analyse.run import Run
from ..diagnose.catalogue import built_in_rules
from ..diagnose.hangs import resumed
from ..diagnose.rule import Rule
from ..present.terminal import finding_text
from ..records.report import Finding
from .faults import LOG

# A finding from timings is sure once it has held over this many further rounds and seconds...
LASTING_ROUNDS, LASTING_S = 8, 0.5
# ...or, where steps are very long, over this many seconds and one more round.
LONG_S = 60.0
# Hangs that a run's report keeps.
MAX_HANGS = 4


def say(finding: Finding) -> None:
    # That a hang is over matters as much as the hang did.
    quiet = finding.severity == "info" and finding.rule != "hang"
    if not quiet and LOG.isEnabledFor(logging.WARNING):
        _leave_progress_bar()
    LOG.log(logging.INFO if quiet else logging.WARNING, "%s", finding_text(finding))


def _leave_progress_bar() -> None:
    """End the line of a tqdm bar. Its own way to write takes a lock that the training thread needs."""
    bars = getattr(getattr(sys.modules.get("tqdm"), "tqdm", None), "_instances", None)
    with contextlib.suppress(Exception):
        if bars:
            sys.stderr.write("\n")


class Announcer:
    def __init__(self, own_rules: Sequence[Rule]) -> None:
        self._immediate = {rule.name for rule in (*built_in_rules().values(), *own_rules) if rule.immediate}
        self._said: dict[tuple[str, bool], set[int]] = {}  # by rule and whether it is serious: the culprits
        self._held_since: dict[tuple[object, ...], tuple[float, float]] = {}

    def announce(self, findings: Sequence[Finding], run: Run, now: float, final: bool) -> list[Finding]:
        """Say those of `findings` that are new and sure, and return them."""
        rounds, new = float(run.rounds.weight.sum()), []
        held: dict[tuple[object, ...], tuple[float, float]] = {}
        for finding in findings:
            serious = finding.severity != "info"
            said = self._said.get((finding.rule, serious), self._said.get((finding.rule, True)))
            if finding.rule == "hang" or (said is not None and said.issuperset(finding.ranks)):
                continue
            key = finding.rule, serious, finding.phase, *finding.ranks
            since, rounds_then = held[key] = self._held_since.get(key, (now, rounds))
            lasted = now - since >= (LASTING_S if rounds - rounds_then >= LASTING_ROUNDS else LONG_S)
            # Small costs come and go, so information from timings waits for the end.
            if final or finding.rule in self._immediate or (serious and lasted and rounds > rounds_then):
                self._said.setdefault((finding.rule, serious), set()).update(finding.ranks)
                new.append(finding)
                say(finding)
        self._held_since = held
        return new


class Hangs:
    """Says when a hang begins and when it ends."""

    def __init__(self, ignored: bool) -> None:
        self.findings: list[Finding] = []
        self._ignored = ignored
        self._began: float | None = None

    @property
    def ongoing(self) -> bool:
        return self._began is not None

    def begin(self, finding: Finding, began: float) -> list[Finding]:
        if self._ignored:
            return []
        self._began = began
        self.findings = [*self.findings[1 - MAX_HANGS :], finding]
        say(finding)
        return [finding]

    def end_if_moved(self, moved_at: float) -> list[Finding]:
        """`moved_at` is when this rank last made progress."""
        # The two times are rounded differently, so progress is what comes clearly later.
        if self._began is None or moved_at < self._began + 0.01:
            return []
        self.findings[-1] = resumed(self.findings[-1], moved_at - self._began)
        self._began = None
        say(self.findings[-1])
        return self.findings[-1:]
