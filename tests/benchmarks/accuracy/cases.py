"""The jobs. A seed decides each one's trainer, world size, culprit and size of fault."""

import gc
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.support.jobs import Delay, Job, train

TRAINERS = ("lightning", "pytorch_lightning", "ignite", "plain")
PHASES = ("data", "to_device", "forward", "backward", "optimizer", "callbacks", "other")
ANY = object()


@dataclass(frozen=True)
class Case:
    name: str
    job: Job
    rule: str = "healthy"
    ranks: tuple[int, ...] = ()
    phase: object = None
    fixed: Job | None = None  # the job with the first finding's fix applied
    second: tuple[str, tuple[int, ...]] | None = None  # a lesser fault's rule and ranks
    train: Callable = train  # what each rank runs, as in `run_job`
    code: str | None = ANY  # the function that the finding names first, or None where no code is at fault
    work: float = 1  # how many of the job's steps train on as much as one of the fixed job's


class Draw(random.Random):
    def job(self, world_sizes=(2, 3, 4), **fields):
        pace = {"forward_ms": self.choice((15, 25)), "backward_ms": self.choice((30, 40)), "steps": 29}
        return Job(self.choice(TRAINERS), self.choice(world_sizes), **pace | fields)

    def real(self, world_sizes=(2,), **fields):
        return self.job(
            world_sizes, forward_ms=0, backward_ms=0, matmuls=self.choice((25, 35)), steps=45, **fields
        )

    def rank(self, job):
        return (self.randrange(job.world_size),)

    def ms(self):
        return self.choice((20, 30, 45, 70))


def delayed(name, job, delay, rule, ranks=None, second=None):
    ranks = (delay.ranks or ()) if ranks is None else ranks
    return Case(name, replace(job, delays=(*job.delays, delay)), rule, ranks, delay.phase, job, second)


def changed(name, job, change, rule, phase=None, ranks=(), **more):
    return Case(name, replace(job, **change), rule, ranks, phase, **{"fixed": job} | more)


def stragglers(draw):
    for phase in PHASES + PHASES[:4]:
        job = draw.job()
        yield delayed(f"straggler in {phase}", job, Delay(phase, draw.ms(), draw.rank(job)), "straggler")
    for name, fields in (
        ("BatchNorm", {"batch_norm": True}),
        ("a synced loss", {"synced_bytes": 4}),
        ("accumulation", {"accumulate": 4, "steps": 37}),
    ):
        job = draw.job(**fields)
        delay = Delay(draw.choice(("data", "callbacks")), draw.ms(), draw.rank(job))
        yield delayed(f"straggler behind {name}", job, delay, "straggler")
    yield delayed("two slow ranks", draw.job((4,)), Delay("backward", draw.ms(), (2, 3)), "straggler")
    job = draw.real()
    rank = draw.rank(job)
    slower = {"slow_matmuls": {rank[0]: job.matmuls * 2}}
    yield changed("real compute, one rank slower", job, slower, "straggler", "backward", rank, code=None)
    job = draw.real()
    yield delayed(
        "real compute, slow storage on one rank", job, Delay("data", 50, draw.rank(job)), "straggler"
    )


def uneven(draw):
    for phase in ("forward", "backward"):
        yield delayed(f"late in turn, in {phase}", draw.job(), Delay(phase, 45, in_turn=True), "uneven-load")
    job = draw.job((3, 4), forward_ms=70, backward_ms=20, steps=31, lengths="balanced")
    yield changed("uneven lengths", job, {"lengths": "uneven"}, "uneven-load", "forward")
    job = draw.job(garbage=1_500_000)
    pause = Delay("callbacks", in_turn=True, every=2, action=gc.collect)
    yield replace(delayed("garbage collection in turn", job, pause, "gc-pauses"), ranks=ANY)


def networks(draw):
    for rate, size in ((94e6, 1_200_000), (300e6, 3_000_000), (1e9, 5_000_000)):
        job = draw.job((2, 3), gradient_bytes=size, steps=20, rates={})
        # The fix that the cost stands for: no transfer left.
        fixed = replace(job, gradient_bytes=0)
        yield changed(
            f"{rate / 1e6:.0f} Mbit/s", job, {"rates": rate}, "communication-bound", "comm", fixed=fixed
        )
    job = draw.job((2,), rates=94e6, gradient_bytes=600_000, accumulate=4, steps=33)
    yield changed("accumulation without no_sync", job, {"no_sync": False}, "redundant-sync", "comm")
    job = draw.job((2, 3), rates=94e6)
    yield changed("a large synced metric", job, {"synced_bytes": 400_000}, "extra-collectives", "comm")
    job = draw.job((2,), rates=94e6)
    yield changed("large buffers", job, {"buffer_bytes": 600_000}, "extra-collectives", "comm")


