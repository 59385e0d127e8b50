"""Reports ranks that together leave out a large part of the data set."""

import operator
from collections.abc import Iterator
from functools import reduce

from ....analyse.run import Run
from ....records import wording
from ....records.facts import Loader
from ...rule import Cause, Rule, for_trainer

# This much must be left out where the samplers' settings show why...
LARGE_PART = 0.2
# ...and this much where only the indices show it, since a sampler may hold the rest back for validation.
LARGE_UNEXPLAINED_PART = 1 / 3
# A sampler whose later passes reach this much more than its first will get to the rest in time.
STILL_GROWING = 0.05

Found = tuple[str, float, str, str]  # the kind of mistake, the share that is seen, why, and the fix


class DroppedData(Rule):
    name = "dropped-data"
    immediate = True
    detects = (
        "The ranks' shards together leave out a fifth of the data set or more: there are more shards than "
        "ranks, ranks take the same one, the data is split twice, each rank shuffles with its own seed "
        "before the split, or the sampler was made for a shorter data set. For a sampler of your own it "
        "follows the indices, and fires from a third. `drop_last`, a limit on batches and torch's random "
        "and weighted samplers do not count."
    )
    matters = "Epochs get shorter and the job looks fast, while the model trains on less than you think."
    fix = "Split the data once, into as many shards as there are ranks, with the same seed on every rank."
    false_alarms = (
        "Shards that are left out on purpose, or that another job trains on, and a stream of data that each "
        "rank has made at random. It misses files that a stream of your own skips."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        if len(run.meta.ranks) < run.world_size:
            return
        loaders = [run.facts(rank).loader for rank in range(run.world_size)]
        if loaders[0].shards_elsewhere:
            return
        found = (
            _split_twice(run, loaders) or _from_the_shards(run, loaders) or _from_the_indices(run, loaders)
        )
        if found:
            kind, seen, why, fix = found
            yield Cause(
                at_least="warning",
                message=f"An epoch reaches only {wording.percent(seen)} of the data: {why}.",
                evidence={"cause": kind, "seen_share": seen, "sampler": loaders[0].sampler},
                fix=fix,
            )
        elif run.meta.duplicates.own_listings and (shard := loaders[0].shard) and shard[1] > 1:
            yield Cause(
                at_least="info",
                message=f"Each rank's data set holds other samples, and {loaders[0].splitters[0]} takes only "
                f"{wording.percent(1 / shard[1])} of them. Unless they are made at random, the data is "
                "split twice.",
                evidence={"cause": "split-twice", "seen_share": 1 / shard[1], "sampler": loaders[0].sampler},
                fix=_split_once(run),
            )


def _split_twice(run: Run, loaders: list[Loader]) -> Found | None:
    first, replicas = loaders[0], run.mesh.replicas
    if replicas == 1 or not all(loader.splitters for loader in loaders):
        return None
    starts = {loader.dataset_start for loader in loaders}
    cut = None not in starts and len(starts) == replicas
    parts = first.shard[1] if first.shard else replicas
    if not (cut or run.meta.duplicates.own_sources) or parts == 1:
        return None
    why = f"each rank's data is its own share already, and {first.splitters[0]} splits that again"
    return "split-twice", 1 / parts, why, _split_once(run)


def _from_the_shards(run: Run, loaders: list[Loader]) -> Found | None:
    first, shards = loaders[0], {loader.shard for loader in loaders}
    if first.shard is None or {shard and shard[1] for shard in shards} != {first.shard[1]}:
        return None
    parts, taken = first.shard[1], len(shards)
    defaults = "Leave the sampler's rank and num_replicas at their defaults, which are the process group's."
    if taken <= (1 - LARGE_PART) * parts:
        if len(first.splitters) > 1:
            why = f"{first.splitters[-1]} splits it, and {first.splitters[0]} splits each share again"
            return "split-twice", taken / parts, why, _split_once(run)
        takers = "the only rank takes" if run.world_size == 1 else f"the {run.world_size:,} ranks take only"
        return (
            "shards",
            taken / parts,
            f"{first.sampler} cuts it into {parts:,} shards, and {takers} {taken:,}",
            defaults,
        )
    length, made_for = first.dataset_length, first.sampler_length
    if length and made_for is not None and made_for <= (1 - LARGE_PART) * length:
        why = f"{first.sampler} was made for {made_for:,} samples, and the loader's data set has {length:,}"
        return "other-dataset", made_for / length, why, "Give the sampler the same data set as the loader."
    # Shards of different shuffles overlap at random. Those of one shuffle do not.
    by_seed: dict[int | None, set[object]] = {}
    for loader in loaders:
        by_seed.setdefault(loader.shuffle_seed, set()).add(loader.shard)
    missed = reduce(operator.mul, (1 - len(own) / parts for own in by_seed.values()))
    if None not in by_seed and missed >= LARGE_PART and not run.meta.duplicates.distinct_datasets:
        why = f"the ranks' {first.splitters[-1]}s shuffle with different seeds, so their shards overlap"
        fix = "Give the sampler the same seed on every rank."
        lightning = f"{fix} The one that Lightning adds takes the seed of seed_everything()."
        return "seeds", 1 - missed, why, for_trainer(run, fix, lightning=lightning, fabric=lightning)
    return None


def _from_the_indices(run: Run, loaders: list[Loader]) -> Found | None:
    passes = [one for counters in run.meta.counters.values() if (one := counters.passes) and one.probes]
    length = loaders[0].dataset_length
    if len(passes) < run.world_size or not length or any(one.dataset_length != length for one in loaders):
        return None
    if len({one.seen for one in passes}) == 1:  # All ranks see the same indices, so the subset is deliberate.
        return None
    first, ever = (
        reduce(operator.or_, (int.from_bytes(bits, "little") for bits in marks)).bit_count()
        / passes[0].probes
        for marks in zip(*((one.seen_first, one.seen) for one in passes), strict=True)
    )
    if min(one.completed for one in passes) > 1:
        lasting = ever - first < STILL_GROWING
    else:  # A sampler that draws with replacement misses a third of the samples in any one pass.
        too_few = sum(one.drawn for one in passes) <= (1 - LARGE_UNEXPLAINED_PART) * length
        lasting = too_few and run.meta.state != "running"
    last_batches = sum(one.batch_size for one in passes) / length
    if not lasting or 1 - ever < max(LARGE_UNEXPLAINED_PART, last_batches):
        return None
    why = f"the ranks' samplers ({loaders[0].sampler}) together never yield the other indices"
    fix = "Have the sampler split all the indices by the global rank and the world size."
    return "indices", ever, why, fix


def _split_once(run: Run) -> str:
    own = "Take out your own split by rank"
    return for_trainer(
        run,
        "Split once: give every rank the whole data set, or take out the DistributedSampler.",
        lightning=f"{own}, or set Trainer(use_distributed_sampler=False).",
        ignite=f"{own}, or use a plain DataLoader in place of idist.auto_dataloader and the "
        "DistributedSampler.",
        transformers=f"{own}: the Trainer splits the data itself.",
        accelerate=f"{own}, or do not pass this loader to accelerator.prepare().",
        fabric=f"{own}, or call setup_dataloaders(loader, use_distributed_sampler=False).",
    )
