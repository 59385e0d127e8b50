"""Samples and tokens, against counts that the tests keep for themselves."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler
from transformers import BatchEncoding

import scaleguard
from scaleguard.measure.batches.sample_count import SampleCounter
from scaleguard.measure.batches.tokens import tokens_of
from scaleguard.measure.loop import Setting

pytestmark = pytest.mark.untimed

# Batches of 8 leave 5 for the last one. No sequence is as long as a batch is wide.
LENGTHS = torch.randint(9, 40, (61,), generator=torch.Generator().manual_seed(0)).tolist()
SEQUENCES = [torch.ones(length, dtype=torch.long) for length in LENGTHS]
TRUTH = [8] * 7 + [5]


@dataclass(slots=True)
class Molecules:
    atoms: torch.Tensor
    bonds: torch.Tensor
    edges: torch.Tensor
    reverse: torch.Tensor
    owner: torch.Tensor


class TrainingBatch(NamedTuple):
    graphs: Molecules
    descriptors: None
    targets: torch.Tensor
    weights: torch.Tensor


def molecules(rows):
    """A batch as chemprop makes it."""
    atoms, zeros = sum(map(len, rows)), torch.zeros
    bonds = 2 * atoms
    graphs = Molecules(zeros(atoms, 72), zeros(bonds, 14), zeros(2, bonds), zeros(bonds), zeros(atoms))
    return TrainingBatch(graphs, None, zeros(len(rows), 1), zeros(len(rows), 1))


def padded(rows):
    ids = pad_sequence(rows, batch_first=True)
    return BatchEncoding({"input_ids": ids, "attention_mask": ids.clone(), "labels": ids})


def with_boundaries(rows):
    return {"input_ids": torch.cat(rows)[None], "cu_seq_lens_q": torch.zeros(len(rows) + 1)}


def crops(channels):
    return lambda rows: {"image": torch.zeros(2 * len(rows), channels, 5, 5, 5)}


class Opaque:
    def __getitem__(self, key):
        raise AssertionError


SHOWN = {
    "graphs": molecules,
    "padded": padded,
    "boundaries": with_boundaries,
    "ragged with targets": lambda rows: (rows, torch.zeros(len(rows))),
    "packed sequence": lambda rows: (pack_sequence(rows, enforce_sorted=False), torch.zeros(len(rows))),
    "time first with targets": lambda rows: (pad_sequence(rows), torch.zeros(len(rows))),
    "joined with targets": lambda rows: (torch.cat(rows), torch.cat(rows), torch.zeros(len(rows))),
}
NOT_SHOWN = {
    "ragged": lambda rows: rows,
    "images": lambda rows: [torch.zeros(3, 4, 4) for _ in rows],
    "time first": lambda rows: (pad_sequence(rows), pad_sequence(rows)),
    "joined": lambda rows: (torch.cat(rows).float(), torch.cat(rows).float()),
    "one row": lambda rows: {"input_ids": torch.cat(rows)[None], "position_ids": torch.cat(rows)[None]},
    "opaque": lambda rows: Opaque(),
}


def counted(loader, batches=None, logged=None, given=None, models=(), **setting):
    """The counts of a second epoch, and the facts."""
    counter = SampleCounter(
        Setting(trainer="torch", models=models, loader=loader, **setting), given, pytest.fail
    )
    for _ in range(2):
        counts = []
        for batch in loader if batches is None else batches:
            counts.append(counter.count(batch)[0])
            counter.trainer_counts(logged)
    return counts, counter.facts


@pytest.mark.parametrize("name", SHOWN | NOT_SHOWN)
def test_a_loaders_batches_are_counted_whatever_their_shape(name):
    counts, facts = counted(DataLoader(SEQUENCES, 8, collate_fn=(SHOWN | NOT_SHOWN)[name]))
    assert counts == TRUTH and facts.source.startswith("the loader")


@pytest.mark.parametrize("name", SHOWN)
def test_without_a_loader_a_batch_that_shows_its_samples_is_counted(name):
    counts, facts = counted(list(DataLoader(SEQUENCES, 8, collate_fn=SHOWN[name])))
    assert (counts, facts.source) == (TRUTH, "the batch")


def test_without_a_loader_the_time_is_not_taken_for_the_samples():
    batches = list(DataLoader(SEQUENCES, 8, collate_fn=NOT_SHOWN["time first"]))
    assert counted(batches, models=[nn.LSTM(1, 1)])[0] == [0] * 8


def test_a_first_batch_as_long_as_it_is_wide_does_not_settle_the_axis():
    rows = [torch.ones(8)] * 8 + [torch.ones(6)] * 53
    assert counted(DataLoader(rows, 8, collate_fn=NOT_SHOWN["time first"]))[0] == TRUTH


def test_a_short_batch_is_not_taken_for_a_time_first_one():
    assert counted(DataLoader(torch.zeros(21, 8), 8))[0] == [8, 8, 5]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SEQUENCES)


def shard(**options):
    loader = DataLoader(SEQUENCES[:48], 8, collate_fn=NOT_SHOWN["one row"])
    return prepare_data_loader(loader, num_processes=2, process_index=1, **options)


@pytest.mark.parametrize(
    ("make", "truth"),
    [
        (lambda: DataLoader(Stream(), 8, collate_fn=molecules), TRUTH),
        (lambda: DataLoader(SEQUENCES, 100, collate_fn=molecules), [61]),
        (lambda: DataLoader(SEQUENCES, 8, collate_fn=torch.cat, drop_last=True), [8] * 7),
        (
            lambda: DataLoader(
                SEQUENCES, 8, sampler=DistributedSampler(SEQUENCES, 2, 1), collate_fn=torch.cat
            ),
            [8, 8, 8, 7],
        ),
        (
            lambda: DataLoader(
                torch.zeros(61, 3), None, sampler=BatchSampler(SequentialSampler(SEQUENCES), 8, False)
            ),
            TRUTH,
        ),
        (lambda: DataLoader(SEQUENCES, batch_sampler=[[0, 1, 2], [3], [4, 5]], collate_fn=padded), [3, 1, 2]),
        (
            lambda: DataLoader(range(40), 8, collate_fn=lambda r: torch.tensor([i for i in r if i % 5])),
            [6, 6, 7, 6, 7],
        ),
        (shard, [8] * 3),
        (lambda: shard(split_batches=True), [4] * 6),
    ],
)
def test_the_sampler_is_followed(make, truth):
    assert counted(make())[0] == truth


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (
            {"loader": DataLoader(SEQUENCES, 8, collate_fn=lambda _: torch.zeros(96, 3))},
            "8, but a batch is 96",
        ),
        (
            {"loader": DataLoader([torch.zeros(32, 3)] * 6, collate_fn=lambda rows: rows[0])},
            "1, but a batch is 32",
        ),
        # MONAI cuts several crops from each volume, which may have as many channels as the batch has volumes.
        ({"loader": DataLoader(range(6), collate_fn=crops(channels=1))}, "1, but a batch is 2"),
        ({"loader": DataLoader(range(24), 4, collate_fn=crops(channels=4))}, "4, but a batch is 8"),
        # neuralforecast loads whole series, and its step trains on windows that it draws from them.
        ({"loader": DataLoader(torch.zeros(48, 2, 99), 8), "logged": 1024}, "logs a batch size of 1,024"),
        ({"loader": DataLoader(SEQUENCES, 8, collate_fn=torch.cat), "batch_size": 4}, "the trainer's 4"),
    ],
)
def test_sources_that_disagree_give_no_count_unless_the_user_does(options, said):
    counts, facts = counted(**options)
    assert not any(counts) and said in facts.disagreement and not facts.source
    counts, facts = counted(**options, given=7)
    assert set(counts) == {7} and (facts.source, facts.disagreement) == ("the batch_size option", "")


@pytest.mark.parametrize(
    ("collate", "logged"), [(molecules, 8), (molecules, 1), (molecules, 16), (padded, 200)]
)
def test_usual_ways_to_log_a_batch_size_are_no_disagreement(collate, logged):
    assert counted(DataLoader(SEQUENCES, 8, collate_fn=collate), logged=logged, world_size=2)[0] == TRUTH


def test_the_trainer_counts_where_nothing_else_does():
    counts, facts = counted([Opaque()] * 6, logged=12)
    assert (counts, facts.source) == ([12] * 6, "the trainer")


@pytest.mark.parametrize(
    "collate",
    [padded, with_boundaries, SHOWN["packed sequence"], NOT_SHOWN["one row"], lambda rows: {"tokens": rows}],
)
def test_tokens_are_counted_without_padding(collate):
    assert tokens_of(collate(SEQUENCES))[:2] == (sum(LENGTHS), False)


def test_only_a_language_models_batch_has_tokens():
    ids, floats = torch.ones(8, 20, dtype=torch.long), torch.ones(8, 20)
    assert tokens_of((ids, ids)).number == tokens_of(ids).number == 160
    for batch in ((ids, floats[:, 0]), (floats, ids), {"tokens": floats}, molecules(SEQUENCES), None, ()):
        assert tokens_of(batch).number == 0
    assert tokens_of({"input_ids": ids[:, 2:5], "attention_mask": torch.eye(8, 20).bool()[:, 2:5]}) == (
        3,
        False,
        24,
    )
    assert tokens_of({"input_ids": ids, "attention_mask": ids.to("meta")}) == (160, True, 0)


def train(loader, output_dir):
    model, ended = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with scaleguard.watch(model, output_dir=output_dir, sinks=[], summary=False) as guard:
        for _ in range(3):
            for _batch in guard.steps(loader):
                model(torch.ones(1)).backward()
                optimizer.step()
                time.sleep(0.02)
                ended.append(time.perf_counter())
    return guard.report, ended[-1] - ended[4]


def test_the_report_has_the_rates_of_a_stopwatch_and_says_where_they_come_from(tmp_path):
    report, seconds = train(DataLoader(SEQUENCES, 8, collate_fn=padded), tmp_path)
    assert report.samples_per_s == pytest.approx((3 * 61 - 40) / seconds, rel=0.05)
    assert report.tokens_per_s / report.samples_per_s == pytest.approx(
        (3 * sum(LENGTHS) - sum(LENGTHS[:40])) / (3 * 61 - 40), rel=1e-4
    )
    assert report.samples_source == "the loader and the batch"


def test_the_report_says_why_the_samples_are_unknown(tmp_path):
    report, _ = train(DataLoader(SEQUENCES[:24], 8, collate_fn=lambda _: torch.zeros(96, 3)), tmp_path)
    assert (report.samples_per_s, report.samples_source, report.tokens_per_s) == (None, None, None)
    assert "a batch is 96 long" in report.unmeasured["samples_per_s"] and not report.work.batch_size


def test_the_tokens_of_a_samples_several_texts_add_up():
    ids, mask = torch.ones(4, 6, dtype=torch.long), torch.eye(4, 6)
    texts = {
        f"{text}_{name}": one for text in "qa" for name, one in (("input_ids", ids), ("attention_mask", mask))
    }
    assert tokens_of(texts) == (8, False, 48)
