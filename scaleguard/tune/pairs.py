"""Turns pairs of runs into a speed-up with an interval.

Runs differ by more than the steps within one do, so only the spread between pairs counts as the noise.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..records.steps import Array, Block

# These are the factors of Student's t for a 95% interval, from one degree of freedom on.
STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20)
USUAL_PAIRS, MOST_PAIRS = 3, 10
# A smaller gain than this is not worth a change, even where it is certain.
MIN_GAIN = 0.02
# Batches that were prepared during warm-up are left out, up to this share of the steps.
MAX_LEFT_OUT = 1 / 3


@dataclass(frozen=True)
class Steps:
    """A run's steps after warm-up. The last one is left out, since it ends the run."""

    ms: Array
    work: Array
    unit: str  # of the work: tokens, samples or steps
    epoch: int | None  # the steps in one
    ahead: int  # the batches that the workers may have ready


def steps_of(blocks: Iterable[Block], warmup: int, epoch: int | None, ahead: int) -> Steps:
    rows = np.concatenate([block.rows for block in blocks])[warmup:]
    rows = rows[:-1] if len(rows) > 1 else rows
    counts: dict[str, Array] = {
        name: rows[name].sum(axis=1) for name in ("tokens", "samples") if name in (rows.dtype.names or ())
    }
    counts["steps"] = np.ones(len(rows))
    unit = next(name for name, count in counts.items() if count.all())
    ms = rows["phases"].sum(axis=2, dtype=float).mean(axis=1)
    return Steps(ms, counts[unit], unit, epoch, ahead)


def gain(before: Steps, after: Steps) -> float:
    """The logarithm of the speed-up, over the same steps of both runs."""
    stop = min(len(before.ms), len(after.ms))
    if before.epoch and before.epoch <= stop:
        start = stop % before.epoch  # Whole epochs give their starts and their validation the right weight.
    else:
        start = min(max(before.ahead, after.ahead), int(stop * MAX_LEFT_OUT))
    # A change may put the samples into other batches, so the time is taken for each unit of work.
    work = after.work[start:stop].sum() / before.work[start:stop].sum() if before.unit == after.unit else 1
    return math.log(work * before.ms[start:stop].sum() / after.ms[start:stop].sum())


@dataclass(frozen=True)
class Estimate:
    """A speed-up with its uncertainty, as logarithms."""

    mean: float
    error: float  # the standard error
    margin: float  # half the width of the 95% interval
    pairs: int = 0

    @classmethod
    def of(cls, gains: Sequence[float]) -> "Estimate | None":
        if len(gains) < 2:
            return None
        error = statistics.stdev(gains) / math.sqrt(len(gains))
        return cls(
            statistics.fmean(gains), error, STUDENT[min(len(gains) - 1, len(STUDENT)) - 1] * error, len(gains)
        )

    @classmethod
    def in_turn(cls, parts: "Sequence[Estimate]") -> "Estimate":
        """The estimate for several changes together, each measured on top of those before it."""
        errors, margins = ([getattr(one, name) for one in parts] for name in ("error", "margin"))
        return cls(sum(one.mean for one in parts), math.hypot(*errors), math.hypot(*margins))

    @property
    def figures(self) -> tuple[float, float, float]:
        """The speed-up and the ends of its interval."""
        return math.exp(self.mean), math.exp(self.mean - self.margin), math.exp(self.mean + self.margin)

    @property
    def is_proven(self) -> bool:
        return self.mean > self.margin and self.mean >= MIN_GAIN

    @property
    def is_hopeless(self) -> bool:
        """Whether more pairs would hardly prove a gain that is worth having."""
        if self.pairs < USUAL_PAIRS:
            return self.mean + self.error < MIN_GAIN
        # This margin would remain even after MOST_PAIRS pairs.
        reachable = STUDENT[MOST_PAIRS - 2] * self.error * math.sqrt(self.pairs / MOST_PAIRS)
        return self.mean < MIN_GAIN or self.mean + self.error < reachable
