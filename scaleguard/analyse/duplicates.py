"""Decides from fingerprints which data-parallel ranks train on the same samples."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from ..records.facts import Duplicates, RankFacts
from ..records.packet import Fingerprints
from .mesh import Mesh

# Fingerprints that mostly repeat within one rank come from constant or tiny inputs and prove nothing.
MIN_DISTINCT_SHARE = 0.9
# Two shards can share a few samples by accident, since real data sets hold duplicates.
MIN_SHARED_SAMPLES = 8
# At most this many ranks serve as references for the others' samples, which keeps the work linear in ranks.
MAX_REFERENCES = 8
# Ranks must draw the same random numbers in this many steps.
MIN_DRAWS = 2


def find_duplicates(prints: Mapping[int, Fingerprints], facts: Mapping[int, RankFacts]) -> Duplicates:
    ranks = sorted(prints.keys() & facts.keys())
    repeated = [rank for rank in ranks if _workers_repeat(prints[rank], facts[rank])]
    # Ranks that hold different parts of a model share their batches by design.
    places = [
        own for place in Mesh(len(facts), facts).places if (own := [rank for rank in place if rank in prints])
    ]
    groups: list[tuple[int, ...]] = []
    evidence = ""
    for members in places:
        if _properly_sharded([facts[rank] for rank in members]):
            continue
        for name, compare in (
            ("batches", _same_batches),
            ("dataset", _same_dataset),
            ("samples", _same_samples),
        ):
            if found := [tuple(group) for group in compare(members, prints, facts) if len(group) > 1]:
                groups += found
                evidence = name
                break
    firsts = [prints[rank].batches[:1] for rank in ranks]
    datasets = [prints[rank].dataset for rank in ranks]
    return Duplicates(
        groups=tuple(groups),
        evidence=evidence,
        repeated_by_workers=tuple(repeated),
        distinct_batches=bool(firsts) and all(firsts) and len(set(firsts)) == len(firsts),
        distinct_datasets=_all_differ(datasets),
        own_sources=any(_sources_differ(members, prints) for members in places),
        own_listings=any(_all_differ([prints[rank].listing for rank in members]) for members in places),
        same_draws=tuple(rank for members in places if _draw_alike(members, prints) for rank in members),
        validation=_same_validation(places, prints) if len(ranks) == len(facts) else (),
    )


def _all_differ(checksums: list[int | None]) -> bool:
    return len(checksums) > 1 and all(checksums) and len(set(checksums)) == len(checksums)


def _sources_differ(members: list[int], prints: Mapping[int, Fingerprints]) -> bool:
    """Whether each rank reads from a data source of its own.

    It does not if any field, such as the labels, is the same on all ranks: that shows one source with noise
    added.
    """
    sources = [prints[rank].source for rank in members]
    fields_differ = all(len(set(field)) > 1 for field in zip(*sources, strict=False))
    return all(sources) and len(set(sources)) == len(members) and fields_differ


def _draw_alike(members: list[int], prints: Mapping[int, Fingerprints]) -> bool:
    """Whether all `members` drew the same random numbers in their first MIN_DRAWS steps.

    One step is not enough: generators with the same seed may diverge at once, as on batches of different
    sizes.
    """
    first = {prints[rank].draws[:MIN_DRAWS] for rank in members}
    return len(members) > 1 and len(first) == 1 and len(first.pop()) == MIN_DRAWS


def _same_validation(groups: list[list[int]], prints: Mapping[int, Fingerprints]) -> tuple[int, ...]:
    """The loaders whose first batches, or whose whole data sets, are alike within every group."""

    def alike(members: list[int], loader: int, kind: int) -> bool:
        checksums = {prints[rank].validation[loader][kind] for rank in members}
        return len(members) > 1 and len(checksums) == 1 and None not in checksums

    count = min((len(prints[rank].validation) for members in groups for rank in members), default=0)
    return tuple(
        loader
        for loader in range(count)
        if all(alike(members, loader, 0) or alike(members, loader, 1) for members in groups)
    )


def _properly_sharded(members: list[RankFacts]) -> bool:
    shards = [facts.loader.shard for facts in members]
    return None not in shards and len(set(shards)) == len(shards)


def _workers_repeat(prints: Fingerprints, facts: RankFacts) -> bool:
    """Looks for each batch coming once per worker in a row, as it does from an unsharded stream."""
    workers, batches = facts.loader.workers or 0, prints.batches
    if facts.loader.sampling != "stream" or workers < 2 or len(batches) <= workers:
        return False
    turns = [set(batches[start : start + workers]) for start in range(0, len(batches), workers)]
    return all(len(turn) == 1 for turn in turns) and len(set(batches)) == len(turns)


def _varied(prints: Fingerprints) -> bool:
    return len(prints.samples) > 1 and len(set(prints.samples)) >= MIN_DISTINCT_SHARE * len(prints.samples)


def _grouped(ranks: list[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for rank in ranks:
        if (value := key(rank)) is not None:
            groups.setdefault(value, []).append(rank)
    return list(groups.values())


def _same_batches(
    ranks: list[int], prints: Mapping[int, Fingerprints], facts: Mapping[int, RankFacts]
) -> list[list[int]]:
    common = min(len(prints[rank].batches) for rank in ranks)

    def key(rank: int) -> Hashable:
        batches = prints[rank].batches[:common]
        changing = common >= 4 and len(set(batches)) == common
        telling = _varied(prints[rank]) or changing or _workers_repeat(prints[rank], facts[rank])
        return batches if batches and telling else None

    return _grouped(ranks, key)


def _same_dataset(
    ranks: list[int], prints: Mapping[int, Fingerprints], facts: Mapping[int, RankFacts]
) -> list[list[int]]:
    """Ranks that each go through the whole of one data set, in whatever order."""

    def key(rank: int) -> Hashable:
        loader, own = facts[rank].loader, prints[rank]
        whole = loader.sampling == "whole" or (loader.shard is not None and loader.shard[1] == 1)
        constant = len(own.samples) > 1 and not _varied(own)
        return (own.dataset, loader.dataset_length) if whole and own.dataset and not constant else None

    return _grouped(ranks, key)


def _same_samples(
    ranks: list[int], prints: Mapping[int, Fingerprints], facts: Mapping[int, RankFacts]
) -> list[list[int]]:
    """Ranks whose early samples overlap about as much as two shuffles of one data set would."""
    groups: dict[int, list[int]] = {}
    holders: dict[int, int] = {}
    for rank in ranks:
        if not _varied(prints[rank]):
            continue
        own, loader = set(prints[rank].samples), facts[rank].loader
        for other, shared in Counter(holders[sample] for sample in own & holders.keys()).most_common(1):
            length = loader.dataset_length if loader.sampling == "whole" else None
            expected = min(len(own), len(own) * len(prints[other].samples) / (length or 1))
            if shared >= max(MIN_SHARED_SAMPLES, expected / 2):
                groups[other].append(rank)
                break
        else:
            if len(groups) < MAX_REFERENCES:
                groups[rank] = [rank]
                holders.update(dict.fromkeys(own, rank))
    return list(groups.values())
