"""The job became lastingly slower while it ran."""

from collections.abc import Iterator

import numpy as np

from ...analyse.rounds import excess
from ...analyse.run import Run
from ...records import wording
from ...records.phases import CHECKPOINT, COMM, OWN, PHASES, VALIDATION, WAIT
from ...records.steps import Array
from ..evidence import DRIFT_MS, could_be_drift, main_ranks
from ..rule import FLOOR_MS, Cause, Rule, Stage, culprits, where

# Steps needed before the change and after it, to call one normal and the other lasting.
MIN_STEPS, MIN_BUCKETS = 12, 3
# Shared machines drift by less than this without anything being wrong.
MIN_RATIO = 1.25
# A change must last this long for a warning: shorter ones come and go on any busy machine.
LASTING_MS = 500.0


class Slowdown(Rule):
    name = "slowdown"
    stage = Stage.CHANGE
    detects = (
        "Steps became at least a quarter slower at some point and stayed so: from which step, on which "
        "ranks, in which phase. Validation and checkpoints are left out, and so is a change that larger "
        "inputs account for."
    )
    matters = "A mean over the run hides it, and the moment of the change is the best clue to its cause."
    fix = "Find what changed at that step on those machines: another job, heat, memory, or storage."
    false_alarms = "Planned changes, such as unfreezing layers."

    def check(self, run: Run) -> Iterator[Cause]:
        timeline = run.timeline
        if len(timeline) < 2 * MIN_BUCKETS or not timeline.steps.all():
            return
        phases = timeline.phases_ms.copy()
        # Waiting for a rank that validates or saves is as periodic as the work itself.
        periodic = phases[..., [VALIDATION, CHECKPOINT]].sum(axis=2)
        phases[..., WAIT] = np.maximum(
            phases[..., WAIT] - (periodic.max(axis=1, keepdims=True) - periodic), 0
        )
        phases[..., [VALIDATION, CHECKPOINT]] = 0
        steps, step_ms = timeline.steps.mean(axis=1), phases.sum(axis=2).mean(axis=1)
        at = _change_point(step_ms, steps)
        if at is None:
            return
        before, after = (
            np.average(phases[part], axis=0, weights=steps[part]) for part in (slice(at), slice(at, None))
        )
        before_ms, after_ms = float(before.sum(axis=1).mean()), float(after.sum(axis=1).mean())
        inputs = timeline.input_size.mean(axis=1)
        growth = max(float(inputs[at:].mean() / inputs[:at].mean()), 1) if inputs[:at].any() else 1
        if after_ms < MIN_RATIO * growth * before_ms or after_ms - before_ms < 2 * FLOOR_MS:
            return
        grown = after - before
        phase = max([*OWN, COMM], key=lambda phase: grown[:, phase].max())
        gap_ms = after_ms - before_ms
        if grown[:, [*OWN, COMM]].sum(axis=1).max() < gap_ms / 2:
            # No rank got slower on average. Either they now take turns being late, or it is an echo of the
            # waiting for validation and checkpoints that was taken out.
            late_ms = timeline.late_ms.mean(axis=1) - excess(periodic).mean(axis=1)
            if late_ms[at:].mean() < 2 * late_ms[:at].mean():
                return
            phase = WAIT
        ranks = list(range(run.world_size)) if phase in (COMM, WAIT) else main_ranks(grown[:, phase])
        lost_ms = gap_ms * float(steps[at:].sum())
        cost = lost_ms / float((timeline.step_ms * steps).sum())
        first = int(timeline.first_step[at]) + 1
        # Time without a core, in a job that has not been slow for long, is what drift looks like from inside.
        queued_ms = float(run.run_queue_share.max() * (timeline.step_ms * steps).sum())
        drift = could_be_drift(before.mean(axis=0), after.mean(axis=0)) or queued_ms > 0.75 * lost_ms
        lasting = after_ms * steps[at:].sum() >= (DRIFT_MS if drift else LASTING_MS)
        yield Cause(
            ranks=culprits(run, ranks),
            phase=PHASES[phase],
            cost=cost,
            sustained=cost if lasting else 0,
            # Late in a long run the share of the whole is still small, but every further step pays in full.
            at_least="warning" if lasting else None,
            message=f"From {'about ' if steps[at] > 1 else ''}step {first:,} on, a step takes "
            f"{wording.milliseconds(after_ms)} instead of {wording.milliseconds(before_ms)}. The time went "
            f"into {PHASES[phase]}{where(run, ranks)}: "
            f"{wording.milliseconds(float(after[ranks, phase].mean()))}, up from "
            f"{wording.milliseconds(float(before[ranks, phase].mean()))}.",
            evidence={"from_step": first, "before_ms": before_ms, "after_ms": after_ms},
            fix=f"Find what changed around step {first:,}{where(run, ranks)}: another job on the machine or "
            "the network, heat, memory running short, or slower storage.",
        )


def _change_point(step_ms: Array, steps: Array) -> int | None:
    """The bucket from which steps are slower to the end, if there is one."""
    # Logarithms, clipped to the bulk, keep a few spikes from placing the change.
    ordered = np.sort(step_ms)
    level = np.log(np.clip(step_ms, 1e-6, max(ordered[-MIN_BUCKETS], 1e-6)))
    done, total = np.cumsum(steps)[:-1], steps.sum()
    summed = np.cumsum(level * steps)
    rise = (summed[-1] - summed[:-1]) / (total - done) - summed[:-1] / done
    score = rise * np.sqrt(done * (total - done))
    at = int(score.argmax()) + 1
    if min(done[at - 1], total - done[at - 1]) < MIN_STEPS or min(at, len(steps) - at) < MIN_BUCKETS:
        return None
    # Means over thirds allow for accumulation and other rhythms; every later third must be slower.
    before, after = (
        [part.mean() for part in np.array_split(level[side], 3)] for side in (slice(at), slice(at, None))
    )
    slower = min(after) > max(before) and min(after) - np.mean(before) >= np.log(MIN_RATIO)
    return at if slower else None