def loaders(draw):
    job = draw.job((1, 2), worker_batch_ms=draw.ms(), workers=2)
    yield changed("no workers", job, {"workers": 0}, "input-bound", "data")
    job = draw.job((1, 2), workers=2)
    yield changed("slow storage", job, {"worker_batch_ms": 220}, "input-bound", "data")
    job = draw.job((1,), workers=1, busy_workers=True)
    yield changed("one busy worker", job, {"worker_batch_ms": 110}, "input-bound", "data")
    job = draw.job((1, 2), workers=2, persistent=True, worker_start_ms=250, steps=7, epochs=5)
    yield changed("workers restart", job, {"persistent": False}, "worker-restart", "data")
    for data in ("whole", "shuffled", "stream"):
        job = draw.job(steps=16)
        yield changed(f"unsharded: {data}", job, {"data": data}, "unsharded-data", work=job.world_size)
    job = draw.job((1, 2), workers=2, data="sharded stream", steps=20)
    yield changed("a stream in each worker", job, {"data": "rank-sharded stream"}, "unsharded-data", work=2)


def asides(draw):
    yield delayed(
        "a slow callback on all ranks", draw.job((1, 2, 3)), Delay("callbacks", 30), "slow-callback"
    )
    for phase in ("callbacks", "checkpoint", "validation"):
        job = draw.job(steps=36)
        yield delayed(
            f"{phase} now and then on rank 0", job, Delay(phase, 240, (0,), every=8), "slow-callback"
        )
    yield delayed("slower from halfway", draw.job(steps=45), Delay("forward", 50, start=25), "slowdown")
    yield changed("two ranks on one core", draw.real(), {"cores": (0,)}, "cpu-oversubscribed")


def setups(draw):
    for rule, change in (
        ("data-parallel-single-device", {"wrapper": "data-parallel"}),
        ("no-gradient-sync", {"wrapper": "none"}),
        ("no-gradient-sync", {"wrapper": "bypassed"}),
        ("unused-parameter-search", {"find_unused": True}),
        ("debug-mode", {"anomaly": True}),
        ("launch-mismatch", {"world_size": 1, "trainer": "ignite", "env": {"SLURM_NTASKS": "4"}}),
    ):
        yield changed(
            ", ".join(f"{k}={v}" for k, v in change.items())[:40],
            draw.job(steps=14),
            change,
            rule,
            fixed=None,
        )


def pairs(draw):
    job = draw.job((3, 4), delays=(Delay("data", 25),))
    delay = Delay("backward", 70, draw.rank(job))
    yield delayed("straggler and slow input", job, delay, "straggler", second=("input-bound", ()))
    job = draw.job((2,), rates=94e6, gradient_bytes=400_000)
    delay = Delay("forward", 80, draw.rank(job))
    yield delayed("straggler and slow link", job, delay, "straggler", second=("communication-bound", ()))
    job = draw.job((2,), rates=94e6, steps=20, delays=(Delay("backward", 45, (1,)),))
    heavy, second = {"gradient_bytes": 1_500_000}, ("straggler", (1,))
    yield changed("slow link and straggler", job, heavy, "communication-bound", "comm", second=second)
    job = draw.job(delays=(Delay("data", 25),))
    second = ("input-bound", ())
    yield delayed("slow callback and slow input", job, Delay("callbacks", 60), "slow-callback", second=second)
    job = draw.job((3, 4), delays=(Delay("data", 30, (0,)),))
    yield delayed("two stragglers", job, Delay("backward", 90, (2,)), "straggler", second=("straggler", (0,)))


def healthy(draw):
    for size in (1, 2, 3, 4):
        yield Case("plain", draw.job((size,)))
    for size in (1, 2, 2):
        yield Case("real compute", draw.real((size,)))
    for name, fields in (
        ("proper accumulation", {"accumulate": 4, "steps": 36}),
        ("a sharded stream", {"data": "sharded stream", "workers": 2, "steps": 30}),
        ("one slow first step", {"delays": (Delay("forward", 1500, (1,), stop=1),)}),
        ("one hiccup", {"delays": (Delay("backward", 400, (1,), start=15, stop=16),)}),
        ("BatchNorm", {"batch_norm": True}),
        ("a synced loss", {"synced_bytes": 4}),
        ("validation on all ranks", {"delays": (Delay("validation", 200, every=8),)}),
        ("constant inputs", {"data": "constant"}),
        ("lengths that vary alike", {"lengths": "balanced"}),
        ("a search that finds unused parameters", {"find_unused": True, "unused": True}),
        (
            "persistent workers",
            {"workers": 2, "persistent": True, "worker_start_ms": 250, "steps": 8, "epochs": 4},
        ),
        ("a fast link", {"rates": 1e9, "gradient_bytes": 100_000}),
    ):
        yield Case(name, draw.job((2, 3), **fields))


def small_losses(draw):
    """A few milliseconds in a short step."""
    for ms, phase in ((2.3, "forward"), (2.0, "data")):
        job = draw.job((2,), forward_ms=3, backward_ms=4, steps=400)
        yield delayed(f"{ms} ms in a short step", job, Delay(phase, ms, draw.rank(job)), "straggler")


def all_cases(seed):
    from tests.benchmarks.accuracy import code, links, wasted, whole

    draw = Draw(seed)
    kinds = (stragglers, uneven, networks, loaders, asides, setups, pairs, healthy)
    kinds += (
        links.slow_links,
        wasted.leaks,
        wasted.wasted_work,
        code.guilty_functions,
        code.slow_machines,
        whole.whole_jobs,
        small_losses,
    )
    return [case for kind in kinds for case in kind(draw)]
