import random

import pytest

from scaleguard.analyse.duplicates import find_duplicates
from scaleguard.records.facts import Loader, Model, RankFacts
from scaleguard.records.packet import Fingerprints

pytestmark = pytest.mark.quick

STREAM = Loader(sampling="stream", workers=0)
WHOLE = Loader(sampling="whole", dataset_length=200)


def prints(samples, dataset=None):
    samples = list(samples)
    batches = tuple(hash(tuple(samples[at : at + 16])) for at in range(0, len(samples), 16))
    return Fingerprints(batches=batches, samples=tuple(samples), dataset=dataset)


def look(all_prints, loader=STREAM, data_group=lambda rank: None):
    facts = {
        rank: RankFacts(
            loader=loader(rank) if callable(loader) else loader, model=Model(data_group=data_group(rank))
        )
        for rank in range(len(all_prints))
    }
    return find_duplicates(dict(enumerate(all_prints)), facts)


def shuffled(seed, length=200):
    return random.Random(seed).sample(range(length), 128)


def test_identical_batches():
    found = look([prints(range(128))] * 1024)
    assert (found.groups, found.evidence, found.distinct_batches) == ((tuple(range(1024)),), "batches", False)


def test_stream_sharded_by_local_rank_repeats_across_hosts():
    assert look([prints(range(rank % 2, 256, 2)) for rank in range(4)]).groups == ((0, 2), (1, 3))


def test_one_data_set_shuffled_differently():
    assert look([prints(shuffled(rank, 10**6), dataset=7) for rank in range(2)], WHOLE).evidence == "dataset"
    found = look([prints(shuffled(rank)) for rank in range(3)], WHOLE)
    assert (found.groups, found.evidence) == (((0, 1, 2),), "samples")


def test_sampler_that_thinks_it_is_alone():
    loader = Loader(sampling="distributed", shard=(0, 1))
    assert look([prints(shuffled(rank, 10**6), dataset=7) for rank in range(2)], loader).groups == ((0, 1),)


def test_shards_are_distinct():
    found = look([prints(range(rank, 512, 4)) for rank in range(4)])
    assert (found.groups, found.distinct_batches) == ((), True)


def test_ranks_with_a_data_set_each():
    assert (
        look(
            [prints(range(1000 * rank, 1000 * rank + 128), dataset=rank + 1) for rank in range(2)], WHOLE
        ).groups
        == ()
    )


def test_proper_sampler_is_trusted_over_equal_contents():
    assert (
        look([prints(range(128))] * 2, lambda rank: Loader(sampling="distributed", shard=(rank, 2))).groups
        == ()
    )


def test_constant_inputs_prove_nothing():
    assert look([prints([5] * 128, dataset=7)] * 2, WHOLE).groups == ()


def test_a_few_shared_samples_are_an_accident():
    assert look([prints([*range(4), *range(1000 * rank, 1000 * rank + 124)]) for rank in (1, 2)]).groups == ()


def test_tensor_parallel_ranks_share_a_batch():
    all_prints = [prints(range(rank // 2, 256, 2)) for rank in range(4)]
    assert look(all_prints, data_group=lambda rank: (rank % 2, 2)).groups == ()


def test_workers_that_each_yield_the_whole_stream():
    loader = Loader(sampling="stream", workers=2)
    assert look([Fingerprints(batches=(1, 1, 2, 2, 3, 3))], loader).repeated_by_workers == (0,)
    assert look([Fingerprints(batches=(1, 2, 3, 4, 5, 6))], loader).repeated_by_workers == ()
    assert look([Fingerprints(batches=(1, 1, 1, 1, 1, 1))], loader).repeated_by_workers == ()


def test_nothing_to_go_by():
    assert look([]).groups == look([Fingerprints()] * 2).groups == ()
