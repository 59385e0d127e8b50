"""The job became lastingly slower while it ran, at one step or steadily."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ...analyse.recent import MIN_CHANGE_MS
from ...analyse.rounds import excess
from ...analyse.run import Run
from ...analyse.timeline import Timeline
from ...records import wording
from ...records.phases import CALLBACKS, CHECKPOINT, COMM, OWN, PHASES, VALIDATION, WAIT
from ...records.steps import Array
from ..evidence import (
    fills_a_window,
    is_computing,
    main_ranks,
    pace_explains,
    slower_arithmetic,
    slower_cores,
)
from ..rule import FLOOR_MS, Cause, Rule, Stage, culprits, where
from ..trends import MIN_INTERVALS, MIN_RATIO, Climb, climb, jumps, line


@dataclass(frozen=True)
class _Growth:
    """How a step grew. The arrays are means by [rank, phase]."""

    before: Array
    after: Array
    phase: int
    ranks: list[int]

    @property
    def before_ms(self) -> float:
        return float(self.before.sum(axis=1).mean())

    @property
    def after_ms(self) -> float:
        return float(self.after.sum(axis=1).mean())


class Slowdown(Rule):
    name = "slowdown"
    stage = Stage.CHANGE
    detects = (
        "Steps became at least a quarter slower and stayed so, either from one step on or by a steady creep. "
        "It gives the step or the slope, the ranks, the phase and, for a callback or logger, its name. "
        "Validation and checkpoints are left out, and so is a change that larger inputs account for."
    )
    matters = "A mean over the run hides it, and the way that it came about is the best clue to its cause."
    fix = (
        "After a jump, find what changed at that step on those machines: another job, heat, memory, or "
        "storage. For a creep, find what grows on every step: a list, a graph, or hooks."
    )
    false_alarms = (
        "Planned changes, such as unfreezing layers. A CPU job in which everything slows alike, or forward "
        "and backward slow alike to at most twice their time, as on a shared machine, gets a warning only "
        "once that has lasted 15 s."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        coarse = run.timeline
        if len(coarse) < 2 * MIN_INTERVALS or not coarse.steps.all():
            return
        timeline = _training_only(
            coarse if run.recent_rounds is None else coarse.ending_in(run.recent_rounds)
        )
        steps, step_ms = timeline.steps.mean(axis=1), timeline.step_ms
        jumped = jumps(step_ms, steps)
        if (rise := climb(step_ms, steps, jumped)) and (cause := _creep(run, timeline, rise)):
            yield cause
            return
        edges = [0, *jumped, len(steps)]
        for before, after in pairwise(slice(start, stop) for start, stop in pairwise(edges)):
            if cause := _jump(run, timeline, before, after):
                yield cause


def _training_only(timeline: Timeline) -> Timeline:
    """The timeline without validation and checkpoints, and without the waiting for them."""
    phases = timeline.phases_ms.copy()
    periodic = phases[..., [VALIDATION, CHECKPOINT]].sum(axis=2)
    phases[..., WAIT] = np.maximum(phases[..., WAIT] - (periodic.max(axis=1, keepdims=True) - periodic), 0)
    phases[..., [VALIDATION, CHECKPOINT]] = 0
    return replace(timeline, phases_ms=phases, late_ms=timeline.late_ms - excess(periodic))


def _growth(run: Run, phases: tuple[Array, Array], inputs: tuple[float, float]) -> _Growth | None:
    before, after = phases
    grown = after - before
    phase = max([*OWN, COMM], key=lambda phase: grown[:, phase].max())
    everyone = list(range(run.world_size))
    growth = _Growth(before, after, phase, everyone if phase == COMM else main_ranks(grown[:, phase]))
    gap_ms, larger = growth.after_ms - growth.before_ms, max(inputs[1] / inputs[0], 1) if inputs[0] > 0 else 1
    if growth.after_ms < MIN_RATIO * larger * growth.before_ms or gap_ms < 2 * FLOOR_MS:
        return None
    # Where no rank got slower on average, the ranks take turns being late.
    return (
        growth
        if grown[:, [*OWN, COMM]].sum(axis=1).max() >= gap_ms / 2
        else _Growth(before, after, WAIT, everyone)
    )


def _jump(run: Run, timeline: Timeline, before: slice, after: slice) -> Cause | None:
    steps = timeline.steps.mean(axis=1)

    def means(values: Array) -> Any:
        return tuple(np.average(values[part], axis=0, weights=steps[part]) for part in (before, after))

    growth = _growth(run, means(timeline.phases_ms), means(timeline.input_size.mean(axis=1)))
    late_before, late_after = means(timeline.late_ms.mean(axis=1))
    # Waiting that no new lateness goes with is an echo of the waiting for validation that was taken out.
    if growth is None or (growth.phase == WAIT and late_after < 2 * late_before):
        return None
    first, slow_steps = int(timeline.first_step[after.start]) + 1, float(steps[after.start :].sum())
    cause = _cause(run, growth, first, (growth.after_ms - growth.before_ms) * slow_steps, slow_steps)
    return replace(
        cause,
        message=f"From {'about ' if steps[after.start] > 1 else ''}step {first:,} on, a step takes "
        f"{wording.milliseconds(growth.after_ms)} instead of {wording.milliseconds(growth.before_ms)}. "
        f"{cause.message}",
        evidence={"from_step": first, **cause.evidence},
        fix=f"Find what changed around step {first:,}{where(run, growth.ranks)}: another job on the machine "
        "or the network, heat, memory running short, or slower storage.",
    )


def _creep(run: Run, timeline: Timeline, rise: Climb) -> Cause | None:
    steps, length = timeline.steps.mean(axis=1), float(rise.growth[-1])
    slopes, start = line(rise.growth, timeline.phases_ms, steps)
    input_slope, input_start = line(rise.growth, timeline.input_size.mean(axis=1), steps)
    ends = np.maximum(start, 0), np.maximum(start + slopes * length, 0)
    if not (growth := _growth(run, ends, (float(input_start), float(input_start + input_slope * length)))):
        return None
    first = int(timeline.first_step[rise.start]) + 1 if rise.start else 1
    slope_ms = float(slopes[growth.ranks, growth.phase].mean())
    cause = _cause(run, growth, first, (growth.after_ms - growth.before_ms) * length / 2, length)
    per = next((count for count in (1, 100, 1000, 10_000, 100_000) if slope_ms * count >= 1), 1_000_000)
    return replace(
        cause,
        message=f"Steps grow steadily{f' from about step {first:,} on' if rise.start else ''}, from "
        f"{wording.milliseconds(growth.before_ms)} to {wording.milliseconds(growth.after_ms)} so far: "
        f"{PHASES[growth.phase]} gains {wording.milliseconds(slope_ms * per)} "
        f"{f'every {per:,} steps' if per > 1 else 'on every step'}. {cause.message}",
        evidence={"slope_ms_per_step": slope_ms, **cause.evidence},
        fix=f"Find what grows on every step in {cause.evidence.get('callback', PHASES[growth.phase])}"
        f"{where(run, growth.ranks)}: a list that is gone through again, a graph that is kept, or hooks that "
        "are added each time.",
    )


def _cause(run: Run, growth: _Growth, first: int, lost_ms: float, slow_steps: float) -> Cause:
    """What a jump and a creep have in common."""
    ranks, phase, place = growth.ranks, growth.phase, PHASES[growth.phase]
    evidence: dict[str, Any] = {"before_ms": growth.before_ms, "after_ms": growth.after_ms}
    if phase == CALLBACKS and (name := _grown_callback(run, ranks, first)):
        evidence["callback"], place = name, f"{place}, mostly {name},"
    cost, slow_ms = lost_ms / ((run.step_ms or 1) * run.totals.job_steps), growth.after_ms * slow_steps
    before, after = growth.before[ranks].mean(axis=0), growth.after[ranks].mean(axis=0)
    even = (slower_cores(before, after) or slower_arithmetic(before, after)) and pace_explains(before, after)
    drift = even and is_computing(run, ranks) and not fills_a_window(slow_ms)
    lasting = slow_ms >= MIN_CHANGE_MS and not drift
    return Cause(
        ranks=culprits(run, ranks),
        phase=PHASES[phase],
        cost=cost,
        sustained=cost if lasting else 0,
        # Late in a long run the share of the whole is still small, but every further step pays in full.
        at_least="warning" if lasting else None,
        doubt="the machine's cores seem to have slowed, and it is not known whether that will last"
        if drift
        else None,
        since_step=first,
        message=f"The time went into {place if where(run, ranks) else place.rstrip(',')}{where(run, ranks)}: "
        f"{wording.milliseconds(float(after[phase]))}, up from {wording.milliseconds(float(before[phase]))}.",
        evidence=evidence,
        fix="",
    )


def _grown_callback(run: Run, ranks: list[int], first: int) -> str | None:
    """The callback or logger that takes the most more time lately than it has over the run."""
    lately, whole = run.totals_since(max(first - 1, run.steps * 3 // 4)), run.totals
    grown = {
        label: float(
            (lately.per_step(sums) - whole.per_step(whole.spans_ms.get(label, 0 * sums)))[ranks].mean()
        )
        for label, sums in lately.spans_ms.items()
    }
    return run.name(max(grown, key=grown.__getitem__)) if grown else None
