"""The checkpoint interval that loses least, after Young (1974) and Daly (2006)."""

import math
from collections.abc import Sequence

from ..records.goodput import CheckpointAdvice
from .attempt import Attempt


def best_interval_s(save_s: float, between_failures_s: float) -> float:
    """The best interval by Daly's higher-order estimate. For cheap saves it is Young's square root."""
    ratio = save_s / (2 * between_failures_s)
    if ratio >= 1:
        return between_failures_s
    return math.sqrt(2 * save_s * between_failures_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_s


def checkpoint_advice(job: Sequence[Attempt]) -> CheckpointAdvice | None:
    """Advice on the checkpoint interval. It is None until the job has both saved and been interrupted."""
    states = [attempt.state(attempt is job[-1]) for attempt in job if attempt.progress.steps]
    failures = sum(state not in ("finished", "running") for state in states)
    saves, working_s = sum(one.progress.saves for one in job), sum(one.progress.working_s for one in job)
    if not (failures and saves and working_s):
        return None
    saving_s = sum(attempt.progress.checkpoint_s for attempt in job)
    between_failures_s = (working_s + saving_s) / failures
    best_s = best_interval_s(saving_s / saves, between_failures_s)
    counted = sum(attempt.progress.counted for attempt in job)
    return CheckpointAdvice(
        save_s=round(saving_s / saves, 4),
        between_failures_s=round(between_failures_s, 3),
        interval_s=round(working_s / saves, 3),
        best_interval_s=round(best_s, 3),
        best_interval_steps=max(round(best_s * counted / working_s), 1) if counted else None,
    )
