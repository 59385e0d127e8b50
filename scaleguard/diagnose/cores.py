"""Works out which ranks share which cores, and what waiting for a core costs them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..analyse.device_use import device_use
from ..analyse.rounds import lower_quartile
from ..analyse.run import Run
from ..records import wording
from ..records.phases import DATA, OWN
from ..records.steps import Array
from .evidence import mask

# Counters of CPU time are too coarse before this long.
MIN_OBSERVED_S = 0.3
# The ranks themselves must use this share of the cores. Below it, the threads exist but mostly sleep.
SATURATED = 0.7
# Loader workers that wait for a core this share of the time that they want one are starved.
STARVED = 0.3


@dataclass(frozen=True)
class Pool:
    """Ranks that compete for the same cores."""

    ranks: list[int]
    cores: float
    limit: str
    threads: int
    workers: float  # how many are running or ready to, on average
    used: float  # cores

    @property
    def is_crowded(self) -> bool:
        """Whether the job by itself wants more cores than the pool has."""
        return self.threads + self.workers > self.cores + 0.25 and self.used >= SATURATED * self.cores


def is_queueing(run: Run) -> bool:
    return any(c.run_queue_s or c.throttled_s or c.worker_queue_s for c in run.meta.counters.values())


def queue_share(run: Run) -> Array:
    """By rank, the share of time that the training thread waits for a core, as far as no GPU hides that."""
    share = run.run_queue_share.copy()
    for rank, counters in run.meta.counters.items():
        if counters.seconds and not counters.run_queue_s:  # This kernel keeps no scheduler statistics.
            share[rank] = min(counters.throttled_s / counters.seconds, 1)
    return np.clip(use.idle_share, 0, share) if (use := device_use(run)) else share


def queueing(run: Run, ranks: Sequence[int]) -> dict[int, Array]:
    """The time that `ranks` and their loader workers lose by waiting for a core, by phase."""
    rounds, steps = run.rounds, run.rounds.steps[:, None]
    own_ms = np.maximum(rounds.per_step(rounds.own), 1e-9)
    queued_ms = np.minimum(queue_share(run) * mask(run, ranks) * rounds.step_ms, own_ms)
    # A rank also queues when it wakes from a wait. So queueing is a loss only as far as it makes a rank later
    # than the rank that queues least.
    calmest = int(queued_ms.argmin())
    queued_ms = np.minimum(queued_ms, queued_ms[calmest] + np.maximum(own_ms - own_ms[calmest], 0))
    cpu_ms = run.column("cpu_ms") if run.facts().device.kind == "cpu" else None
    work_ms = np.maximum(own_ms - queued_ms if cpu_ms is None else cpu_ms, 1e-9)
    # Queueing for work that only one rank has would end with that work, so it is not counted here.
    queued_ms *= np.minimum(lower_quartile(work_ms) / work_ms, 1)
    # The kernel gives only totals. Ranks take turns on a core, so the total is assigned first to the rounds
    # in which the rank was late.
    steady_ms = rounds.stages.each(lambda ms: ms - ms.min(), (own_ms - queued_ms)[None])[0]
    late = np.clip(rounds.over_peers - steady_ms * steps, 0, 2 * queued_ms * steps)
    late *= np.minimum(queued_ms / np.maximum(rounds.per_step(late), 1e-9), 1)
    lost = late + (queued_ms - rounds.per_step(late)) * rounds.own / own_ms
    common = rounds.phases.min(axis=1, keepdims=True)
    lost /= np.maximum(common[..., OWN].sum(axis=2), 1e-9)
    ms = {phase: np.minimum(lost * common[..., phase], rounds.phases[..., phase]) for phase in OWN}
    # Workers with a core of their own would be quicker by their share of waiting, for all of the step.
    starved = np.array([starvation(run, rank) for rank in range(run.world_size)]) * mask(run, ranks)
    sooner = starved * (starved >= STARVED) * rounds.step_ms / np.maximum(rounds.means[:, DATA], 1e-9)
    ms[DATA] = np.maximum(ms[DATA], rounds.phases[..., DATA] * np.minimum(sooner, 1))
    return ms


def starvation(run: Run, rank: int) -> float:
    """The share of their time that the rank's loader workers wait for a core.

    Workers that mostly wait for storage gain little from a core, however long they queue for their few turns.
    """
    counters = run.counters(rank)
    alive_s = counters.seconds * (run.facts(rank).loader.workers or 0)
    return counters.worker_queue_s / max(counters.worker_queue_s + counters.worker_cpu_s, alive_s, 1e-9)


def pools(run: Run) -> Iterator[Pool]:
    sharing: dict[tuple[str, str, str], list[int]] = {}
    for rank, facts in sorted(run.meta.ranks.items()):
        machine, counters = facts.machine, run.counters(rank)
        if counters.seconds < MIN_OBSERVED_S or not machine.cores:
            continue
        place = machine.kernel_id or facts.host
        whole = wording.core_count(machine.cores) >= machine.host_cores
        sharing.setdefault(
            (place, "all the host has" if whole else "CPU affinity", machine.cores), []
        ).append(rank)
        if machine.quota_cores:
            sharing.setdefault((place, "cgroup quota", machine.cgroup), []).append(rank)
        if counters.worker_cores and counters.worker_cores != machine.cores:
            sharing.setdefault((place, "the workers' own affinity", counters.worker_cores), []).append(rank)
    for (_, limit, cores), ranks in sharing.items():
        only_workers = limit.startswith("the workers")
        members = [(run.facts(rank), run.counters(rank)) for rank in ranks]
        yield Pool(
            ranks=ranks,
            cores=(members[0][0].machine.quota_cores or 0)
            if limit == "cgroup quota"
            else wording.core_count(cores),
            limit=limit,
            # A rank on a GPU keeps one thread busy, whatever the size of its thread pool.
            threads=0
            if only_workers
            else sum(f.machine.threads if f.device.kind == "cpu" else 1 for f, _ in members),
            workers=sum((c.worker_cpu_s + c.worker_queue_s) / c.seconds for _, c in members),
            used=sum((c.worker_cpu_s + c.cpu_s * (not only_workers)) / c.seconds for _, c in members),
        )
