"""Which of a run's earlier runs did the same work, so that their step times compare."""

import math

from ..analyse.run import Run
from ..records.meta import EarlierRun

# Batches of varying size, and inputs of varying length, differ by about this much between two runs of a job.
SAME_WORK = 0.1


def other_work(run: Run, earlier: EarlierRun) -> str | None:
    """How `earlier` differs from `run` in what a step does, if it does."""
    now, then = run.work, earlier.work
    for name, old, new, tolerance in (
        ("a world size of", earlier.world_size, run.world_size, 0),
        ("a batch size of", then.batch_size, now.batch_size, SAME_WORK),
        ("an input size of", then.input_size, now.input_size, SAME_WORK),
        ("gradient accumulation over", then.accumulation, now.accumulation, 0),
    ):
        if not math.isclose(old, new, rel_tol=tolerance):
            return f"{name} {old:,.0f}, and this run {new:,.0f}"
    return None


def mismatch_note(run: Run) -> str | None:
    """Says why a baseline that the user named is not used. Silence would read as "no slower"."""
    baseline = run.meta.baseline
    if baseline and baseline.named and run.warmed_up:
        for earlier in baseline.runs:
            if why := other_work(run, earlier):
                return (
                    f"The baseline {earlier.name} is not compared: it had {why}. `scaleguard compare` allows "
                    "for that."
                )
    return None
