"""Work beside the training step holds the job up."""

from collections.abc import Iterator

import numpy as np

from ...analyse.functions import samples_of
from ...analyse.run import Run
from ...records import wording
from ...records.phases import CALLBACKS, CHECKPOINT, OTHER, PHASES, VALIDATION
from ...records.steps import Flag
from ..code import main_functions
from ..evidence import main_ranks, mask, run_less_often, slowest_span
from ..notes import LARGE_SHARE
from ..rule import FLOOR_MS, UNNAMED_MS, Cause, Rule, Stage, costs, culprits, for_trainer, timed, where

FIXES = {
    CALLBACKS: run_less_often("{what}"),
    CHECKPOINT: "Save less often, to faster storage, or asynchronously{how}.",
    OTHER: "Do it less often, or move it off the training thread.",
    VALIDATION: "Shard validation over all ranks and reduce the metrics, or validate less often.",
}
SUBJECTS = {CHECKPOINT: "saving checkpoints", OTHER: "code between the steps' phases"}
SAVING = {
    "otherwise": " (torch.distributed.checkpoint.async_save)",
    "lightning": " (ModelCheckpoint's every_n_train_steps; Trainer(plugins=[AsyncCheckpointIO()]))",
    "transformers": " (save_steps and save_only_model in TrainingArguments)",
}


class SlowCallback(Rule):
    name = "slow-callback"
    stage = Stage.PHASE
    detects = (
        "A logger, callback, handler, checkpoint, or validation on only some ranks, holds the job up, and no "
        "`straggler` finding names it already. It goes by means, so rare spikes count. Validation that all "
        "ranks share is work, not a fault. A function of your own counts too, where it makes `other` a "
        "quarter of the step."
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
        for phase in (CALLBACKS, CHECKPOINT, VALIDATION, OTHER):
            removed = rounds.phases[..., phase]
            means = rounds.per_step(removed)
            if means.max() < 2 * FLOOR_MS:
                continue
            ranks = main_ranks(means)
            if phase == VALIDATION and not culprits(run, ranks):
                continue
            if phase == OTHER and not _is_the_users_own(run, ranks, float(means[ranks].mean())):
                continue
            removed = removed * mask(run, ranks)
            what, own_ms = (
                SUBJECTS.get(phase, PHASES[phase]),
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
                fix=FIXES[phase].format(what=what, how=for_trainer(run, **SAVING)),
                removed=rounds.in_phases(removed, [phase]),
            )


def _is_the_users_own(run: Run, ranks: list[int], other_ms: float) -> bool:
    """Whether much of the step is in `other`, and most of that in a function that can be named."""
    # On a GPU this is `host-bound`, and without a model's call `other` holds the forward pass.
    if run.facts().clock != "host" or run.totals.count(Flag.NO_FORWARD).sum() > run.totals.steps.sum() / 2:
        return False
    if other_ms < max(UNNAMED_MS, LARGE_SHARE * run.rounds.step_ms):
        return False
    samples = samples_of(run.meta.profiles, ranks, int(run.rounds.first_step[0]) + 1)
    own_ms = sum(named.time.ms for named in main_functions(samples, OTHER) if named.frame.own)
    return own_ms > samples.total(OTHER).ms / 2
