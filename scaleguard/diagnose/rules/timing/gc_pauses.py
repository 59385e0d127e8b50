"""Reports pauses of Python's garbage collector that make ranks late."""

from collections.abc import Iterator

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import PHASES
from ....records.steps import Array
from ...model.claims import Claim, Label, Loss, main_ranks
from ...rule import Rule, Stage, culprits, where

# Fewer pauses than this say nothing about whether they go on, or whether a rank's peers have them too.
MIN_PAUSES = 3


class GcPauses(Rule):
    name = "gc-pauses"
    stage = Stage.COUNTED
    in_brief = "garbage collection holds the ranks up"
    detects = "Pauses of Python's garbage collector, timed by the collector's own callbacks, hold the job up."
    matters = (
        "Each rank pauses at a different step and all the others wait, so the loss grows with the ranks."
    )
    fix = "Call `gc.freeze()` after set-up, or `gc.disable()` and collect on all ranks at the same step."
    false_alarms = "None known: the pauses are measured, not inferred. A single pause is only information."

    def check(self, run: Run) -> Iterator[Claim]:
        paused = run.rounds.gc_phases
        if phases := np.flatnonzero(run.rounds.per_step(paused).any(axis=0)).tolist():
            ms = {phase: np.minimum(paused[..., phase], run.rounds.phases[..., phase]) for phase in phases}
            yield Claim(ms, _label, recurs=_long_pauses(paused.sum(axis=2)) >= MIN_PAUSES)


def _long_pauses(ms: Array) -> int:
    return len(main_ranks(ms.ravel()))


def _label(loss: Loss) -> Label:
    run, ranks, ms = loss.run, loss.ranks, loss.measured.gc_phases.sum(axis=2)
    if _long_pauses(ms) < MIN_PAUSES * len(ranks) or 2 * len(ranks) > run.world_size:
        ranks = list(range(run.world_size))
    return Label(
        ranks=culprits(run, ranks),
        phase=PHASES[loss.phase],
        message=f"Garbage collection stops training{where(run, ranks)} for up to "
        f"{wording.milliseconds(float(ms.max()))} at a "
        f"time{', and the other ranks wait' * (run.world_size > 1)}.",
        evidence={"longest_pause_ms": ms.max(), "gc_ms": loss.means[ranks].sum(axis=1).mean()},
        fix="Call gc.freeze() once the model and data are built; or gc.disable(), and gc.collect() on all "
        "ranks every few hundred steps. Remove any gc.collect() that runs on every step.",
    )
