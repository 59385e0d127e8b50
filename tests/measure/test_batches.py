from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, Subset, TensorDataset

from scaleguard.analyse.duplicates import find_duplicates
from scaleguard.measure.batches.contents import contents_of, guess_samples
from scaleguard.measure.checks.fingerprints import Fingerprinter
from scaleguard.measure.facts.loader import describe_loader
from scaleguard.records.facts import RankFacts

pytestmark = pytest.mark.untimed

X, Y = torch.zeros(6, 3), torch.zeros(6)


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [
        X,
        (X, Y),
        {"x": X, "meta": {"y": Y}, "epoch": 3},
        UserDict(input_ids=X),
        Pair(X, Y),
        namedtuple("Named", "x y")(X, Y),
        X.numpy(),
        list("abcdef"),
        (torch.tensor(1.0), X),
        {"mask": torch.ones(9, 9), "x": X, "y": Y},
        {"positions": torch.ones(1, 9), "x": X},
        (pack_sequence([torch.ones(4)] * 6), Y),
        ([torch.ones(3, 5, 5)] * 6, [{"boxes": torch.ones(2, 4)}] * 6),
        SimpleNamespace(x=torch.ones(70, 3), num_graphs=6),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_the_batch_size_is_found(batch):
    assert guess_samples(contents_of(batch)) == 6


@pytest.mark.parametrize("batch", [None, 3, object(), [], {}, torch.tensor(1.0)])
def test_no_size_is_made_up(batch):
    assert guess_samples(contents_of(batch)) == 0


def duplicates(loader_of, collate=lambda batch: batch):
    prints, facts = {}, {}
    for rank in (0, 1):
        loader, reader = loader_of(rank), Fingerprinter(2)
        reader.add_loader(loader, 0)
        for batch in map(collate, loader):
            if reader.wanted:
                reader.add_batch(batch)
        prints[rank], facts[rank] = reader.result, RankFacts(loader=describe_loader(loader))
    return find_duplicates(prints, facts).groups


DATA = TensorDataset(torch.randn(20_000, 4, generator=torch.Generator().manual_seed(0)).bfloat16())


def seeded(rank):
    return torch.Generator().manual_seed(rank)


class Noise(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, _):
        return torch.randn(4)


@pytest.mark.parametrize(
    "loader_of",
    [
        lambda rank: DataLoader(DATA, 500),
        lambda rank: DataLoader(DATA, 500, shuffle=True, generator=seeded(rank)),
        lambda rank: DataLoader(DATA, 500, sampler=DistributedSampler(DATA, 2, 0)),
        lambda rank: list(np.arange(640.0).reshape(10, 16, 4)),
    ],
)
def test_the_same_samples_are_noticed(loader_of):
    assert duplicates(loader_of) == ((0, 1),)


@pytest.mark.parametrize(
    "loader_of",
    [
        lambda rank: DataLoader(
            DATA, batch_sampler=BatchSampler(DistributedSampler(DATA, 2, rank), 500, False)
        ),
        lambda rank: DataLoader(Subset(DATA, range(rank, 2000, 2)), 50, shuffle=True),
        lambda rank: DataLoader(TensorDataset(torch.ones(64, 4)), 8),
        lambda rank: DataLoader(Noise(), 8),
    ],
)
def test_shards_constant_inputs_and_shared_masks_are_not(loader_of):
    assert (
        duplicates(loader_of, lambda batch: {"mask": torch.arange(8.0)[:, None].repeat(1, 8), "x": batch})
        == ()
    )
