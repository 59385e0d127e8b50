"""Joins what the recent window shows to what the whole run shows, so that each fault is listed once."""

from msgspec.structs import replace

from ..analyse.recent import MIN_CHANGE_MS
from ..analyse.run import Run
from ..records import wording
from ..records.phases import COMPUTE, PHASES
from ..records.report import SEVERITIES, Finding
from .grading import rounded_cost
from .spans import began, span

# A fault that the whole run shows gets its present cost too, if that is this many times as high.
WORSE_NOW = 1.1
_COMPUTE = {PHASES[phase] for phase in COMPUTE}


def with_the_present(run: Run, window: Run, whole: list[Finding], present: list[Finding]) -> list[Finding]:
    rounds, findings = window.rounds, list(whole)
    window_ms, run_ms = float(rounds.wall_ms @ rounds.weight), float(run.rounds.wall_ms @ run.rounds.weight)
    serious = [
        now for now in present if now.severity != "info" and (now.cost or 0) * window_ms >= MIN_CHANGE_MS
    ]
    for now in serious:
        since, _ = span(run, now, rounds, lasts=True)
        same = [old for old in whole if _same_fault(old, now, serious)]
        findings = [old for old in findings if not any(old is other for other in same)]
        if known := [old for old in same if _is_priced_already(old, now, since)]:
            findings += [_with_cost_now(old, now, since) for old in known]
            continue
        lost_ms = (now.cost or 0) * rounds.step_ms * (run.steps - max(since - 1, run.warmup.job_steps))
        findings.append(
            replace(
                now,
                since_step=since,
                cost_over_run=rounded_cost(min(lost_ms / run_ms, now.cost or 0)),
                message=now.message + began(since),
                evidence=now.evidence | {"cost_now": now.cost},
            )
        )
    return findings


def _is_priced_already(old: Finding, now: Finding, since: int) -> bool:
    """Whether the whole run shows the fault of `now` as serious too, on the same ranks."""
    alike = (old.rule, old.phase) == (now.rule, now.phase) and old.ranks == now.ranks
    return old.severity != "info" and (alike or (old.rule == now.rule and since == 1))


def _with_cost_now(old: Finding, now: Finding, since: int) -> Finding:
    if since == 1 or (now.cost or 0) < WORSE_NOW * (old.cost or 0):
        return old
    message = old.message.removesuffix(began(old.since_step or 1))
    when = began(since) if (old.since_step or 1) > 1 else f" It got worse at about step {since:,}."
    return replace(
        old,
        severity=max(old.severity, now.severity, key=SEVERITIES.index),
        since_step=since,
        message=f"{message} It costs {wording.percent(now.cost or 0)} of each step now.{when}",
        evidence=old.evidence | {"cost_now": now.cost},
    )


def same_place(one: Finding, other: Finding) -> bool:
    """Whether two findings are about the same ranks and the same part of the step."""
    phases = {one.phase, other.phase}
    ranks = not one.ranks or not other.ranks or not set(one.ranks).isdisjoint(other.ranks)
    return ranks and (len(phases) == 1 or None in phases or phases <= _COMPUTE)


def _same_fault(old: Finding, now: Finding, present: list[Finding]) -> bool:
    if old.cost is None or old.until_step or not same_place(old, now):
        return False
    if old.rule == now.rule:
        # A fault in another compute phase is the same one only if the present does not show both.
        return old.phase == now.phase or not any((f.rule, f.phase) == (old.rule, old.phase) for f in present)
    # Seen over the whole run, a fault that began late or has moved can pass for a more general one.
    general = old.rule == "uneven-load" or (old.since_step or 1) > 1
    return general and not any(other.rule == old.rule for other in present)
