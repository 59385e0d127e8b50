"""Real loaders and models, with and without a change, and what the check makes of the two."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from scaleguard.tune.change import changes_in
from scaleguard.tune.notes import Notes, RankNotes, read_notes
from scaleguard.tune.sameness import TrainsDifferently, same_training
from tests.tune.support import in_processes

pytestmark = pytest.mark.untimed

WORKERS, PERSISTENT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}


class Samples(Dataset):
    def __init__(self, extra=lambda self: 0.0):
        self.extra, self.generator, self.epoch, self.calls = (
            extra,
            np.random.default_rng(0),
            0,
            itertools.count(),
        )

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.arange(4.0) + index + float(self.extra(self))


class Stream(IterableDataset):
    def __init__(self, length, shards, shuffle=lambda indices: None):
        self.length, self.shards, self.shuffle = length, shards, shuffle

    def __iter__(self):
        indices, worker = list(range(self.length)), get_worker_info()
        if worker and self.shards:
            indices = indices[worker.id :: worker.num_workers]
        self.shuffle(indices)
        return (torch.arange(4.0) + index for index in indices)


class DrawsLazily:
    def __iter__(self):
        return (int(torch.randint(24, ())) for _ in range(24))


def reseed(_):
    get_worker_info().dataset.generator = np.random.default_rng(get_worker_info().seed)


def shuffled(extra=lambda self: 0.0, **options):
    return lambda: DataLoader(Samples(extra), 4, shuffle=True, **options)


def judged(folder, make_loader, settings, each_epoch=lambda data, epoch: None):
    def job(rank):
        from scaleguard.tune.job import applying

        loader, model = make_loader(), torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        optimizer, steps = torch.optim.Adam(model.parameters()), 0
        for epoch in range(3):
            each_epoch(loader.dataset, epoch)
            for batch in itertools.islice(loader, max(16 - steps, 0)):
                model(batch).square().mean().backward()
                optimizer.step()
                steps += 1
        applying.run_ends()

    runs = itertools.count()

    def notes(settings):
        (own := folder / str(next(runs))).mkdir()
        in_processes(job, settings, notes=own)
        return read_notes(own, 1)

    try:
        return same_training(notes({}), notes(settings), lambda: notes({}), changes_in(settings))
    except TrainsDifferently as difference:
        return f"Different: {difference}"


SAME, DRAWS = "It has the same samples and the same loss.", " Only the random draws of loading change."


@pytest.mark.parametrize(
    ("make_loader", "settings", "expected"),
    [
        (shuffled(), PERSISTENT, SAME),
        (shuffled(lambda _: torch.rand(()) + random.random() + np.random.rand()), PERSISTENT, SAME + DRAWS),
        (shuffled(lambda self: self.generator.random(), worker_init_fn=reseed), WORKERS, SAME + DRAWS),
        (lambda: DataLoader(Samples(), 4, sampler=DrawsLazily()), WORKERS, SAME),
        (lambda: DataLoader(Stream(20, True), 4), WORKERS, "It has the same samples, in another order."),
        (
            lambda: DataLoader(Stream(999, True), 4),
            WORKERS,
            "It has a stream in another order, with no sample repeated.",
        ),
        (lambda: DataLoader(Stream(999, False, random.shuffle), 4), {"num_workers": 1}, SAME + DRAWS),
        (
            shuffled(lambda _: random.SystemRandom().random()),
            WORKERS,
            "It has the same indices, in batches that differ from run to run anyway.",
        ),
    ],
)
def test_the_same_training_is_recognised(tmp_path, make_loader, settings, expected):
    assert judged(tmp_path, make_loader, settings) == expected


@pytest.mark.parametrize(
    ("make_loader", "settings", "words"),
    [
        (lambda: DataLoader(Stream(20, False), 4), WORKERS, "does not seem to shard by worker"),
        (lambda: DataLoader(Stream(999, False), 4), WORKERS, "50% of its samples are repeats"),
        (
            lambda: DataLoader(Stream(999, False, random.shuffle), 4),
            WORKERS,
            "50% of its samples are repeats",
        ),
        (
            lambda: DataLoader(Stream(99999, False, random.SystemRandom().shuffle), 4),
            WORKERS,
            "nothing shows",
        ),
        (lambda: DataLoader(Stream(20, True), 4, drop_last=True), WORKERS, "another number of samples"),
        (shuffled(lambda self: self.generator.random()), {"num_workers": 1}, "repeat the same random draws"),
        (
            shuffled(lambda _: np.random.rand(), worker_init_fn=np.random.seed),
            WORKERS,
            "repeat the same random draws",
        ),
        (shuffled(lambda self: next(self.calls)), WORKERS, "its batches hold other values"),
    ],
)
def test_another_training_is_refused(tmp_path, make_loader, settings, words):
    said = judged(tmp_path, make_loader, settings)
    assert said.startswith("Different") and words in said


def test_persistent_workers_lose_where_the_script_changes_its_data_set(tmp_path):
    said = judged(tmp_path, shuffled(), PERSISTENT, lambda data, epoch: setattr(data, "epoch", epoch))
    assert "changes its data set between epochs" in said


@pytest.mark.parametrize(
    ("name", "again", "after", "words"),
    [
        ("threads", [1, 2, 3], [1, 2.000001, 3.5], "but for rounding"),
        ("threads", [1, 2, 3], [1, 2.1, 3], "repeats itself exactly"),
        ("gc_every", [1, 2, 3], [1, 2.000001, 3], "repeats itself exactly"),
        ("gc_every", [1, 2.000001, 3.2], [1.000001, 2, 2.7], "while the job repeats itself"),
        ("gc_every", [1, 2.000001, 3.2], [1, 2.1, 3], "more than two unchanged runs do"),
        ("gc_every", [1.5, 2, 3], [0.7, 2, 3], "differs from run to run anyway"),
        ("mixed_precision", [], [1.1, 2, 3.02], "2.0% higher"),
        ("mixed_precision", [], [2, 3, 4], "its mean loss is 50% higher"),
        ("group_by_length", [], [2, 3, 4], "a mean loss that is 50.0% higher"),
        ("mixed_precision", [], [1, 2, None], "no longer finite"),
    ],
)
def test_losses_are_compared_as_far_as_the_job_repeats_them(name, again, after, words):
    def notes(numbers):
        return Notes(ranks=[RankNotes(numbers=numbers, losses=numbers)])

    try:
        said = same_training(notes([1, 2, 3]), notes(after), lambda: notes(again), changes_in({name: 1}))
    except TrainsDifferently as difference:
        said = str(difference)
    assert words in said
