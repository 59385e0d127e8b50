"""Gradients are reduced on micro-batches that do not step."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...records import wording
from ...records.phases import COMM
from ...records.steps import Flag
from ..rule import Cause, Rule, Stage, costs, for_trainer, timed

# Accumulating over two steps gives 2. A GradScaler that skips now and then stays well below this.
MIN_REDUCTIONS_PER_UPDATE = 1.6
MIN_UPDATES = 2


class RedundantSync(Rule):
    name = "redundant-sync"
    stage = Stage.SPECIFIC
    detects = "Gradients are reduced on micro-batches after which the optimizer does not step."
    matters = "Accumulation is meant to save those reductions. Here the job pays for all of them."
    fix = "Run forward and backward of those micro-batches under `model.no_sync()`."
    false_alarms = "FSDP jobs that reduce on every micro-batch on purpose, to save memory."

    def check(self, run: Run) -> Iterator[Cause]:
        reductions, updates = (float(run.totals.count(flag).mean()) for flag in (Flag.REDUCED, Flag.UPDATED))
        if not timed(run) or updates < MIN_UPDATES or reductions < MIN_REDUCTIONS_PER_UPDATE * updates:
            return
        rounds = run.rounds
        cost = rounds.price(rounds.redundant_comm)
        yield Cause(
            phase="comm",
            cost=cost,
            at_least="warning",
            message=f"Gradients are reduced {reductions / updates:.1f} times per optimizer step, "
            f"{wording.size(run.gradient_bytes or 0)} each time, where once would do. {costs(run, cost)}",
            evidence={"reductions": round(reductions), "optimizer_steps": round(updates)},
            fix=_fix(run),
            removed=rounds.in_phases(rounds.redundant_comm, [COMM]),
        )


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
