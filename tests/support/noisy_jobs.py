"""Simulated jobs on machines with heavy-tailed and drifting noise, and steady faults of a known cost."""

import copy
from dataclasses import dataclass

import numpy as np

from scaleguard.records.phases import COMPUTE, OWN, PHASES
from tests.support.jobs import WARMUP_STEPS
from tests.support.simulated import Job

# Each phase's share of a step.
SHARES = {"data": 0.01, "to_device": 0.005, "forward": 0.29, "backward": 0.59, "optimizer": 0.07}
SHARES |= {"callbacks": 0.005, "other": 0.01}
# In a sound job, jitter makes ranks wait for up to this share of the time. Much more would be a real loss.
MOST_JITTER = 0.05
# By a fault's name: its rule, and the phases that it may be planted in.
FAULTS = {
    "a late rank": (
        "straggler",
        ("data", "to_device", "forward", "backward", "optimizer", "callbacks", "other"),
    ),
    "a slow machine": ("straggler", ("backward",)),
    "a slow loader": ("input-bound", ("data",)),
    "a slow callback": ("slow-callback", ("callbacks",)),
    "a slow network": ("communication-bound", ("comm",)),
}


def _wandering(random, steps, columns, memory_steps):
    """Noise with a deviation of 1, which forgets its past over `memory_steps`."""
    values, kept = random.standard_normal((steps, columns)), 1 - 1 / memory_steps
    for step in range(1, steps):
        values[step] = kept * values[step - 1] + np.sqrt(1 - kept**2) * values[step]
    return values


def noisy_job(seed, steps=1000, most_ranks=512):
    """A sound job of 2 to `most_ranks` ranks, with steps of 5 ms to 5 s.

    Each rank jitters with heavy tails and drifts by itself, all ranks drift together by up to a tenth, and
    about one step in 200 has a stall of half a step to 20 steps, on one rank or on all.
    """
    random = np.random.default_rng([seed, 3])
    ranks = round(2 * (most_ranks / 2) ** random.uniform() ** 1.5)
    step_ms = 5 * 1000 ** random.uniform()
    phases_ms = {phase: share * step_ms for phase, share in SHARES.items()}
    job = Job(ranks, steps, phases_ms=phases_ms, comm_ms=0.02 * step_ms, noise=0, seed=seed)
    shape = (steps, ranks, len(COMPUTE))
    jitter = random.standard_t(3, shape) if random.random() < 0.5 else random.pareto(3, shape)
    jitter += random.uniform(0, 0.5) * _wandering(random, steps, ranks, random.uniform(3, 30))[..., None]
    added_ms = (jitter * job.own_ms[..., COMPUTE]).sum(axis=2)
    scale = (
        random.uniform(0.2, 1) * MOST_JITTER * step_ms / (added_ms.max(axis=1) - added_ms.mean(axis=1)).mean()
    )
    job.own_ms[..., COMPUTE] *= np.maximum(1 + scale * jitter, 0.3)
    job.comm_ms *= np.exp(0.1 * random.standard_t(5, steps))
    drift = 1 + random.uniform(0, 0.1) * np.tanh(_wandering(random, steps, 1, random.uniform(10, 300)))
    job.own_ms *= drift[..., None]
    for step in np.flatnonzero(random.random(steps) < 1 / 200):
        stalled = [random.integers(ranks)] if random.random() < 0.7 else slice(None)
        phase = PHASES[random.choice([phase for phase in OWN if PHASES[phase] in SHARES])]
        job.add(phase, min(0.5 + random.pareto(1.5) / 2, 20) * step_ms, stalled, [step])
    return job


@dataclass(frozen=True)
class Planted:
    job: Job
    name: str
    rule: str
    ranks: list[int]
    phase: str
    cost: float  # what the fix wins, by the clocks of the same job with the same noise


def wall_ms(job):
    """The time from the reduction that ends warm-up to the last one, computed without any of ScaleGuard."""
    after = [PHASES.index(phase) for phase in ("optimizer", "other", "callbacks")]
    tail = job.own_ms[..., after].sum(axis=2)
    arrival = (job.own_ms.sum(axis=2) - tail)[1:] + tail[:-1]
    return float((arrival.max(axis=1) + job.comm_ms[1:])[WARMUP_STEPS - 1 :].sum())


def with_a_steady_fault(seed, cost, steps=1000, most_ranks=512):
    """`noisy_job` with a fault whose fix wins `cost`. The fix for a whole phase takes all of its time."""
    job, random = noisy_job(seed, steps, most_ranks), np.random.default_rng([seed, 4])
    name = str(random.choice([*FAULTS, "a late rank"]))
    rule, phases = FAULTS[name]
    phase, rank = str(random.choice(phases)), int(random.integers(job.world_size))
    fixed, usual_ms = copy.deepcopy(job), float(job.own_ms.sum(axis=2).mean())
    own, comm = np.zeros_like(job.own_ms), np.zeros(steps)
    if name == "a slow machine":
        own[:, rank, COMPUTE] = job.own_ms[:, rank, COMPUTE]
    elif name == "a late rank":
        own[:, rank, PHASES.index(phase)] = usual_ms
    elif phase == "comm":
        comm, fixed.comm_ms[:] = usual_ms * job.comm_ms / job.comm_ms.mean(), 0
    else:
        own[..., PHASES.index(phase)] = usual_ms * np.exp(0.1 * random.standard_t(5, (steps, 1)))
        fixed.own_ms[..., PHASES.index(phase)] = 0
    trial, fixed_ms, size = copy.copy(job), wall_ms(fixed), cost
    for _ in range(6):
        trial.own_ms, trial.comm_ms = job.own_ms + size * own, job.comm_ms + size * comm
        size += (fixed_ms / (1 - cost) - wall_ms(trial)) / usual_ms / steps
    job.comm_ms += size * comm
    for index in np.flatnonzero(own.any(axis=(0, 1))):
        job.add(PHASES[index], size * own[..., index], name="Plot" * (PHASES[index] == "callbacks"))
    return Planted(job, name, rule, [rank] * (rule == "straggler"), phase, 1 - fixed_ms / wall_ms(job))
