"""Gradients are reduced on micro-batches that do not step."""

from collections.abc import Iterator

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMM
from ....records.steps import Flag
from ...model.claims import Claim, Label
from ...rule import Rule, Stage, for_trainer

# Accumulating over two steps gives 2. A GradScaler that skips now and then stays well below this.
MIN_REDUCTIONS_PER_UPDATE = 1.6
MIN_UPDATES = 2


class RedundantSync(Rule):
    name = "redundant-sync"
    stage = Stage.COUNTED
    detects = "Gradients are reduced on micro-batches after which the optimizer does not step."
    matters = "Accumulation is meant to save those reductions. Here the job pays for all of them."
    fix = "Run forward and backward of those micro-batches under `model.no_sync()`."
    false_alarms = "FSDP jobs that reduce on every micro-batch on purpose, to save memory."

    def check(self, run: Run) -> Iterator[Claim]:
        reductions, updates = (float(run.totals.count(flag).mean()) for flag in (Flag.REDUCED, Flag.UPDATED))
        if updates >= MIN_UPDATES and reductions >= MIN_REDUCTIONS_PER_UPDATE * updates:
            label = Label(
                phase="comm",
                message=f"Gradients are reduced {reductions / updates:.1f} times per optimizer step, "
                f"{wording.size(run.gradient_bytes or 0)} each time, where once would do.",
                evidence={"reductions": round(reductions), "optimizer_steps": round(updates)},
                fix=_fix(run),
            )
            ms = np.minimum(run.rounds.redundant_comm, run.rounds.phases[..., COMM])
            yield Claim({COMM: ms}, lambda loss: label, at_least="warning")


def _fix(run: Run) -> str:
    which = "on micro-batches that don't step"
    if run.facts().model.parallelism == "fsdp2":
        return f"Call model.set_requires_gradient_sync(False) {which}."
    plain = f"Run forward and backward under model.no_sync() {which}."
    return for_trainer(
        run,
        plain,
        lightning=f"Run forward and backward under optimizer.toggled_model(sync_grad=False) {which}."
        if run.facts().batching.manual_optimization
        else "Accumulate with Trainer(accumulate_grad_batches=...) alone, which skips those reductions.",
        ignite=f"{plain} Ignite's gradient_accumulation_steps does not.",
        transformers="Accumulate with TrainingArguments(gradient_accumulation_steps=...) alone, and leave "
        "sync_each_batch off in its accelerator_config.",
        accelerate=f"Run forward and backward under accelerator.no_sync(model) {which}, as "
        "accelerator.accumulate(model) does.",
        fabric=f"Run forward and backward under fabric.no_backward_sync(model) {which}.",
    )
