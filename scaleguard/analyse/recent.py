"""Chooses how far back the present of a run reaches."""

import numpy as np

from ..records.phases import CHECKPOINT, VALIDATION
from ..records.steps import Array
from .rounds import Rounds

# A serious fault is to be announced within 20 s or 30 steps. The window is a little shorter than both.
WINDOW_MS, WINDOW_ROUNDS = 15_000, 24
# It starts later if the pace has changed since: by this share, for this many rounds, adding up to this much
# time, and by this many standard errors.
MIN_CHANGE, MIN_ROUNDS, MIN_CHANGE_MS, MIN_Z = 0.08, 4, 500.0, 5.0


def window_start(recent: Rounds) -> int:
    """The index of the first of the rounds that count as the present."""
    left_ms = np.cumsum((recent.wall_ms * recent.weight)[::-1])[::-1]
    usual = max(min(int((left_ms >= WINDOW_MS).sum()) - 1, len(recent) - WINDOW_ROUNDS), 0)
    # Validation and checkpoints come and go without any change to the job.
    pace = (recent.wall_ms - recent.of([VALIDATION, CHECKPOINT]).max(axis=1)) / recent.steps
    start = max(2 * usual - len(recent), 0)
    while at := _change_in(np.maximum(pace[start:], 1e-6), (recent.weight * recent.steps)[start:]):
        start += at
    return max(start, usual)


def _change_in(pace: Array, steps: Array) -> int:
    """The index from which `pace` is clearly higher or lower than before, or 0."""
    if len(pace) < 2 * MIN_ROUNDS:
        return 0
    ordered = np.sort(pace)
    level = np.log(np.clip(pace, ordered[MIN_ROUNDS - 1], ordered[-MIN_ROUNDS]))
    before = np.arange(MIN_ROUNDS, len(level) - MIN_ROUNDS + 1)
    after, summed = len(level) - before, np.cumsum(level)[before - 1]
    rise = (level.sum() - summed) / after - summed / before
    best = int((np.abs(rise) * np.sqrt(before * after)).argmax())
    at = int(before[best])
    noise = np.sqrt(level[:at].var() / at + level[at:].var() / after[best])
    gap_ms = abs(np.exp(level[at:].mean()) - np.exp(level[:at].mean())) * steps[at:].sum()
    return at if abs(rise[best]) >= max(MIN_CHANGE, MIN_Z * noise) and gap_ms >= MIN_CHANGE_MS else 0
