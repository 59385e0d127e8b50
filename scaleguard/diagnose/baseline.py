"""Finds the earlier runs that did the same work as this one, so that their speeds can be compared."""

import math
from dataclasses import dataclass

from ..analyse.run import Run
from ..records import wording
from ..records.meta import EarlierRun
from ..records.report import Work
from .rule import timed

# Batches of varying size, and inputs of varying length, differ by about this much between two runs of a job.
SAME_WORK = 0.1
# From this efficiency on, added ranks are commonly thought worth their price.
SCALES_WELL = 0.8


def other_work(run: Run, earlier: EarlierRun) -> str | None:
    """How `earlier` differs from `run` in what a step does, if it does."""
    if earlier.world_size != run.world_size:
        return f"a world size of {earlier.world_size:,}, and this run {run.world_size:,}"
    return other_step(run.work, earlier.work)


def other_step(now: Work, then: Work) -> str | None:
    """How `then` differs from `now` in what one rank does in a step, if it does."""
    for name, old, new, tolerance in (
        ("a batch size of", then.batch_size, now.batch_size, SAME_WORK),
        ("an input size of", then.input_size, now.input_size, SAME_WORK),
        ("gradient accumulation over", then.accumulation, now.accumulation, 0),
    ):
        if not math.isclose(old, new, rel_tol=tolerance):
            return f"{name} {old:,.0f}, and this run {new:,.0f}"
    return None


def mismatch_note(run: Run) -> str | None:
    """A note on why the baseline that the user named is not used.

    Without the note, the user would assume that the run is no slower than the baseline.
    """
    baseline = run.meta.baseline
    if baseline and baseline.named and run.warmed_up:
        for earlier in baseline.runs:
            if why := other_work(run, earlier):
                return (
                    f"The baseline {earlier.name} is not compared: it had {why}. `scaleguard compare` allows "
                    "for that."
                )
    return None


def sample_size_ratio(work: Work, other: Work) -> float | None:
    """How many times as large the samples of `work` are, or None where they are not known to differ."""
    own, others = (one.input_size / (one.batch_size or math.inf) for one in (work, other))
    if work.sample_tokens and other.sample_tokens:  # Padding is no part of a sample.
        own, others = work.sample_tokens, other.sample_tokens
    return own / others if own and others and not math.isclose(own, others, rel_tol=SAME_WORK) else None


@dataclass(frozen=True)
class Scaling:
    efficiency: float
    gain: str
    note: str


def measured_scaling(run: Run) -> Scaling | None:
    """The scaling efficiency against an earlier run of this job on fewer ranks, if there is one.

    Only such a run shows how much the ranks slow each other's computation.
    """
    smaller = run.meta.baseline.smaller if run.meta.baseline else ()
    alike = [one for one in smaller if one.samples_per_s and not sample_size_ratio(run.work, one.work)]
    if not alike or not run.samples_per_s or not timed(run):
        return None
    base = min(alike, key=lambda one: one.world_size)
    speedup = run.samples_per_s * run.distinct_share / base.samples_per_s
    efficiency = speedup * base.world_size / run.world_size
    gain = (
        f"{speedup:.2f} times the throughput of the earlier run on {wording.count(base.world_size, 'rank')}"
    )
    note = (
        f"Measured efficiency is {wording.percent(efficiency)}: {gain}, {base.name}. `scaleguard compare` "
        "shows the two side by side."
    )
    return Scaling(efficiency, gain, note)
