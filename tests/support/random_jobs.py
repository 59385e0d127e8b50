"""Random simulated jobs whose truth is known: noisy healthy ones, and the same with faults planted."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from scaleguard.records.phases import OWN, PHASES
from scaleguard.records.steps import Flag, Purpose, Shape
from tests.support.simulated import Job

WORLD_SIZES = (1, 2, 2, 2, 3, 4, 4, 8, 16, 64)


@dataclass(frozen=True)
class Truth:
    rules: tuple[str, ...]  # any of these is right
    ranks: list[int]
    phase: str | None


def healthy_job(seed: int, world_size: int | None = None) -> Job:
    """A sound job on machines that jitter, drift and stall now and then."""
    random = np.random.default_rng([seed, 1])
    world_size = world_size or int(random.choice(WORLD_SIZES))
    step_ms = float(random.choice([20, 50, 200, 1000]))
    steps = int(random.choice([30, 60, 150] if world_size > 64 else [30, 60, 150, 400]))
    accumulate = int(random.choice([1, 1, 1, 2, 4]))
    job = Job(
        world_size,
        steps * (2 if accumulate == 4 else 1),
        ranks_per_host=int(random.choice([1, 2, 8])),
        phases_ms={"forward": 0.3 * step_ms, "backward": 0.6 * step_ms, "optimizer": 0.08 * step_ms},
        comm_ms=random.uniform(0, 0.03) * step_ms,
        accumulate=accumulate,
        epoch_steps=int(random.choice([8, 12])),
        noise=random.uniform(0, 0.05 if world_size <= 8 else 0.015),
        seed=seed,
    )
    job.own_ms *= random.uniform(0.99, 1.01, (world_size, 1))
    job.own_ms *= (
        1 + 0.08 * np.sin(np.arange(job.steps) / random.uniform(3, 60) + random.uniform(0, 6))[:, None, None]
    )
    job.add("forward", random.uniform(1, 50) * step_ms, steps=[0])
    for step in random.integers(job.steps, size=1 + job.steps // 100):
        stalled = [random.integers(world_size)] if random.random() < 0.7 else slice(None)
        job.add(PHASES[random.choice(OWN[:5])], random.uniform(0, 2) * step_ms, stalled, [step])
    if random.random() < 0.3:
        job.add("validation", 5 * step_ms * random.lognormal(0, 0.02, world_size), steps=slice(11, None, 12))
    if world_size > 1 and random.random() < 0.5:
        job.collective("SIGTERM flag", 0.1, purpose=Purpose.TRAINER, shape=Shape.ROOTED)
    if world_size > 1 and random.random() < 0.3:
        job.collective("DDP buffers", 0.1, "to_device", shape=Shape.ROOTED)
    return job


def _some_ranks(job: Job, random: np.random.Generator) -> list[int]:
    count = 1 if job.world_size < 4 or random.random() < 0.6 else max(2, job.world_size // 8)
    first = int(random.integers(job.world_size - count + 1))
    return list(range(first, first + count))


def _straggler(job: Job, ms: float, random: np.random.Generator) -> Truth:
    phase = str(
        random.choice(["data", "to_device", "forward", "backward", "optimizer", "callbacks", "other"])
    )
    ranks = _some_ranks(job, random)
    job.add(phase, ms * random.lognormal(0, 0.1, (job.steps, 1)), ranks, name="Plot" * (phase == "callbacks"))
    return Truth(("straggler",), ranks, phase)


def _intermittent_straggler(job: Job, ms: float, random: np.random.Generator) -> Truth:
    phase, every = str(random.choice(["data", "forward", "backward"])), int(random.choice([2, 3]))
    ranks = _some_ranks(job, random)
    job.add(phase, ms * every, ranks, slice(1, None, every))
    return Truth(("straggler",), ranks, phase)


def _late_straggler(job: Job, ms: float, random: np.random.Generator) -> Truth:
    phase, ranks = str(random.choice(["data", "forward", "backward"])), _some_ranks(job, random)
    job.add(phase, 2 * ms, ranks, slice(round(job.steps * random.uniform(0.3, 0.7)), None))
    return Truth(("straggler", "slowdown"), ranks, phase)


def _rare_work_on_rank_0(job: Job, ms: float, random: np.random.Generator) -> Truth:
    phase = str(random.choice(["callbacks", "checkpoint"]))
    job.add(phase, 7 * ms, [0], slice(6, None, 7), name="Logger" * (phase == "callbacks"))
    return Truth(("slow-callback", "straggler"), [0] * (job.world_size > 1), phase)


def _slow_callback_everywhere(job: Job, ms: float, random: np.random.Generator) -> Truth:
    job.add("callbacks", ms, name="Histogram")
    return Truth(("slow-callback",), [], "callbacks")


def _slow_input(job: Job, ms: float, random: np.random.Generator) -> Truth:
    job.add("data", ms * random.lognormal(0, random.uniform(0, 0.2), job.samples.shape))
    return Truth(("input-bound",), [], "data")


def _worker_restart(job: Job, ms: float, random: np.random.Generator) -> Truth:
    starts = np.flatnonzero(job.flags[:, 0] & Flag.EPOCH_START)
    job.add("data", ms * starts[1] * random.lognormal(0, 0.1, (len(starts), job.world_size)), steps=starts)
    job.facts(loader={"workers": 2})
    return Truth(("worker-restart",), [], "data")


def _slow_link(job: Job, ms: float, random: np.random.Generator) -> Truth:
    job.comm_ms += ms / np.mean(job.flags[:, 0] & Flag.REDUCED > 0)
    return Truth(("communication-bound",), [], "comm")


def _synced_log(job: Job, ms: float, random: np.random.Generator) -> Truth:
    job.collective("self.log(sync_dist=True)", ms, "forward")
    return Truth(("extra-collectives",), [], "comm")


def _taking_turns(job: Job, ms: float, random: np.random.Generator) -> Truth:
    late = np.arange(job.world_size) == random.integers(job.world_size, size=(job.steps, 1))
    job.add("forward", 2 * ms * late)
    return Truth(("uneven-load",), [], "forward")


def _garbage(job: Job, ms: float, random: np.random.Generator) -> Truth:
    turns = (np.arange(job.steps)[:, None] - 4 * np.arange(job.world_size)) % (4 * job.world_size) == 0
    job.collect_garbage(4 * ms * turns)
    return Truth(("gc-pauses",), [], "forward")


Fault = Callable[[Job, float, np.random.Generator], Truth]
ANY_SIZE: list[Fault] = [
    _rare_work_on_rank_0,
    _slow_callback_everywhere,
    _slow_input,
    _worker_restart,
    _garbage,
]
SEVERAL_RANKS: list[Fault] = [
    _straggler,
    _straggler,
    _intermittent_straggler,
    _late_straggler,
    _slow_link,
    _synced_log,
    _taking_turns,
]


def faulty_job(seed: int, world_size: int | None = None, faults: int = 1) -> tuple[Job, list[Truth]]:
    """`healthy_job(seed)` with faults of different phases added. Fewer `faults` leave out the last ones."""
    job, truths = healthy_job(seed, world_size), []
    choices = ANY_SIZE + SEVERAL_RANKS * (job.world_size > 1)
    random = np.random.default_rng([seed, 2])
    step_ms = float(job.own_ms[1:].sum(axis=2).mean())
    while len(truths) < faults:
        fault, ms, draw = (
            choices[random.integers(len(choices))],
            random.uniform(0.5, 1.5),
            random.integers(2**31),
        )
        if (
            truths
            and fault(healthy_job(seed, world_size), 0, np.random.default_rng(draw)).phase == truths[0].phase
        ):
            continue
        truths.append(fault(job, ms * step_ms, np.random.default_rng(draw)))
    return job, truths
