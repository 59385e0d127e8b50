"""Leaks and wasted or wrong work, and their look-alikes."""

from dataclasses import replace

from tests.benchmarks.accuracy.cases import TRAINERS, Case
from tests.support.wasted import WorkJob, train

DROPPING = (
    "too many shards",
    "a seed for each rank",
    "another data set's sampler",
    "a subset split again",
    "a slice split again",
    "own files split again",
    "own shards with gaps",
)


def work_job(draw, **fields):
    return WorkJob(draw.choice(TRAINERS), draw.choice((2, 3)), **{"backward_ms": 55} | fields)


def leaks(draw):
    for memory in ("leak", "worker leak", "cache", "shared pages"):
        workers = {"workers": 1, "persistent": True} if memory in ("worker leak", "shared pages") else {}
        job = work_job(draw, steps=30, backward_ms=70, **workers)
        [rank] = draw.rank(job)
        expected = ("memory-growth", (rank,)) if "leak" in memory else ()
        yield Case(f"memory: {memory}", replace(job, memory=(*[None] * rank, memory)), *expected, train=train)


def wasted_work(draw):
    for rule, field, values in (
        ("diverged-weights", "weights", ("unfrozen late", "outside the wrapper")),
        ("dropped-data", "loader", DROPPING),
        ("repeated-order", "loader", ("no set_epoch", "reseeded", "a reseeded stream")),
    ):
        for value in values:
            yield Case(f"{field}: {value}", work_job(draw, **{field: value}), rule, train=train)
    for validation in ("whole", "whole and shuffled", "a whole stream"):
        job = work_job(draw, steps=4, epochs=10, validation=validation, validation_ms=30)
        fixed = replace(job, validation="sharded")
        yield Case(
            f"validation: {validation}", job, "repeated-validation", (), "validation", fixed, train=train
        )
    job = work_job(draw, loader="prepares all", sample_ms=3)
    yield Case("loader: prepares all", job, "input-bound", (), "data", train=train)
    for fields in (
        {"loader": "drop_last", "validation": "sharded", "weights": "frozen"},
        {"loader": "unshuffled", "validation": "own subset", "weights": "experts"},
        {"loader": "own shards", "data": "limited", "validation": "limited", "steps": 16},
        {"loader": "a training split", "weights": "thawed"},
        {"loader": "own shards of a split", "weights": "reduced by hand"},
        {"loader": "own draws", "weights": "a master copy"},
        {"loader": "weighted"},
        {"loader": "a fresh stream", "validation": "skips the others' batches"},
    ):
        yield Case(
            f"sound: {', '.join(map(str, fields.values()))}"[:42], work_job(draw, **fields), train=train
        )
