"""Decides when a fault in the weights has lasted long enough to be reported."""

from ..analyse.rounds import PRESENT_MS, PRESENT_ROUNDS
from ..analyse.run import Run


def has_lasted(run: Run, since_step: int) -> bool:
    """Whether a fault that began at `since_step` has lasted long enough to report, or the run has ended.

    The delay lets it resolve by itself, as when the job first averages its weights.
    """
    steps = run.steps - since_step
    is_long = steps >= PRESENT_ROUNDS * run.work.accumulation or steps * (run.step_ms or 0) >= PRESENT_MS
    return is_long or run.meta.state != "running"
