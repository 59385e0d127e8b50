"""Finds where a series of step times jumps, or from where it climbs steadily."""

from dataclasses import dataclass

import numpy as np

from ..records.steps import Array

# This many steps, in this many intervals, must lie before a change and after it.
MIN_STEPS, MIN_INTERVALS = 12, 3
# Shared machines drift by less than this without anything being wrong.
MIN_RATIO = 1.25
MAX_JUMPS, MAX_STARTS = 3, 16


@dataclass(frozen=True)
class Climb:
    start: int  # the interval from which the times climb
    growth: Array  # by interval: the steps since then, which the times are proportional to


def jumps(step_ms: Array, steps: Array) -> list[int]:
    """The intervals from which steps are slower, each to the end of the run."""
    found = [0]
    while len(found) <= MAX_JUMPS and (at := _jump(step_ms[found[-1] :], steps[found[-1] :])):
        found.append(found[-1] + at)
    if len(found) > 1 and (earlier := _jump(step_ms[: found[1]], steps[: found[1]])):
        found.insert(1, earlier)
    return found[1:]


def climb(step_ms: Array, steps: Array, jumped: list[int]) -> Climb | None:
    """A steady climb, where that describes the times better than their jumps do."""
    if steps.sum() < 4 * MIN_STEPS or len(steps) < 4 * MIN_INTERVALS:
        return None
    # The median of each three in a row takes single spikes out, and leaves both a slope and a jump as they
    # are.
    level = np.sort([np.r_[step_ms[1], step_ms[:-1]], step_ms, np.r_[step_ms[1:], step_ms[-2]]], axis=0)[1]
    if level[-MIN_INTERVALS:].max() < MIN_RATIO * level.min():
        return None
    middle = np.cumsum(steps) - steps / 2
    starts = np.arange(0, len(steps) - 3 * MIN_INTERVALS, max(len(steps) // MAX_STARTS, 1))
    growth = np.maximum(middle - (middle - steps / 2)[starts, None], 0)
    errors = [_squared_error(level - np.polyval(line(x, level, steps), x), steps) for x in growth]
    # A later start must fit clearly better than a climb from the beginning.
    best = int(np.argmin(errors)) if min(errors) < 0.8 * errors[0] else 0
    start = int(starts[best])
    edges = jumped[:2] or [int(np.searchsorted(middle, middle[-1] / 2))]
    parts = zip(np.split(level, edges), np.split(steps, edges), strict=True)
    in_jumps = sum(_squared_error(ms - np.average(ms, weights=w), w) for ms, w in parts if len(ms))
    quarters = [part.mean() for part in np.array_split(level[start:], 4)]
    steady = min(np.diff(quarters)) > (quarters[-1] - quarters[0]) / 12
    return Climb(start, growth[best]) if steady and errors[best] < in_jumps else None


def line(x: Array, values: Array, weights: Array) -> tuple[Array, Array]:
    """The slope and the intercept of the best line through `values`, whose first axis goes with `x`."""
    centred = x - np.average(x, weights=weights)
    slope = np.einsum("n,n...->...", weights * centred, values) / (weights * centred**2).sum()
    return slope, np.average(values, axis=0, weights=weights) - slope * np.average(x, weights=weights)


def _squared_error(errors: Array, weights: Array) -> float:
    return float(errors**2 @ weights)


def _jump(step_ms: Array, steps: Array) -> int:
    """The interval from which steps are slower to the end, or 0."""
    if len(steps) < 2 * MIN_INTERVALS:
        return 0
    # Logarithms, clipped to the bulk, keep a few spikes from placing the change.
    level = np.log(np.clip(step_ms, 1e-6, max(np.sort(step_ms)[-MIN_INTERVALS], 1e-6)))
    done, total = np.cumsum(steps)[:-1], steps.sum()
    summed = np.cumsum(level * steps)
    rise = (summed[-1] - summed[:-1]) / (total - done) - summed[:-1] / done
    # In a long run, a slight drift over hours would otherwise outweigh a large change in the last minute.
    score = rise * np.sqrt(done * (total - done)) * (rise >= np.log(MIN_RATIO))
    at = int(score.argmax()) + 1
    if min(done[at - 1], total - done[at - 1]) < MIN_STEPS or min(at, len(steps) - at) < MIN_INTERVALS:
        return 0
    # Means over thirds allow for accumulation and other rhythms. Every later third must be slower.
    before, after = (
        [np.average(level[part], weights=steps[part]) for part in np.array_split(side, 3)]
        for side in (np.arange(at), np.arange(at, len(steps)))
    )
    return at if min(after) > max(before) and min(after) - np.mean(before) >= np.log(MIN_RATIO) else 0
