"""Work beside the training step holds the job up."""

from collections.abc import Iterator

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.phases import CALLBACKS, CHECKPOINT, PHASES, VALIDATION
from ..evidence import main_ranks, mask, slowest_span
from ..rule import FLOOR_MS, UNNAMED_MS, Cause, Rule, Stage, costs, culprits, timed, where

FIXES = {
    CALLBACKS: "Run {what} less often, or move its work off the training thread.",
    CHECKPOINT: "Save less often, to faster storage, or asynchronously (Lightning: AsyncCheckpointIO).",
    VALIDATION: "Shard validation over all ranks and reduce the metrics, or validate less often.",
}


class SlowCallback(Rule):
    name = "slow-callback"
    stage = Stage.PHASE
    detects = (
        "A logger, callback, handler, checkpoint, or validation on only some ranks, holds the job up, and no "
        "`straggler` finding names it already. It goes by means, so rare spikes count. Validation that all "
        "ranks share is work, not a fault."
    )
    matters = (
        "Training stands still meanwhile, on every rank, and the loss does not shrink as ranks are added."
    )
    fix = "Run it less often, make it asynchronous, or share it among the ranks."
    false_alarms = (
        "A callback that is part of the method, such as a weight average or a learning-rate search."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        if not timed(run):
            return
        rounds = run.rounds
        for phase in (CALLBACKS, CHECKPOINT, VALIDATION):
            removed = rounds.phases[..., phase]
            means = rounds.per_step(removed)
            if means.max() < 2 * FLOOR_MS:
                continue
            ranks = main_ranks(means)
            if phase == VALIDATION and not culprits(run, ranks):
                continue
            removed = removed * mask(run, ranks)
            what, own_ms = (
                PHASES[phase].replace("checkpoint", "saving checkpoints"),
                float(means[ranks].mean()),
            )
            evidence: dict[str, float | str] = {"mean_ms": own_ms, "longest_ms": float(removed.max())}
            if phase == CALLBACKS:
                span = slowest_span(run, ranks)
                if span and span[1] >= FLOOR_MS:
                    what = evidence["callback"] = span[0]
                elif own_ms < UNNAMED_MS:
                    continue
            # Time in a collective that could not be split may be waiting, which is not this rank's doing.
            unsplit_ms = float(run.totals.per_step(run.totals.unsplit_ms)[ranks].mean())
            removed = removed * np.float32(max(1 - unsplit_ms / own_ms, 0))
            cost = rounds.price(removed)
            subject = f"{wording.sentence(what)} takes"
            if phase == CALLBACKS:
                subject = f"Callbacks, mostly {what}, take" if "callback" in evidence else "Callbacks take"
            yield Cause(
                ranks=culprits(run, ranks),
                phase=PHASES[phase],
                cost=cost,
                sustained=rounds.price(removed, spikes=1) - FLOOR_MS / rounds.step_ms,
                message=f"{subject} {wording.milliseconds(own_ms)} a step on average{where(run, ranks)}, "
                f"and up to {wording.milliseconds(float(removed.max()))} at "
                f"once{', while the other ranks wait' if culprits(run, ranks) else ''}. {costs(run, cost)}",
                evidence=evidence,
                fix=FIXES[phase].format(what=what),
                removed=rounds.in_phases(removed, [phase]),
            )
