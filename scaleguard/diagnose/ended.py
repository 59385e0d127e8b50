"""Keeps a fault in the report after it has ended, when it was too short to show over the whole run."""

from msgspec.structs import replace

from ..analyse.rounds import Rounds
from ..analyse.run import Run
from ..records.report import Finding
from .catalogue import built_in_rules
from .spans import span
from .window import same_place

MAX_KEPT = 8


class EndedFaults:
    def __init__(self) -> None:
        self.findings: tuple[Finding, ...] = ()
        self._open: list[tuple[Finding, Rounds]] = []  # each with the rounds that it was priced on

    def watch(self, run: Run, announced: list[Finding]) -> None:
        """Take note of the faults that have just been announced."""
        for finding in announced:
            if finding.rule in built_in_rules() and "cost_now" in finding.evidence and run.window:
                self._open.append((replace(finding, cost=finding.evidence["cost_now"]), run.window.rounds))
        del self._open[:-MAX_KEPT]

    def update(self, run: Run, current: list[Finding]) -> bool:
        """Returns whether a fault has ended and gone from the `current` findings."""
        before, still_open = self.findings, []
        for finding, priced in self._open:
            shown = any(f.rule == finding.rule and f.cost and same_place(f, finding) for f in current)
            if shown or not (until := span(run, finding, priced)[1]) or until < (finding.since_step or 0):
                still_open.append((finding, priced))
                continue
            ended = replace(
                finding,
                severity="info",
                cost=None,
                cost_over_run=None,
                until_step=until,
                message=f"This ended at about step {until:,}. While it lasted: {finding.message}",
                evidence=finding.evidence | {"cost_while_it_lasted": finding.cost},
            )
            self.findings = (*self.findings[1 - MAX_KEPT :], ended)
        self._open = still_open
        return self.findings is not before
