"""Gives a cause its severity, and makes a finding of it."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from ..records.report import SEVERITIES, Finding, Severity
from .rule import Cause

THRESHOLDS: dict[Severity, float] = {"info": 0.05, "warning": 0.10, "critical": 0.30}
# Costs are stored to a hundredth of a percent.
COST_DIGITS = 4


def limits(rule: str, thresholds: Mapping[str, float]) -> list[float]:
    """The cost from which each severity starts. A rule's own threshold overrides a general one."""
    found = list(THRESHOLDS.values())
    for prefix in ("", f"{rule}."):
        for index, name in enumerate(THRESHOLDS):
            if (limit := thresholds.get(prefix + name)) is not None:
                lower, higher = found[:index], found[index + 1 :]
                found = [*(min(x, limit) for x in lower), limit, *(max(x, limit) for x in higher)]
    return found


def least_cost(thresholds: Mapping[str, float]) -> float:
    """The cost below which no rule reports anything."""
    return min([THRESHOLDS["info"], *thresholds.values()])


def grade(rule: str, cause: Cause | Finding, thresholds: Mapping[str, float]) -> Finding | None:
    """`cause` with its severity, or None where it costs too little to mention."""
    if isinstance(cause, Finding):
        # The JSON round trip rejects anything in a user's finding that could not be written to the report.
        plain = msgspec.json.decode(msgspec.json.encode(cause, enc_hook=_plain), type=Finding)
        return _regraded(rule, msgspec.structs.replace(plain, explained_by=None), thresholds)
    cost = None if cause.cost is None else rounded_cost(cause.cost)
    index = sum(cost is not None and cost >= start for start in limits(rule, thresholds)) - 1
    if (index := max(index, SEVERITIES.index(cause.at_least) if cause.at_least else -1)) < 0:
        return None
    return Finding(
        rule=rule,
        severity=SEVERITIES[index],
        ranks=sorted(map(int, cause.ranks)),
        phase=cause.phase,
        cost=cost,
        cost_low=cost,
        cost_high=cost,
        cost_bound=cause.bound if cause.cost is not None else None,
        since_step=cause.since_step,
        message=cause.message,
        evidence=rounded_evidence(cause.evidence),
        fix=cause.fix,
        code=list(cause.code),
    )


def rounded_cost(cost: float) -> float:
    return round(min(max(float(cost), 0.0), 1.0), COST_DIGITS)


def badness(finding: Finding) -> tuple[int, float]:
    """The key that sorts findings. One without a price may cost anything, unless it is mere information."""
    unpriced = 0.0 if finding.severity == "info" else math.inf
    return SEVERITIES.index(finding.severity), unpriced if finding.cost is None else finding.cost


def _regraded(rule: str, finding: Finding, thresholds: Mapping[str, float]) -> Finding | None:
    """Applies the user's thresholds to a finding from the user's own rule.

    The finding keeps its severity unless its cost is on the other side of a threshold that they set.
    """
    if finding.cost is None:
        return finding
    index = SEVERITIES.index(finding.severity)
    for at, (name, start) in enumerate(zip(SEVERITIES, limits(rule, thresholds), strict=True)):
        if name in thresholds or f"{rule}.{name}" in thresholds:
            index = max(index, at) if finding.cost >= start else min(index, at - 1)
    return msgspec.structs.replace(finding, severity=SEVERITIES[index]) if index >= 0 else None


def _plain(value: object) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def rounded_evidence(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): rounded_evidence(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded_evidence(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value
