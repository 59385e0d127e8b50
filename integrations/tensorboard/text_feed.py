"""Decides when the Text view's entries are written again, so that the newest of each is current."""

from scaleguard import Update

from ..pace import Backoff
from .text import findings_text, verdict_text

# The Text view sorts by tag, so this one comes first.
VERDICT_TAG = "current_verdict"
# While nothing changes, the figures are refreshed at this pace.
REFRESHES = {"growth": 0.5, "shortest_s": 30.0, "longest_s": 900.0}
# Findings that go back and forth are written no more often than this.
CHANGES = {"growth": 0.0, "shortest_s": 15.0, "longest_s": 15.0}
# A cost has changed once it is this far from the one that was written.
COST_CHANGE = 0.05


class TextFeed:
    """One entry has the verdict and all findings. Each rule that has warned has an entry of its own."""

    def __init__(self) -> None:
        self._refreshes, self._changes = Backoff(**REFRESHES), Backoff(**CHANGES)
        self._costs: dict[object, float] = {}  # as they were last written, by finding
        self._written: dict[str, str] = {}  # by rule

    def take(self, update: Update, now: float, news: bool) -> dict[str, str]:
        """The Markdown to write now, by tag."""
        if not (news or update.run.warmed_up):
            return {}
        costs: dict[object, float] = {update.report.healthy: 0.0} | {
            (one.subject, one.severity, one.until_step): one.cost or 0.0
            for one, _ in update.report.problems
            if one.severity != "info" or one.rule in self._written
        }
        has_changed = costs.keys() != self._costs.keys() or any(
            abs(cost - self._costs[key]) >= COST_CHANGE for key, cost in costs.items()
        )
        if not self._refreshes.due(now, news or (has_changed and self._changes.due(now))):
            return {}
        self._costs = costs
        # A rule gets its entry once the live run is sure of a finding, or else at the end.
        said = [finding for finding, _ in update.report.problems] if update.final else []
        said += [*update.new_findings, *(alert.finding for alert in update.alerts)]
        texts = {rule: findings_text(rule, update) for rule in (*self._written, *(one.rule for one in said))}
        changed = {rule: text for rule, text in texts.items() if text != self._written.get(rule)}
        self._written = texts
        return {VERDICT_TAG: verdict_text(update)} | {
            f"findings/{rule}": text for rule, text in changed.items()
        }
