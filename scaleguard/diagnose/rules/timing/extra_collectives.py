"""Reports collectives, other than gradient reductions, that take a notable part of the step."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMM
from ....records.steps import Purpose
from ...chance import waking_ms
from ...model.claims import Claim, Label, Loss
from ...rule import Rule, Stage
from ...settings import ddp_option

# Each fix is keyed by a word in the name of the collective's source.
FIXES = {
    "sync_dist": "Log with on_step=False, on_epoch=True, or without sync_dist.",
    "torchmetrics": "Call update() on each step and compute() once an epoch; leave dist_sync_on_step off.",
    "SyncBatchNorm": (
        "Use plain BatchNorm if the batch per rank allows, or sync within a host (process_group=)."
    ),
    "buffer": "Use {no_buffers} if the buffers need not match on every step.",
}
GENERAL_FIX = "Call it less often, or pack its tensors into one collective."
# Sources below this share of the extra time are left to the evidence.
NAMED_SHARE = 0.15


class ExtraCollectives(Rule):
    name = "extra-collectives"
    stage = Stage.COUNTED
    detects = (
        "Synced logs and metrics, SyncBatchNorm, DDP's buffer broadcast or collectives in your own code take "
        "transfer time. It names the source. Waiting for a late rank in them does not count."
    )
    matters = "Each one costs at least a round trip, and none overlaps with backward as the gradients do."
    fix = "Sync once an epoch rather than on every step, pack small tensors together, or turn the sync off."
    false_alarms = "Collectives that the algorithm needs, such as gathering features for a contrastive loss."

    def check(self, run: Run) -> Iterator[Claim]:
        if run.sources(Purpose.EXTRA):
            yield Claim(
                {COMM: np.minimum(run.rounds.extra_comm, run.rounds.phases[..., COMM])}, partial(_label, run)
            )


def _label(whole: Run, loss: Loss) -> Label:
    run = loss.run if loss.run.sources(Purpose.EXTRA) else whole
    sources = sorted(run.sources(Purpose.EXTRA).items(), key=lambda item: -item[1].comm_ms)
    steps, total_ms = run.totals.job_steps, sum(source.comm_ms for _, source in sources)
    named = [item for item in sources if item[1].comm_ms >= NAMED_SHARE * total_ms] or sources[:1]
    details = [
        f"{run.name(label)} ({source.calls / steps:.3g} a step, {wording.size(source.bytes / steps)}, "
        f"{wording.milliseconds(source.comm_ms / steps)})"
        for label, source in named
    ]
    fixes = [
        next((fix for word, fix in FIXES.items() if word in run.name(label)), GENERAL_FIX)
        for label, _ in named
    ]
    return Label(
        phase="comm",
        message=f"Collectives other than the gradients' take {wording.milliseconds(total_ms / steps)} a "
        f"step: {wording.listed(details)}.",
        chance_ms=waking_ms(loss),
        evidence={
            "sources": [
                {
                    "source": run.name(label),
                    "calls_per_step": source.calls / steps,
                    "bytes_per_step": source.bytes / steps,
                    "comm_ms": source.comm_ms / steps,
                }
                for label, source in sources[: wording.MAX_LISTED]
            ]
        },
        fix=" ".join(dict.fromkeys(fixes)).format(no_buffers=ddp_option(run, "broadcast_buffers")),
    )
