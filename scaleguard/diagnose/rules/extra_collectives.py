"""Collectives other than the gradients' take real time."""

from collections.abc import Iterator

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.phases import COMM
from ...records.steps import Purpose
from ..evidence import steady_share
from ..rule import FLOOR_MS, Cause, Rule, Stage, costs, hiccups, timed
from ..settings import ddp_option

# By a word in the source's name.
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
    stage = Stage.SPECIFIC
    detects = (
        "Synced logs and metrics, SyncBatchNorm, DDP's buffer broadcast or collectives in your own code take "
        "transfer time. It names the source. Waiting for a late rank in them does not count."
    )
    matters = "Each one costs at least a round trip, and none overlaps with backward as the gradients do."
    fix = "Sync once an epoch rather than on every step, pack small tensors together, or turn the sync off."
    false_alarms = "Collectives that the algorithm needs, such as gathering features for a contrastive loss."

    def check(self, run: Run) -> Iterator[Cause]:
        sources = sorted(run.sources(Purpose.EXTRA).items(), key=lambda item: -item[1].comm_ms)
        if not timed(run) or not sources:
            return
        rounds, steps = run.rounds, run.totals.job_steps
        removed = np.minimum(rounds.extra_comm, rounds.phases[..., COMM])
        cost = rounds.price(removed)
        if cost * rounds.step_ms < FLOOR_MS:
            return
        sustained = rounds.price(removed, hiccups(rounds)) - float(run.run_queue_share.mean())
        if run.on_one_cpu_host and removed.any(axis=1).all():
            sustained = min(sustained, steady_share(run, removed))
        total_ms = sum(source.comm_ms for _, source in sources)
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
        yield Cause(
            phase="comm",
            cost=cost,
            sustained=sustained,
            message=f"Collectives other than the gradients' take {wording.milliseconds(total_ms / steps)} a "
            f"step: {wording.listed(details)}. {costs(run, cost)}",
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
            removed=rounds.in_phases(removed, [COMM]),
        )
