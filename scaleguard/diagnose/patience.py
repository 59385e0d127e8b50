"""Says when a fault in the weights has lasted long enough to be told."""

from ..analyse.rounds import PRESENT_MS, PRESENT_ROUNDS
from ..analyse.run import Run


def has_lasted(run: Run, since_step: int) -> bool:
    """Whether what began at that step has had its time to pass, as by a first averaging of the weights."""
    steps = run.steps - since_step
    is_long = steps >= PRESENT_ROUNDS * run.work.accumulation or steps * (run.step_ms or 0) >= PRESENT_MS
    return is_long or run.meta.state != "running"
