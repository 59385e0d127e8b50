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
    series = series[:, series.any(axis=0)].T.copy()  # as [column, round]
    changes = {(0, len(rounds)): _clearest_change(series)}
    while len(changes) < MAX_STRETCHES + FOR_THE_END:
        part = max(changes, key=changes.__getitem__) if len(changes) < MAX_STRETCHES else max(changes)
        if not changes[part][0]:
            break
        at = part[0] + changes.pop(part)[1]
        numbers[at:] += 1
        for start, stop in ((part[0], at), (at, part[1])):
            changes[start, stop] = _clearest_change(series[:, start:stop])
    return numbers


def _clearest_change(series: Array) -> tuple[float, int]:
    """The standard errors and the place of the clearest change in any column, or 0 where there is none.

    At each place this compares the rounds just before with those just after, in windows that double.
    """
    count = series.shape[1]
    if count < 2 * MIN_ROUNDS or not len(series):
        return 0.0, 0
    at = np.arange(MIN_ROUNDS, count - MIN_ROUNDS + 1)
    widths = MIN_ROUNDS << np.arange((count // MIN_ROUNDS).bit_length() + 1)[:, None]
    before, after = np.minimum(widths, at), np.minimum(widths, count - at)  # as [width, place]
    best = (0.0, 0)
    for values in series:
        sums, squares = (np.concatenate([[0], one.cumsum()]) for one in (values, values**2))
        means = (sums[at] - sums[at - before]) / before, (sums[at + after] - sums[at]) / after
        change = np.abs(means[1] - means[0])
        if not len((large := np.nonzero(change >= MIN_CHANGE))[0]):
            continue
        # A short window may have little variance by chance, so the whole series' variance is the minimum.
        least_variance = (np.diff(values) ** 2).mean() / 2 + 1e-9
        place, error = at[large[1]], 0.0
        for mean, offset in zip(means, (-before[large], after[large]), strict=True):
            variance = (squares[place + offset] - squares[place]) / offset - mean[large] ** 2
            error += np.maximum(variance, least_variance) / np.abs(offset)
        score = change[large] / np.sqrt(error)
        best = max(best, (float(score.max()), int(place[score.argmax()])))
    return best if best[0] >= STANDARD_ERRORS else (0.0, 0)
