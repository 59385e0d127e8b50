"""Wasted and wrong work, and leaks, on real processes. Each job tries a loader, a validation and weights."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import scaleguard
from tests.support import wasted
from tests.support.jobs import EVERY_LOOP, run_job
from tests.support.ranks import run_ranks
from tests.support.tiny import Net
from tests.support.wasted import LEAK_BYTES, WorkJob, train, train_each

every_loop = pytest.mark.parametrize("trainer", EVERY_LOOP)
RULES = {
    "diverged-weights",
    "stale-weights",
    "dropped-data",
    "repeated-order",
    "repeated-validation",
    "unsharded-data",
}
# Every priced finding shows, however busy the machine is.
QUICK = {"steps": 4, "backward_ms": 0, "validation_ms": 3, "options": {"thresholds": {"info": 0.001}}}


def findings_of(jobs, tmp_path):
    """For each job: its findings by rule, and whether the ranks ended with the same weights."""
    first, second = run_ranks(train_each, 2, jobs, tmp_path)
    assert not any(note for one in first for note in one.report.notes if "failed" in note)
    return [
        ({finding.rule: finding for finding in one.report.findings}, one.weights == other.weights)
        for one, other in zip(first, second, strict=True)
    ]


@every_loop
def test_each_mistake_is_named(trainer, tmp_path):
    jobs = [
        WorkJob(trainer, loader="no set_epoch", validation="whole", weights="unfrozen late", **QUICK),
        WorkJob(
            trainer,
            loader="reseeded",
            validation="whole and shuffled",
            weights="outside the wrapper",
            **QUICK,
        ),
        WorkJob(trainer, loader="a reseeded stream", validation="a whole stream", data="unmarked", **QUICK),
        WorkJob(trainer, loader="too many shards", **QUICK | {"epochs": 1}),
        WorkJob(trainer, loader="own shards with gaps", **QUICK),
        WorkJob(trainer, loader="a subset split again", **QUICK | {"epochs": 1}),
        WorkJob(trainer, loader="own files split again", **QUICK | {"epochs": 1}),
        WorkJob(trainer, loader="an own sampler with too many parts", **QUICK),
        WorkJob(trainer, loader="an own sampler with one seed", **QUICK),
        WorkJob(trainer, loader="no set_epoch", workers=1, **QUICK | {"epochs": 2, "steps": 6}),
    ]
    found, same_weights = zip(*findings_of(jobs, tmp_path), strict=True)
    repeats = {"repeated-order", "repeated-validation"}
    assert [RULES & set(findings) for findings in found] == [
        *[repeats | {"diverged-weights"}] * 2,
        repeats,
        *[{"dropped-data"}] * 5,
        *[{"repeated-order"}] * 2,
    ]
    unfrozen, outside = (findings["diverged-weights"] for findings in found[:2])
    names = [name.removeprefix("network.") for name in unfrozen.evidence["parameters"]]
    assert (names, unfrozen.since_step, same_weights[0]) == (["body.weight", "body.bias"], 5, False)
    assert outside.evidence["parameters"] == ["a parameter of shape [3]"]
    assert found[0]["repeated-validation"].evidence["batches"] == 8
    dropped = [findings["dropped-data"].evidence for findings in found[3:8]]
    assert [(one["cause"], one["seen_share"]) for one in dropped] == [
        ("shards", 0.5),
        ("indices", 0.5),
        ("split-twice", 0.5),
        ("split-twice", 0.5),
        ("indices", 0.5),
    ]
    assert {one["repeated-order"].severity for one in found if "repeated-order" in one} == {"warning"}


@every_loop
def test_their_look_alikes_stay_quiet(trainer, tmp_path):
    jobs = [
        WorkJob(trainer, loader="drop_last", validation="sharded", weights="frozen", **QUICK),
        WorkJob(trainer, loader="unshuffled", validation="own subset", weights="experts", **QUICK),
        WorkJob(
            trainer, loader="own shards", data="limited", validation="limited", weights="thawed", **QUICK
        ),
        WorkJob(trainer, loader="own shards of a split", weights="reduced by hand", **QUICK),
        WorkJob(trainer, loader="an own sampler", **QUICK),
        WorkJob(trainer, loader="own draws", weights="a master copy", **QUICK),
        WorkJob(
            trainer,
            loader="a fresh stream",
            validation="skips the others' batches",
            **QUICK | {"validation_ms": 20},
        ),
    ]
    assert [RULES & set(findings) for findings, _ in findings_of(jobs, tmp_path)] == [set()] * len(jobs)


def test_lightnings_own_sampler_splits_a_shard_again_and_a_whole_set_once(tmp_path):
    fields = QUICK | {"data": "split by the trainer", "validation": "whole", "steps": 6, "epochs": 2}
    jobs = [WorkJob("lightning", loader=loader, **fields) for loader in ("own shards", "weighted")]
    (twice, _), (once, _) = findings_of(jobs, tmp_path)
    assert RULES & set(twice) == {"dropped-data"} and not RULES & set(once)
    assert "use_distributed_sampler=False" in twice["dropped-data"].fix


def test_a_slow_stream_of_the_users_gets_the_question_of_when_it_takes_its_share(tmp_path):
    job = WorkJob("plain", loader="prepares all", steps=14, epochs=3, sample_ms=1.5, backward_ms=5)
    [(findings, _)] = findings_of([job], tmp_path)
    assert "takes its rank's share before it prepares it" in findings["input-bound"].fix
    # Nothing says whether this stream is meant to shuffle.
    assert findings["repeated-order"].severity == "info"


def test_tensors_that_differ_by_rank_may_be_random_and_so_are_information(tmp_path):
    [(findings, _)] = findings_of([WorkJob("plain", loader="random rows for each rank", **QUICK)], tmp_path)
    assert findings["dropped-data"].severity == "info"


def in_odd_loops(rank, folder):
    from accelerate import Accelerator
    from accelerate.utils import DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    job, rows, reports = WorkJob(steps=12, sample_ms=1), wasted.Rows(192), {}
    model = torch.nn.parallel.DistributedDataParallel(Net())

    def fit(name, batches, epochs=1, before_epoch=lambda epoch: None, after_epoch=lambda: None):
        with scaleguard.watch(model, output_dir=folder / name, sinks=[]) as guard:
            for epoch in range(epochs):
                before_epoch(epoch)
                for batch in guard.steps(batches):
                    model(batch[0]).mean().backward()
                after_epoch()
        reports[name] = guard.report

    class Slow(wasted.Rows):
        def __getitem__(self, index):
            return wasted.Stream.prepare(stream, self.rows[index])

    stream, sampled = wasted.Stream(job, rank), DataLoader(rows, 8, sampler=DistributedSampler(rows))
    fit("prepared", accelerator.prepare(DataLoader(rows, 8, shuffle=True)), epochs=2)
    fit("twice", accelerator.prepare(sampled))
    fit("stream", accelerator.prepare(DataLoader(stream, 8)))
    fit("stream twice", accelerator.prepare(DataLoader(wasted.PreparesItsOwn(job, rank), 8)))
    fit("stream that logs", accelerator.prepare(DataLoader(wasted.LogsOnRankZero(job, rank), 8)))
    torch.manual_seed(rank)
    fit("stream that augments", accelerator.prepare(DataLoader(wasted.Augments(job, rank), 8)))
    fit("stream with its own noise", accelerator.prepare(DataLoader(wasted.AugmentsByItself(job, rank), 8)))
    fit("evaluates", sampled, 2, sampled.sampler.set_epoch, lambda: list(sampled))
    passes = itertools.chain.from_iterable(itertools.repeat(sampled))
    fit("cycles", itertools.islice(passes, 30))
    fit("skips", itertools.islice(DataLoader(Slow(192), 8), rank, None, 2))
    return reports


def test_accelerates_loaders_and_loops_that_cycle_skip_or_evaluate(tmp_path):
    reports = run_ranks(in_odd_loops, 2, tmp_path)[0]
    found = {name: {one.rule: one for one in report.findings} for name, report in reports.items()}
    assert {name: RULES & set(findings) for name, findings in found.items() if RULES & set(findings)} == {
        "twice": {"dropped-data"},
        "stream twice": {"dropped-data"},
        "cycles": {"repeated-order"},
    }
    assert "IterableDatasetShard then keeps only 1 in 2" in found["stream"]["input-bound"].message
    assert "the loop then keeps only 1 in 2" in found["skips"]["input-bound"].message


@pytest.mark.parametrize(
    ("trainer", "memory", "grows"),
    [
        ("lightning", ("cache", "leak"), "process"),
        ("ignite", ("shared pages", "leak"), "process"),
        ("plain", ("shared pages", "worker leak"), "workers"),
    ],
)
def test_a_leak_is_named_and_a_cache_or_shared_pages_beside_it_are_not(trainer, memory, grows, tmp_path):
    workers = {"workers": 1, "persistent": True} if "shared pages" in memory else {}
    job = WorkJob(trainer, steps=30, backward_ms=30, memory=memory, **workers)
    [finding] = [one for one in run_job(job, tmp_path, train).report.findings if one.rule == "memory-growth"]
    assert (finding.severity, finding.ranks, finding.evidence["grows"]) == ("warning", [1], grows)
    assert finding.evidence["bytes_per_step"] == pytest.approx(LEAK_BYTES, rel=0.15)
    assert 0 < finding.evidence["seconds_left"] < 24 * 3600
