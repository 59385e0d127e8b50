"""Reports ranks that all validate on the same samples."""

import math
from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ....records.phases import VALIDATION
from ...model.claims import Claim, Label
from ...rule import Rule, Stage, for_trainer


class RepeatedValidation(Rule):
    name = "repeated-validation"
    stage = Stage.COUNTED
    detects = (
        "A DataLoader that is iterated during validation gives all data-parallel ranks the same batches, or "
        "the whole of the same data set. The cost is the time that sharding it would save. A loop that skips "
        "the other ranks' batches, or that stops at a limit, is left alone."
    )
    matters = "Validation takes as long as on one rank, so its share of the job grows with every rank."
    fix = "Shard the validation loader, and reduce the metrics over the ranks."
    false_alarms = (
        "Jobs that do it for exact metrics, since a DistributedSampler repeats a few samples to even out "
        "the shards."
    )

    def check(self, run: Run) -> Iterator[Claim]:
        if not run.meta.duplicates.validation or run.model_parallel:
            return
        replicas = run.mesh.replicas
        by_rank = [run.counters(rank).validation for rank in range(run.world_size)]
        repeated = [
            by_rank[0][index]
            for index in run.meta.duplicates.validation
            if all(index < len(loaders) and loaders[index].whole for loaders in by_rank)
        ]
        parts = (run.warmup, run.totals)
        validation_s = sum(float(part.phases_ms[0, VALIDATION]) for part in parts) / 1000
        if not repeated or not validation_s:
            return
        saved_s = sum(one.seconds * (1 - math.ceil(one.batches / replicas) / one.batches) for one in repeated)
        # The loaders' count may be ahead of the steps that have reached rank 0.
        saved = saved_s / max(validation_s, sum(one.seconds for one in by_rank[0]))
        longest = max(repeated, key=lambda one: one.seconds)
        everyone = "Both ranks" if run.world_size == 2 else f"All {run.world_size:,} ranks"
        label = Label(
            phase="validation",
            message=f"{everyone} validate on the same {wording.count(longest.batches, 'batch', 'batches')}"
            f"{f' (sampler: {longest.sampler})' if longest.sampler else ''}. Shared among them, validation "
            f"would take {wording.percent(saved)} less time.",
            evidence={"batches": longest.batches, "sampler": longest.sampler, "saved_share": saved},
            fix=_fix(run, is_stream=not longest.sampler),
        )
        yield Claim(
            {VALIDATION: run.rounds.phases[..., VALIDATION] * saved},
            lambda loss: label,
            recurs=True,
            is_certain=True,
        )


def _fix(run: Run, is_stream: bool) -> str:
    sampler = "Give the validation loader a DistributedSampler(dataset, shuffle=False)"
    shard = for_trainer(
        run,
        sampler,
        ignite="Make the validation loader with idist.auto_dataloader",
        transformers="Validate through Trainer.evaluate(), or pass the loader through "
        "trainer.accelerator.prepare()",
        accelerate="Pass the validation loader through accelerator.prepare()",
        fabric="Pass the validation loader through fabric.setup_dataloaders(), with its distributed sampler",
    )
    reduce = for_trainer(
        run,
        "sum the metrics over the ranks with all_reduce",
        lightning="log the metrics with sync_dist=True",
        ignite="use Ignite's metrics, which reduce over the ranks",
        transformers="gather your own metrics over the ranks",
        accelerate="collect the results with gather_for_metrics",
        fabric="reduce the metrics with fabric.all_reduce",
    )
    if is_stream:
        shard = "Have the validation stream yield only its rank's part"
    return f"{shard}, and {reduce}."
