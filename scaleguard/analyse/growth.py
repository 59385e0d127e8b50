"""Finds the ranks on which a sampled number has grown steadily up to now."""

from dataclasses import dataclass

import numpy as np

from ..records.steps import Array
from .series import Series

# The stretches that are tried end now, and begin after these shares of the run. The longest that fits counts.
STARTS = (0.0, 0.2, 0.4, 0.6, 0.75, 0.85, 0.92, 0.96)
MIN_READINGS, MIN_STEPS, MIN_SECONDS = 5, 20, 2.0
# Allocators, loggers and trackers take up to this much as a run settles.
MIN_BYTES = 40e6
# Each quarter of a stretch must grow by EVERY_QUARTER of a typical quarter's growth, and the last one by
# LAST_QUARTER of the mean of the first two.
EVERY_QUARTER, LAST_QUARTER = 0.5, 0.7
# The growth must be this many times the usual fluctuation.
OVER_SWINGS = 3
# Growth in less than half of the run does not count if the earlier growth was this many times as fast, since
# it is then levelling off.
FASTER_BEFORE = 1.25


@dataclass(frozen=True)
class Growth:
    """Steady growth of a sampled number. Each array is by rank, and is 0 where nothing grows."""

    per_step: Array
    steps: Array  # for which it has lasted
    seconds: Array
    since_step: Array  # 0 also where it has grown from the first reading on

    @property
    def per_second(self) -> Array:
        return self.per_step * self.steps / np.maximum(self.seconds, 1e-9)  # type: ignore[no-any-return]


def steady_growth(series: Series, name: str, least: float = MIN_BYTES) -> Growth | None:
    """Growth by `least` or more that neither levels off nor falls back. None where no rank has any."""
    if name not in series.names or len(series) < MIN_READINGS:
        return None
    series = series.before_freeing(name)
    columns = np.stack([series[name], series["step"], series["seconds"]])
    known = np.isfinite(columns).all(axis=0)
    everyone = np.arange(known.shape[1])
    columns = np.where(known, columns, columns[:, known.argmax(axis=0), everyone][:, None])
    ranks = np.flatnonzero(columns[0, -1] - columns[0].min(axis=0) >= least)
    if not len(ranks):
        return None
    values, steps, seconds = columns[..., ranks]
    # Memory that is freed later does not count, so each reading is taken as the lowest from then on.
    floor = np.minimum.accumulate(values[::-1])[::-1]
    found = np.zeros((4, len(everyone)))
    for start in STARTS:
        length = (steps[-1] - steps[0]) * (1 - start)
        marks = steps[-1] - length * np.linspace(1, 0, 5)[:, None]
        levels = _at(marks, steps, floor)
        if not (levels[-1] - levels[0] >= least).any():
            break
        quarters, inside = np.diff(levels, axis=0), steps >= marks[0]
        grown = 2 * np.sort(quarters, axis=0)[1:3].sum(axis=0)
        lasted_s = seconds[-1] - _at(marks[:1], steps, seconds)[0]
        readings = 1 + (inside[:-1] & (np.diff(steps, axis=0) > 0)).sum(axis=0)
        swinging = (inside & (OVER_SWINGS * (values - floor) > grown)).sum(axis=0) > inside.sum(axis=0) / 5
        # Readings fluctuate, so a quarter's growth is known only to within the mean fluctuation.
        swing = np.average(values - floor, axis=0, weights=inside)
        earlier_peak = np.where(inside, -np.inf, values).max(axis=0)
        # One allocation between two readings is spread over the quarters that lie between them.
        rise, span = (
            np.diff(np.maximum(one, at[0]), axis=0) for one, at in ((floor, levels), (steps, marks))
        )
        leap = (rise - (levels[-1] - levels[0]) * span / np.maximum(length, 1)).max(axis=0)
        fits = (
            (found[0, ranks] == 0)
            & (np.minimum(grown, levels[-1] - levels[0] - leap) >= least)
            & (readings >= MIN_READINGS)
            & (length >= MIN_STEPS)
            & (lasted_s >= MIN_SECONDS)
            & (quarters.min(axis=0) + swing >= EVERY_QUARTER * grown / 4)
            & (quarters[-1] >= LAST_QUARTER * quarters[:2].mean(axis=0))
            & ~swinging
            & (
                values[-1] - earlier_peak >= grown / 2
            )  # Memory that is freed after each epoch rises again, but not above its earlier peak.
            & ((start < 0.5) | ((levels[0] - floor[0]) * (1 - start) <= FASTER_BEFORE * grown * start))
        )
        # The growth may have begun within the first quarter.
        is_new = np.diff(seconds, axis=0, prepend=-np.inf) > 0
        is_recent = np.cumsum(is_new[::-1], axis=0)[::-1] <= MIN_READINGS
        per_step = _slope(steps, floor, is_new & (is_recent | (steps >= marks[1])))
        figures = np.stack([per_step, length, lasted_s, marks[0] * (start > 0)])
        found[:, ranks[fits]] = figures[:, fits]
    return Growth(*found) if found.any() else None


def _slope(steps: Array, values: Array, chosen: Array) -> Array:
    """By rank, the slope of the best line through the `chosen` readings."""
    centred = (steps - np.average(steps, axis=0, weights=chosen)) * chosen
    return (centred * values).sum(axis=0) / np.maximum((centred**2).sum(axis=0), 1e-9)  # type: ignore[no-any-return]


def _at(marks: Array, steps: Array, values: Array) -> Array:
    """`values` [reading, rank] interpolated at the steps `marks` [mark, rank]."""
    before = np.clip((steps <= marks[:, None]).sum(axis=1) - 1, 0, len(steps) - 2)
    (step, next_step), (value, next_value) = (
        [np.take_along_axis(column, before + offset, axis=0) for offset in (0, 1)]
        for column in (steps, values)
    )
    share = np.where(next_step > step, (marks - step) / np.maximum(next_step - step, 1e-9), 1)
    return value + np.clip(share, 0, 1) * (next_value - value)  # type: ignore[no-any-return]
