"""What a loader's samplers and its data set's code say, and what the rules make of that."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader, IterableDataset

from scaleguard.measure.facts.loader import describe_loader
from scaleguard.records.facts import Duplicates, Passes, Unreduced
from tests.support import wasted
from tests.support.simulated import Job


class Source(IterableDataset):
    def __init__(self, world_size=2):
        self.rank, self.world_size, self.files = 0, world_size, list(range(8))

    def decoded(self):
        yield from map(float, self.files)


class Filters(Source):
    def __iter__(self):
        for index, sample in enumerate(self.decoded()):
            if index % self.world_size != self.rank:
                continue
            yield sample


class Slices(Source):
    def __iter__(self):
        return islice(self.decoded(), self.rank, None, self.world_size)


class Comprehends(Source):
    def __iter__(self):
        return (x for index, x in enumerate(self.decoded()) if index % self.world_size == self.rank)


class WorksOnBothSides(Source):
    def __iter__(self):
        for sample in islice(self.decoded(), self.rank, None, self.world_size):
            yield abs(sample)


class SlicesItsFiles(Source):
    def __iter__(self):
        return map(float, islice(self.files, self.rank, None, self.world_size))


class IndexesItsOwn(Source):
    def __iter__(self):
        for index in range(8):
            if index % self.world_size == self.rank:
                yield self.files[index]


class SeedsByRank(Source):
    def __iter__(self):
        for index in range(self.rank, 8):
            if index % 2 == 0:
                yield index


@pytest.mark.parametrize(
    ("stream", "discards", "splits"),
    [
        (Filters(), "yes", True),
        (Slices(), "yes", True),
        (Comprehends(), "yes", True),
        (WorksOnBothSides(), "maybe", True),
        (SlicesItsFiles(), "", True),
        (IndexesItsOwn(), "", True),
        (SeedsByRank(), "", False),
        (Filters(world_size=1), "", False),
    ],
)
def test_whether_a_stream_splits_before_or_after_its_work(stream, discards, splits):
    described = describe_loader(DataLoader(stream, 2))
    assert (described.discards, described.dataset_splits) == (discards, splits)


@pytest.mark.parametrize(
    ("name", "cause", "seen"),
    [
        ("a seed for each rank", "seeds", 0.75),
        ("another data set's sampler", "other-dataset", 0.5),
        ("a slice split again", "split-twice", 0.5),
        ("own files split again", "split-twice", 0.5),
        ("a training split", None, None),
        ("sharded", None, None),
    ],
)
def test_what_the_samplers_leave_out(name, cause, seen, monkeypatch):
    job = Job(2).set(duplicates=Duplicates(distinct_datasets=cause == "split-twice"))
    for rank in range(2):
        monkeypatch.setattr("torch.distributed.get_rank", lambda rank=rank: rank)
        monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
        dataset, sampler = wasted.LOADERS[name](wasted.WorkJob(), rank, 64)
        job.facts([rank], loader=describe_loader(DataLoader(dataset, 8, sampler=sampler)))
    found = [(one.evidence["cause"], one.evidence["seen_share"]) for one in job.report().findings]
    assert found == ([(cause, seen)] if cause else [])


def test_ranks_of_one_replica_may_share_a_shard_and_experts_their_tokens():
    job = Job(4).counters(unwrapped=Unreduced(("experts.weight",), 1, 10**6, 1))
    for rank in range(4):
        job.facts([rank], loader={"shard": (rank // 2, 2), "splitters": ("DistributedSampler",)})
    assert [one.rule for one in job.report().findings] == ["diverged-weights"]
    assert not job.collective("all_to_all in route (moe.py)", 0.1, "forward", bytes_=4096).report().findings


def test_advice_is_in_the_trainers_words_and_within_the_ranks_cores():
    def fix(trainer, cores, workers):
        job = (
            Job(2, ranks_per_host=2).add("data", 400).counters(worker_cpu_s=10.0 * workers, worker_samples=5)
        )
        job.facts(trainer=trainer, machine={"quota_cores": cores}, loader={"workers": workers})
        return job.report().findings[0].fix

    assert "dataloader_num_workers=4 and dataloader_persistent_workers=True in Train" in fix(
        "transformers", 8, 0
    )
    assert "Set num_workers=4 on each" in fix("lightning", 8, 2)
    assert "num_workers" not in fix("lightning", 8, 4)
    job = Job(2).facts(trainer="ignite").counters(passes=Passes(same_order=2))
    assert "Events.EPOCH_STARTED" in job.report().findings[0].fix
