"""Writes the finding for a loss that has been judged."""

from ...records import wording
from ...records.report import SEVERITIES, Finding
from ..grading import rounded_cost, rounded_evidence
from .interval import Price
from .judging import Judged

# A fault's present cost is given beside that over the run if it is this many times as high.
DEARER_NOW = 1.1
# A fault that was too short to matter over the run has no cost, and has this key in its evidence instead.
WHILE_IT_LASTED = "cost_while_it_lasted"
WORSE_SINCE = "worse_since_step"


def finding_of(rule: str, judged: Judged, is_dated: bool = False, is_explained: bool = False) -> Finding:
    """The finding for a judged loss.

    `is_dated` says that the rule's own message gives the steps. `is_explained` leaves the cost out of the
    message, since the cause's finding gives it.
    """
    label, part, evidence = judged.label, judged.in_part, dict(judged.label.evidence)
    price: Price | None = judged.price

    def worded(price: Price) -> str:
        cost, low, high = map(rounded_cost, (price.cost, price.low, price.high))
        return wording.price(cost, low, high, label.bound)

    costs = (
        f"That costs {worded(judged.price)} of {'each step now' if judged.is_priced_by_part else 'this run'}."
    )
    if part and judged.until_step and judged.is_priced_by_part:
        price, evidence[WHILE_IT_LASTED] = None, rounded_cost(part.cost)
        costs = f"While it lasted, that cost {worded(part)} of each step."
    elif (
        part
        and not judged.until_step
        and (judged.is_priced_by_part or part.cost >= DEARER_NOW * judged.over_run.cost)
    ):
        evidence["cost_now"] = rounded_cost(part.cost)
        costs += f" It costs {worded(part)} of each step now." * (not judged.is_priced_by_part)
    if judged.worse_since_step:
        evidence[WORSE_SINCE] = judged.worse_since_step
    sentences = [label.message, costs * (not is_explained), *label.details, _when(judged) * (not is_dated)]
    return Finding(
        rule=rule,
        severity=SEVERITIES[judged.level],
        ranks=sorted(map(int, label.ranks)),
        phase=label.phase,
        cost=rounded_cost(price.cost) if price else None,
        cost_low=rounded_cost(price.low) if price else None,
        cost_high=rounded_cost(price.high) if price else None,
        cost_bound=label.bound if price else None,
        cost_over_run=rounded_cost(judged.over_run.cost) if price and judged.is_priced_by_part else None,
        since_step=judged.since_step,
        until_step=judged.until_step,
        message=" ".join(filter(None, sentences)),
        evidence=rounded_evidence(evidence),
        fix=label.fix,
        code=list(label.code),
    )


def _when(judged: Judged) -> str:
    since, until, worse = judged.since_step, judged.until_step, judged.worse_since_step
    if since == until:
        return f"It happened at about step {until:,}."
    if until:
        return f"It lasted from about step {since:,} to {until:,}."
    began = f"It began at about step {since:,}." * (1 < since != worse)
    return f"{began} It got worse at about step {worse:,}.".lstrip() if worse else began
