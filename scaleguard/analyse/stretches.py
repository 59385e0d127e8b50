"""Detects change points, to cut a run into stretches in which its pace and its late ranks stay alike."""

import numpy as np

from ..records.steps import Array
from .rounds import MIN_ROUNDS, Rounds, excess

# A change is at least this share of a step, and this many standard errors. Every round is tried at several
# widths, so that is far more than one test would need.
MIN_CHANGE, STANDARD_ERRORS = 0.1, 5.0
# These bound the work. FOR_THE_END more cuts are reserved for the last stretch, so that old changes cannot
# use up the limit and hide a new one.
MAX_STRETCHES, FOR_THE_END = 8, 3
# So many ranks are followed, those with the most lateness.
MAX_RANKS = 4


def numbered_stretches(rounds: Rounds) -> Array:
    """For each round, the number of its stretch."""
    numbers = np.zeros(len(rounds), int)
    if len(rounds) < 2 * MIN_ROUNDS:
        return numbers
    # Only changes count here, and one stage that falls behind the others is such a change.
    late = excess(rounds.own) / np.maximum(rounds.wall_ms, 1e-6)[:, None]
    latest = np.argsort(-late.sum(axis=0))[:MAX_RANKS]
    series = np.c_[np.log(np.maximum(rounds.training_ms / rounds.steps, 1e-6)), late[:, latest]]
    changes = {(0, len(rounds)): _clearest_change(series)}
    while len(changes) < MAX_STRETCHES + FOR_THE_END:
        part = max(changes, key=changes.__getitem__) if len(changes) < MAX_STRETCHES else max(changes)
        if not changes[part][0]:
            break
        at = part[0] + changes.pop(part)[1]
        numbers[at:] += 1
        for start, stop in ((part[0], at), (at, part[1])):
            changes[start, stop] = _clearest_change(series[start:stop])
    return numbers


def _clearest_change(series: Array) -> tuple[float, int]:
    """The standard errors and the place of the clearest change in any column, or 0 where there is none.

    At each place this compares the rounds just before with those just after, in windows that double.
    """
    count = len(series)
    if count < 2 * MIN_ROUNDS:
        return 0.0, 0
    at = np.arange(MIN_ROUNDS, count - MIN_ROUNDS + 1)
    sums = np.zeros((count + 1, 2, series.shape[1]))
    np.cumsum(np.stack([series, series**2], axis=1), axis=0, out=sums[1:])
    # A short window may have little variance by chance, so the whole series' variance is the minimum.
    least_variance = (np.diff(series, axis=0) ** 2).mean(axis=0) / 2 + 1e-9
    best = (0.0, 0)
    for doublings in range((count // MIN_ROUNDS).bit_length() + 1):
        width = MIN_ROUNDS << doublings
        ends = np.stack([np.maximum(at - width, 0), at, np.minimum(at + width, count)])
        lengths = np.diff(ends, axis=0)[..., None]
        mean, square = np.moveaxis(np.diff(sums[ends], axis=0), 2, 0) / lengths
        if (change := np.abs(mean[1] - mean[0])).max() >= MIN_CHANGE:
            error = np.sqrt((np.maximum(square - mean**2, least_variance) / lengths).sum(axis=0))
            score = (change / error * (change >= MIN_CHANGE)).max(axis=1)
            best = max(best, (float(score.max()), int(at[score.argmax()])))
    return best if best[0] >= STANDARD_ERRORS else (0.0, 0)
