"""Jobs that start slowly or hang outside training, and those that only look so."""

import functools
import time
from dataclasses import replace

import torch.distributed as dist

from tests.benchmarks.accuracy.cases import Case
from tests.support.guilty import Guilty
from tests.support.trainers import build

# A hang cannot end a job of the benchmark, so these stand still for a few timeouts and then go on.
HANGS = {"options": {"hang_timeout": 1}}


def before_training(action, culprits, rank, job, output_dir):
    training = build(job, rank, output_dir)
    if culprits is None or rank in culprits:
        action()
    if job.world_size > 1:
        dist.barrier()
    return training.run()


def after_training(action, culprits, rank, job, output_dir):
    trained = build(job, rank, output_dir).run()
    if culprits is None or rank in culprits:
        action()
    dist.barrier()
    time.sleep(0.5)
    return trained


def whole_jobs(draw):
    def case(name, job, when, function, ms, culprits, rule="healthy"):
        train = functools.partial(when, Guilty(function, ms), culprits)
        return Case(
            name, job, rule, culprits or (), train=train, **({"code": function} if rule != "healthy" else {})
        )

    def job(**fields):
        # `scaleguard.watch` does not exist before its loop, and so sees nothing of the time until then.
        return replace(draw.job((2,), **fields), trainer=draw.choice(("lightning", "ignite")))

    yield case(
        "a slow start on all ranks", job(), before_training, "query_database", 11_000, None, "slow-start"
    )
    yield case("a slow start on one rank", job(), before_training, "rebuild_mask", 11_000, (1,), "slow-start")
    yield case("a start of a few seconds", job(), before_training, "query_database", 4000, None)
    yield case("stuck before training", job(**HANGS), before_training, "wait_for_lock", 4000, (1,), "hang")
    yield case("stuck after training", job(**HANGS), after_training, "wait_for_lock", 4000, (0,), "hang")
    yield case("idle after training", job(**HANGS), after_training, "query_database", 4000, None)
    yield case("busy after training", job(**HANGS), after_training, "rebuild_mask", 5000, (0,))
