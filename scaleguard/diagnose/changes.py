"""Ties a change, such as a slowdown, to its cause. The two are the same lost time, and so one problem."""

from msgspec.structs import replace

from ..records.report import SEVERITIES, Finding
from .grading import badness
from .spans import began
from .window import same_place

# A cause explains a change if it costs at least this share of it.
MOST = 0.5


def with_their_causes(causes: list[Finding], changes: list[Finding]) -> list[Finding]:
    """All findings, worst first. A change whose cause is known comes right after that cause."""
    problems: list[list[Finding]] = [[cause] for cause in causes]
    for change in changes:
        related = [problem for problem in problems[: len(causes)] if _explains(problem[0], change)]
        if not related or sum(problem[0].cost or 0 for problem in related) < MOST * (change.cost or 0):
            problems.append([change])
            continue
        problem = max(related, key=lambda problem: (problem[0].phase == change.phase, badness(problem[0])))
        cause = problem[0]
        if "slope_ms_per_step" in change.evidence and change.since_step and cause.since_step:
            # A fault that grows steadily has no moment at which it set in.
            message = cause.message.removesuffix(began(cause.since_step))
            problem[0] = replace(cause, since_step=min(cause.since_step, change.since_step), message=message)
        worse = badness(change) > badness(cause)
        problem.append(replace(change, severity=cause.severity, cost=cause.cost) if worse else change)
    findings: list[Finding] = []
    for first, *explained in sorted(problems, key=lambda problem: badness(problem[0]), reverse=True):
        findings += [first, *[replace(change, explained_by=len(findings)) for change in explained]]
    return findings


def _explains(cause: Finding, change: Finding) -> bool:
    if not cause.cost or cause.rule in ("unsharded-data", "slow-start"):  # These make no step longer.
        return False
    if SEVERITIES.index(cause.severity) < min(SEVERITIES.index(change.severity), 1):
        return False
    # A change within the run is not explained by a fault that is over, or by an old one in another phase.
    if change.rule == "slowdown":
        creeps = "slope_ms_per_step" in change.evidence
        if cause.until_step or not (creeps or (cause.since_step or 1) > 1 or cause.phase == change.phase):
            return False
    if change.phase == "wait":
        return cause.rule in ("uneven-load", "gc-pauses", "cpu-contention", "cpu-oversubscribed")
    return same_place(cause, change) and set(cause.ranks) <= set(change.ranks or cause.ranks)
