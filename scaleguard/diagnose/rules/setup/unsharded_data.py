"""Reports ranks, or a rank's loader workers, that train on the same samples."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ...rule import Cause, Rule, culprits, for_trainer

SEEN = {
    "batches": "their first batches are identical",
    "dataset": "each goes through the whole of the same data set",
    "samples": "their first batches hold the same samples in another order",
}
SEED_FIX = "Have each rank draw other batches, as with torch.manual_seed(seed + rank) before the loop."
STREAM_FIX = (
    "A stream is not sharded for you: in __iter__, yield only the part that belongs to this rank "
    "(torch.distributed.get_rank()) and this worker (torch.utils.data.get_worker_info())."
)


class UnshardedData(Rule):
    name = "unsharded-data"
    immediate = True
    in_brief = "ranks or workers train on the same samples"
    detects = (
        "Data-parallel ranks train on the same samples, or each loader worker yields the whole of a "
        "stream. It inspects the samplers, and compares checksums of the data set's contents and of the "
        "first batches."
    )
    matters = (
        "An epoch takes as long as on one rank, plus the communication, and the extra ranks add nothing."
    )
    fix = "Use a DistributedSampler; shard a stream by rank and by worker in its `__iter__`."
    false_alarms = (
        "Benchmarks that feed every rank the same synthetic data, and jobs that show each rank the whole "
        "data set on purpose. It misses streams that are shuffled or augmented differently on each rank."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        duplicates, loader = run.meta.duplicates, run.facts().loader
        # Ranks that share one model also share its batches, which shows only once a whole step is known.
        is_known = run.steps > 1 or run.meta.state != "running"
        groups = duplicates.groups if is_known and not run.model_parallel else ()
        if not groups and not duplicates.repeated_by_workers:
            return
        ranks = sorted({*duplicates.repeated_by_workers, *(rank for group in groups for rank in group)})
        parts = []
        if groups:
            everyone = "Both ranks" if run.world_size == 2 else f"All {run.world_size:,} ranks"
            sharing = [rank for group in groups for rank in group]
            subject = everyone if len(sharing) == run.world_size else wording.ranks(sharing)
            seen = SEEN.get(duplicates.evidence, SEEN["batches"])
            sampler = f" (sampler: {loader.sampler})" if loader.sampler else ""
            parts.append(f"{wording.sentence(subject)} train on the same samples: {seen}{sampler}.")
        if duplicates.repeated_by_workers:
            workers = run.facts(duplicates.repeated_by_workers[0]).loader.workers
            parts.append(
                f"Each of the loader's {workers} workers yields the whole stream, so batches come {workers} "
                "times."
            )
        cost = 1 - run.distinct_share
        yield Cause(
            ranks=culprits(run, ranks),
            cost=cost,
            at_least="warning",
            message=" ".join([*parts, f"{wording.percent(cost)} of the work is repeated."]),
            evidence={
                "groups": groups,
                "seen_in": duplicates.evidence or "batches",
                "sampler": loader.sampler,
                "repeated_by_workers": duplicates.repeated_by_workers,
            },
            fix=_fix(run),
        )


def _fix(run: Run) -> str:
    loader, mesh = run.facts().loader, run.mesh
    if mesh.replicas < run.world_size:
        return (
            f"Shard the data among the {mesh.replicas:,} replicas, by a rank's place in its data-parallel "
            "group. The ranks of one replica must keep getting the same batches."
        )
    if not loader.sampler:
        return SEED_FIX if "data" in run.facts().unmeasured else STREAM_FIX
    if loader.shard:
        return "Leave the DistributedSampler's rank and num_replicas at their defaults."
    return for_trainer(
        run,
        "Give the DataLoader a DistributedSampler.",
        lightning="Give the DataLoader a DistributedSampler, or set Trainer(use_distributed_sampler=True).",
        ignite="Give the DataLoader a DistributedSampler, as idist.auto_dataloader does.",
        transformers="Return self.accelerator.prepare(loader) from get_train_dataloader, which shards it.",
        accelerate="Pass the loader through accelerator.prepare(), which shards it.",
        fabric="Pass the loader through fabric.setup_dataloaders(), which adds a DistributedSampler.",
    )
