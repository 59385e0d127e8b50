"""Reports a job whose ranks all spend much of the step blocked, on something other than each other."""

from collections.abc import Iterator

import numpy as np

from ....analyse.functions import samples_of
from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMPUTE, OTHER, OWN, PHASES, TO_DEVICE
from ....records.stacks import RIVALS
from ... import gil
from ...chance import blocked_ms
from ...code import MAX_NAMED, activity, as_code, main_functions
from ...notes import LARGE_SHARE
from ...rule import Cause, Rule, Stage

# Waiting for data and the work beside the step have rules of their own.
IN_STEP = [TO_DEVICE, *COMPUTE, OTHER]


class BlockedStep(Rule):
    name = "blocked-step"
    stage = Stage.REST
    in_verdict = "{share:.0%} of each step is blocked {on}"
    detects = (
        "Every rank spends a quarter of the step or more off its core, and waits neither for data nor for "
        "another rank: in a sleep, a lock, a call to a server, or behind a thread that holds the GIL. It "
        "names the function. This is information only. On a GPU, `host-bound` reports such time."
    )
    matters = "The job may scale well, and still be several times as slow as it could be."
    fix = "Overlap the wait with training, do several at once, or keep the results."
    false_alarms = "A wait that is the work, as for a simulator, or a sleep that stands for a device."

    def check(self, run: Run) -> Iterator[Cause]:
        if (blocked := blocked_ms(run)) is None or run.communication_gap or not run.step_ms:
            return
        least_ms = LARGE_SHARE * run.step_ms
        if blocked.min() < least_ms:
            return
        samples, left_ms = samples_of(run.meta.profiles, range(run.world_size)), run.rounds.means
        found = [
            (named, phase)
            for phase in (*IN_STEP, RIVALS)
            for named in main_functions(samples, phase)
            if phase == RIVALS or activity(named.time) == "blocked"
        ]
        # The timers do not say in which phase a rank is blocked. Blocked time that exceeds all its other own
        # time must lie in IN_STEP.
        surely_ms = blocked - (run.phases_ms[:, OWN].sum(axis=1) - left_ms[:, IN_STEP].sum(axis=1)).clip(0)
        sampled_ms = sum(
            left_ms[:, phase] * named.time.ms / (samples.total(phase).ms or 1)
            for named, phase in found
            if phase != RIVALS
        )
        ms = float(np.clip(sampled_ms, surely_ms, blocked).min())
        if not found or ms < least_ms:
            return
        found.sort(key=lambda one: -one[0].time.ms)
        (first, phase), seen_ms = found[0], sum(named.time.ms for named, _ in found)
        on = (
            f"behind a thread that holds the GIL in {first.frame}"
            if phase == RIVALS
            else f"in {first.with_caller}"
        )
        on = f"{on}, and in {wording.count(len(found) - 1, 'more place')}" if found[1:] else on
        start = first.frame if first.frame.own else first.caller
        fix = gil.FIX if phase == RIVALS else f"Find what it waits for. {self.fix}"
        yield Cause(
            at_least="info",
            phase=None if phase == RIVALS else PHASES[phase],
            message=f"{'All ranks are' if run.world_size > 1 else 'The job is'} blocked for "
            f"{wording.milliseconds(ms)} of a {wording.milliseconds(run.step_ms)} step, {on}.",
            evidence={"blocked_ms": ms, "share": ms / run.step_ms, "on": on},
            code=[as_code(named, seen_ms) for named, _ in found[:MAX_NAMED]],
            fix=f"Start at {start}. {fix}" if start else fix,
        )
