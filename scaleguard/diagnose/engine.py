"""Runs the rules over a run, grades what they find and puts it in order."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ..analyse.run import Run
from ..records.report import SEVERITIES, Finding, Severity
from .catalogue import built_in_rules
from .rule import COST_DIGITS, Cause, Rule, Stage

THRESHOLDS: dict[Severity, float] = {"info": 0.05, "warning": 0.10, "critical": 0.30}

Failed = Callable[[str, Exception], None]


def find_causes(run: Run, failed: Failed, own_rules: Sequence[Rule] = ()) -> list[Finding]:
    """All findings, worst first. A rule that raises goes to `failed` and costs only its own findings."""
    causes: list[Finding] = list(run.meta.recorded)
    changes: list[Finding] = []
    replayed = run

    def apply(rule: Rule) -> bool:
        """Whether the rule has had its say."""
        nonlocal replayed
        is_change, said = rule.stage == Stage.CHANGE, False
        try:
            for cause in _listed(rule.check(run if is_change else replayed)):
                if finding := grade(rule.name, cause, run.meta.thresholds):
                    (changes if is_change else causes).append(finding)
                # A rule that is ignored, or whose threshold was raised, still takes its time. Otherwise a
                # general rule would report it instead.
                elif isinstance(cause, Cause) and _level(cause, list(THRESHOLDS.values())) < 0:
                    continue
                said = True
                if isinstance(cause, Cause) and cause.removed is not None:
                    replayed = replace(replayed, rounds=replayed.rounds.without(cause.removed))
        except Exception as error:
            failed(rule.name, error)
            return True
        return said

    rules = [*built_in_rules().values(), *own_rules]
    silent: list[tuple[Rule, Run]] = []  # with the run as the rule saw it
    for stage in Stage:
        if stage == Stage.REMAINDER:
            # What hid behind a straggler shows once that is replayed away, and must keep its own name.
            for rule in [rule for rule, seen in silent if seen is not replayed]:
                apply(rule)
        for rule in rules:
            if rule.stage == stage and not apply(rule) and stage == Stage.SPECIFIC:
                silent.append((rule, replayed))
    findings = [finding for finding in causes if finding.rule not in run.meta.ignore]
    findings += [
        _behind_its_cause(change, findings) for change in changes if change.rule not in run.meta.ignore
    ]
    return sorted(findings, key=_badness, reverse=True)


def _listed(result: Iterable[Finding | Cause] | Finding | None) -> list[Finding | Cause]:
    """A user's `check` may return one finding, or nothing, where it was meant to yield."""
    found: list[Finding | Cause] = [result] if isinstance(result, Finding) else list(result or ())
    for item in found:
        if not isinstance(item, Finding | Cause):
            raise TypeError(f"check() must yield Finding objects, not {type(item).__name__}")
    return found


def _limits(rule: str, thresholds: Mapping[str, float]) -> list[float]:
    """The cost from which each severity starts. A general limit gives way to a more specific one."""
    limits = list(THRESHOLDS.values())
    for prefix in ("", f"{rule}."):
        for index, name in enumerate(THRESHOLDS):
            if (limit := thresholds.get(prefix + name)) is not None:
                lower, higher = limits[:index], limits[index + 1 :]
                limits = [*(min(x, limit) for x in lower), limit, *(max(x, limit) for x in higher)]
    return limits


def _level(cause: Cause, limits: list[float]) -> int:
    """The index of its severity; -1 where it has none."""
    level = sum(cause.cost is not None and cause.cost >= limit for limit in limits) - 1
    if cause.sustained is not None and cause.sustained < limits[1]:
        level = min(level, 0)
    return max(level, SEVERITIES.index(cause.at_least)) if cause.at_least else level


def grade(rule: str, cause: Cause | Finding, thresholds: Mapping[str, float]) -> Finding | None:
    """`cause` with its severity, or None where it costs too little to mention."""
    if isinstance(cause, Finding):
        # Through JSON and back, so that a user's rule cannot put in the report what could not be written.
        return msgspec.json.decode(msgspec.json.encode(cause, enc_hook=_plain), type=Finding)
    level = _level(cause, _limits(rule, thresholds))
    if level < 0:
        return None
    cost = None if cause.cost is None else min(max(float(cause.cost), 0.0), 1.0)
    return Finding(
        rule=rule,
        severity=SEVERITIES[level],
        ranks=sorted(map(int, cause.ranks)),
        phase=cause.phase,
        cost=None if cost is None else round(cost, COST_DIGITS),
        message=cause.message,
        evidence=_rounded(cause.evidence),
        fix=cause.fix,
    )


def _badness(finding: Finding) -> tuple[int, float]:
    # A mistake that cannot be priced may cost anything, so it leads its severity; mere information trails.
    unpriced = 0.0 if finding.severity == "info" else math.inf
    return SEVERITIES.index(finding.severity), unpriced if finding.cost is None else finding.cost


def _behind_its_cause(change: Finding, causes: list[Finding]) -> Finding:
    """A change and its cause are the same lost time, so the change never ranks above the cause."""
    related = [
        c
        for c in causes
        if c.cost and c.phase == change.phase and set(c.ranks) <= set(change.ranks or c.ranks)
    ]
    cause = max(related, key=_badness, default=None)
    if cause is None or _badness(change) <= _badness(cause) or (cause.cost or 0) < (change.cost or 0) / 2:
        return change
    return msgspec.structs.replace(change, severity=cause.severity, cost=cause.cost)


def _plain(value: object) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _rounded(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value
