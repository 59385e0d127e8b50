"""Which ranks share which cores, and what their waiting for one costs. Two rules build on this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..analyse.device_use import device_use
from ..analyse.rounds import excess
from ..analyse.run import Run
from ..records import wording
from ..records.phases import COMM, DATA, OWN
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


@dataclass(frozen=True)
class Queueing:
    """What some ranks lose by waiting for a core."""

    share: Array  # by rank: of the training thread's time, as far as no GPU hides it
    data_cost: float  # of starved loader workers
    removed: Array  # [round, rank, phase]


def is_queueing(run: Run) -> bool:
    return any(c.run_queue_s or c.throttled_s or c.worker_queue_s for c in run.meta.counters.values())


def queueing(run: Run, ranks: Sequence[int]) -> Queueing:
    rounds, chosen, share = run.rounds, mask(run, ranks), run.run_queue_share.copy()
    starved = np.zeros(run.world_size)
    for rank in ranks:
        counters = run.counters(rank)
        starved[rank] = starvation(run, rank)
        if counters.seconds and not counters.run_queue_s:  # This kernel keeps no scheduler statistics.
            share[rank] = min(counters.throttled_s / counters.seconds, 1)
    if use := device_use(run):
        share = np.minimum(share, use.idle_share)
    share *= chosen
    # Ranks that take turns on a core also look late, and slow to reduce. Those symptoms belong here. A rank
    # that is always late belongs here only as far as it queues more than its peers do.
    own_ms = rounds.per_step(rounds.own)
    unexplained = np.maximum(own_ms - own_ms.min() - (share - share.min()) * rounds.step_ms, 0)
    late = np.maximum(excess(rounds.own) - unexplained * rounds.steps[:, None], 0)
    symptoms = np.minimum(late, 2 * share * rounds.wall_ms[:, None])
    # Beyond that only the share common to all ranks goes, or the peers would be left looking slow.
    removed = rounds.in_phases(symptoms + share.min() * (rounds.own - symptoms), OWN)
    removed[..., COMM] = np.minimum(rounds.phases[..., COMM], share.max() * rounds.wall_ms[:, None])
    removed[..., DATA] = np.maximum(removed[..., DATA], rounds.phases[..., DATA] * (starved >= STARVED))
    return Queueing(share, rounds.price(rounds.phases[..., DATA] * starved * (starved >= STARVED)), removed)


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
