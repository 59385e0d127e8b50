"""Finds where a job's steps became slower than its earlier steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...analyse.rounds import Rounds
from ...records.phases import CHECKPOINT, COMM, OWN, VALIDATION, WAIT
from ...records.steps import Array
from .claims import main_ranks
from .dating import stall_ceiling

# Shared machines drift by less than this without anything being wrong.
MIN_RATIO = 1.25
# This many steps must lie before a change and after it, since a loader's queue can make a few look quick.
MIN_STEPS = 12
# STARTS start points are tried for a steady climb. A later start than the first is chosen only if its squared
# error is below BETTER times the first's.
STARTS, BETTER = 24, 0.8
# These are the phases in which a step can grow. Validation and checkpoints come and go by design.
WORK = [phase for phase in (*OWN, COMM) if phase not in (VALIDATION, CHECKPOINT)]


@dataclass(frozen=True)
class Rise:
    """How a step grew."""

    before_ms: float
    after_ms: float
    before: Array  # [rank, phase], in a step
    after: Array
    lost_ms: Array  # by round
    start: int = 0  # its first round
    stop: int | None = None  # the round after its last, once it is over
    steps: float = 0.0  # over which it came about; 0 for a jump
    trend_ms: Array | None = None  # by round: the line that `lost_ms` follows, unless this is a jump
    spells: int = 1

    def grown_ms(self, rounds: Rounds) -> Array:
        """[rank, phase]: the growth in a mean step from the start to the stop."""
        grown = np.zeros_like(self.after)
        grown[:, WORK] = np.maximum(self.after - self.before, 0)[:, WORK]
        mean_ms = float(rounds.per_step(self.lost_ms, slice(self.start, self.stop)))
        return grown * mean_ms / (self.after_ms - self.before_ms)

    @property
    def place(self) -> tuple[int, list[int]]:
        """The phase and the ranks that the time went into."""
        grown, everyone = self.after - self.before, list(range(len(self.after)))
        # Where no rank got slower on average, the ranks take turns being late.
        if grown[:, WORK].sum(axis=1).max() < (self.after_ms - self.before_ms) / 2:
            return WAIT, everyone
        phase = WORK[int(grown[:, WORK].max(axis=0).argmax())]
        return phase, everyone if phase == COMM else main_ranks(grown[:, phase])


def rises(rounds: Rounds) -> list[Rise]:
    """The slowdowns in the run: one steady climb, or else each jump. Those that have ended are merged."""
    if len(rounds.stretches) < 2:
        return []
    found = list(_climb(rounds)) or list(_jumps(rounds))
    if len(passed := [rise for rise in found if rise.stop]) > 1:
        lost_ms = np.sum([rise.lost_ms for rise in passed], axis=0)
        passed = [replace(passed[0], lost_ms=lost_ms, stop=passed[-1].stop, spells=len(passed))]
    return passed + [rise for rise in found if not rise.stop]


def _is_slower(pace: tuple[float, float], inputs: tuple[float, float]) -> bool:
    """Whether the steps became slower by more than larger inputs explain. Each pair is (before, after)."""
    return pace[1] >= MIN_RATIO * pace[0] * (max(inputs[1] / inputs[0], 1) if inputs[0] > 0 else 1) > 0


def _jumps(rounds: Rounds) -> Iterator[Rise]:
    parts, size = rounds.stretches, rounds.input_size.mean(axis=1)
    some = [rounds[part] for part in parts]
    levels = [float(one.per_step(stall_ceiling(one, one.training_ms))) for one in some]
    sizes, steps = (
        [float(rounds.per_step(size, part)) for part in parts],
        np.array([one.total_steps for one in some]),
    )
    usual, at = [0], 1  # the stretches that set the usual pace, and the one that is compared with them
    found: list[tuple[int, int, int]] = []  # the stretches of the usual pace, of the jump, and of its end
    while at < len(parts):
        usual.sort(key=levels.__getitem__)
        base = usual[int(np.searchsorted(np.cumsum(steps[usual]), steps[usual].sum() / 2))]
        is_slow = [
            _is_slower((levels[base], levels[one]), (sizes[base], sizes[one])) for one in range(len(parts))
        ]
        end = [*is_slow, False].index(False, at)
        if min(steps[usual].sum(), steps[at:end].sum()) < MIN_STEPS:
            usual, at = [*usual, at], at + 1
        else:
            found.append((base, at, end))
            usual, at = ([at], at + 1) if end == len(parts) else (usual, end)
    lasting = [parts[at].start for _, at, end in found if end == len(parts)]
    for base, at, end in found:
        start, stop = parts[at].start, parts[end - 1].stop
        # After a further jump, this jump's cost is held at what it was before that.
        later = rounds[start : min([stop, *(one for one in lasting if one > start)])]
        before_ms, after_ms = levels[base], float(later.per_step(later.training_ms))
        lost_ms = np.zeros(len(rounds))
        lost_ms[start:stop] = (after_ms - before_ms) * rounds.steps[start:stop]
        lost_ms[start : start + len(later)] = later.training_ms - before_ms * later.steps
        before = some[base][stall_ceiling(some[base], some[base].training_ms) == some[base].training_ms].means
        yield Rise(
            before_ms, after_ms, before, later.means, lost_ms, start, stop if end < len(parts) else None
        )


def _climb(rounds: Rounds) -> Iterator[Rise]:
    """Yields a steady rise of the step time, if there is one.

    The time must rise within the stretches too, and not only from one stretch to the next.
    """
    if rounds.total_steps < 4 * MIN_STEPS:
        return
    pace, weight = rounds.training_ms / rounds.steps, rounds.weight * rounds.steps
    # The median of each three in a row takes single stalls out, and leaves a slope and a jump as they are.
    pace = np.median([np.r_[pace[1], pace[:-1]], pace, np.r_[pace[1:], pace[-2]]], axis=0)
    starts = np.linspace(0, len(rounds), STARTS, endpoint=False).astype(int)[: -STARTS // 8]
    ages = np.maximum(rounds.first_step - rounds.first_step[starts, None], 0)
    errors = [(pace - np.polyval(_line(age, pace, weight), age)) ** 2 @ weight for age in ages]
    best = int(np.argmin(errors)) if min(errors) < BETTER * errors[0] else 0
    start, age = int(starts[best]), ages[best]

    def ends(values: Array) -> tuple[Array, Array]:
        slope, first = _line(age, values, weight)
        return np.maximum(first, 0), np.maximum(first + slope * age[-1], 0)

    before_ms, after_ms = map(float, ends(pace))
    before_size, after_size = map(float, ends(rounds.input_size.mean(axis=1) / rounds.steps))
    parts = [slice(max(part.start, start), part.stop) for part in rounds.stretches if part.stop > start + 1]
    within_ms = sum(_line(age[part], pace[part], weight[part])[0] * np.ptp(age[part]) for part in parts)
    is_steady = (
        within_ms >= (after_ms - before_ms) / 2 and np.median(pace[-MIN_STEPS:]) >= after_ms / MIN_RATIO
    )
    if (
        is_steady
        and age[-1] >= 2 * MIN_STEPS
        and _is_slower((before_ms, after_ms), (before_size, after_size))
    ):
        lost_ms = (rounds.training_ms - before_ms * rounds.steps) * (age > 0)
        before, after = ends(rounds.phases / rounds.steps[:, None, None])
        trend_ms = (after_ms - before_ms) * age / age[-1] * rounds.steps
        yield Rise(before_ms, after_ms, before, after, lost_ms, start, None, float(age[-1]), trend_ms)


def _line(x: Array, values: Array, weights: Array) -> tuple[Array, Array]:
    """The slope and the intercept of the best line through `values`, whose first axis goes with `x`."""
    centred = x - np.average(x, weights=weights)
    slope = np.einsum("n,n...->...", weights * centred, values) / (weights * centred**2).sum()
    return slope, np.average(values, axis=0, weights=weights) - slope * np.average(x, weights=weights)
