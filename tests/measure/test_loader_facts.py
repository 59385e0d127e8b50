"""What a loader and its samplers have stored, and what the rules make of that."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from scaleguard.measure.batches.lengths import length_of
from scaleguard.measure.checks.sources import names_checksums
from scaleguard.measure.facts.loader import describe_loader
from scaleguard.records.facts import Passes
from tests.support import wasted
from tests.support.simulated import Job

pytestmark = pytest.mark.untimed

CALLED = []


def data_set(length):
    stored = {"rows": list(range(10)), "x": torch.ones(7, 2), "columns": {"y": np.ones(5)}, "block": 3}
    return type("Data", (), {"__len__": length, "computed": property(CALLED.append), **stored})()


def falls_back(self):
    try:
        return self.computed
    except:  # noqa: E722
        return 0


def imports(self):
    import os

    return os.cpu_count()


@pytest.mark.parametrize(
    "data",
    [
        data_set(lambda self: len(self.rows)),
        data_set(lambda self: self.x.shape[0]),
        data_set(lambda self: self.x.size(0)),
        data_set(lambda self: len(self.columns["y"])),
        data_set(lambda self: min(len(self.rows) // self.block, 100) - 1),
        TensorDataset(torch.ones(4)),
        ConcatDataset([Subset(range(9), [1, 2]), range(3)]),
    ],
)
def test_a_length_that_is_arithmetic_on_stored_values(data):
    assert length_of(data) == len(data)


@pytest.mark.parametrize(
    "length",
    [
        lambda self: self.computed,
        lambda self: CALLED.append(1) or 3,
        lambda self: self.rows.pop(),
        lambda self: setattr(self, "block", 9) or 3,
        lambda self: self.x.sum(),
        falls_back,
        imports,
    ],
)
def test_a_length_that_needs_more_is_unknown_and_changes_nothing(length):
    data = data_set(length)
    assert (length_of(data), CALLED, len(data.rows), data.block) == (None, [], 10, 3)


def test_finding_a_length_keeps_no_data_alive():
    gc.disable()
    try:
        held = weakref.ref(data := TensorDataset(torch.ones(4)))
        assert length_of(data) == 4
        del data
        assert held() is None
    finally:
        gc.enable()


def test_a_list_of_files_is_the_same_in_any_order_and_folder():
    def checksum(folder, numbers):
        return names_checksums([(f"{folder}/{number}.png", 0) for number in numbers])

    assert checksum("/a", range(8)) == checksum("/b", range(7, -1, -1)) != checksum("/a", range(1, 8, 2))
    assert names_checksums(list(range(8))) == ()


@pytest.mark.parametrize(
    ("name", "cause", "seen"),
    [
        ("a seed for each rank", "seeds", 0.75),
        ("another data set's sampler", "other-dataset", 0.5),
        ("a slice split again", "split-twice", 0.5),
        ("a training split", None, None),
        ("sharded", None, None),
    ],
)
def test_what_the_samplers_leave_out(name, cause, seen, monkeypatch):
    job = Job(2)
    for rank in range(2):
        monkeypatch.setattr("torch.distributed.get_rank", lambda rank=rank: rank)
        monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
        dataset, sampler = wasted.LOADERS[name](wasted.WorkJob(), rank, 64)
        job.facts([rank], loader=describe_loader(DataLoader(dataset, 8, sampler=sampler)))
    found = [(one.evidence["cause"], one.evidence["seen_share"]) for one in job.report().findings]
    assert found == ([(cause, seen)] if cause else [])


def test_ranks_of_one_replica_may_share_a_shard():
    job = Job(4)
    for rank in range(4):
        job.facts([rank], loader={"shard": (rank // 2, 2), "splitters": ("DistributedSampler",)})
    assert not job.report().findings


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
