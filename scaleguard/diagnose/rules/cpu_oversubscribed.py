"""A host's ranks, threads and loader workers want more cores than they have."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...analyse.rounds import excess
from ...analyse.run import Run
from ...records import wording
from ...records.phases import COMM, DATA, OWN
from ..evidence import mask
from ..rule import FLOOR_MS, Cause, Rule, Stage, costs, culprits, timed, who

# Counters of CPU time are too coarse before this long.
MIN_OBSERVED_S = 0.3
# The ranks themselves must use this share of the cores. Below it, the threads exist but mostly sleep.
SATURATED = 0.7
# Loader workers that wait for a core this share of the time that they want one are starved.
STARVED = 0.3


@dataclass(frozen=True)
class _Pool:
    """Ranks that compete for the same cores."""

    ranks: list[int]
    cores: float
    limit: str
    threads: int
    workers: float  # how many are running or ready to, on average
    used: float  # cores


class CpuOversubscribed(Rule):
    name = "cpu-oversubscribed"
    stage = Stage.CONTENTION
    detects = (
        "The ranks of a host, their compute threads and their busy loader workers outnumber the cores "
        "really available (affinity, the workers' own affinity, cgroup v1 or v2 quota), they use those "
        "cores up, and the kernel shows them waiting for one or being throttled."
    )
    matters = (
        "Ranks take turns on the cores, so adding ranks adds no speed, and spinning threads make it worse."
    )
    fix = "Lower `OMP_NUM_THREADS`, the number of workers or the ranks per host, or ask for more cores."
    false_alarms = "The cost is the time spent waiting for a core. Threads that spin can lose more than that."

    def check(self, run: Run) -> Iterator[Cause]:
        if not timed(run):
            return
        queued = run.run_queue_share.copy()
        for rank, counters in run.meta.counters.items():
            if counters.seconds and not counters.run_queue_s:  # a kernel without scheduler statistics
                queued[rank] = min(counters.throttled_s / counters.seconds, 1)
        if not queued.any() and not any(counters.worker_queue_s for counters in run.meta.counters.values()):
            return
        crowded = [pool for pool in _pools(run) if pool.threads + pool.workers > pool.cores + 0.25]
        crowded = [pool for pool in crowded if pool.used >= SATURATED * pool.cores]
        if not crowded:
            return
        ranks = sorted({rank for pool in crowded for rank in pool.ranks})
        rounds, chosen = run.rounds, mask(run, ranks)
        starved = np.array([_starvation(run, rank) for rank in range(run.world_size)]) * chosen
        queued *= chosen
        late_data = rounds.phases[..., DATA] * np.where(starved >= STARVED, starved, 0)
        queue_cost = float(queued.max())
        cost = min(queue_cost + rounds.price(late_data), 0.95)
        if cost * rounds.step_ms < FLOOR_MS:
            return
        # Ranks that take turns on a core also look late, and slow to reduce. Those symptoms belong here.
        # A lasting lead does so only as far as that rank queues more than its peers do.
        own_ms = rounds.per_step(rounds.own)
        unexplained = np.maximum(own_ms - own_ms.min() - (queued - queued.min()) * rounds.step_ms, 0)
        late = np.maximum(excess(rounds.own) - unexplained * rounds.steps[:, None], 0)
        symptoms = np.minimum(late, 2 * queued * rounds.wall_ms[:, None])
        removed = rounds.in_phases(symptoms + queued * (rounds.own - symptoms), OWN)
        removed[..., COMM] = np.minimum(rounds.phases[..., COMM], queue_cost * rounds.wall_ms[:, None])
        removed[..., DATA] = np.maximum(removed[..., DATA], rounds.phases[..., DATA] * (starved >= STARVED))
        pool = max(crowded, key=lambda pool: (pool.threads + pool.workers) / pool.cores)
        throttled = max(run.counters(rank).throttled_s / run.counters(rank).seconds for rank in pool.ranks)
        demand = [wording.count(pool.threads, "compute thread")] if pool.threads else []
        if pool.workers >= 0.5:
            demand.append(wording.count(round(pool.workers), "busy loader worker"))
        yield Cause(
            ranks=culprits(run, ranks),
            cost=cost,
            message=f"{who(run, pool.ranks)} {wording.agree(pool.ranks, 'runs')} {wording.listed(demand)} "
            f"on {pool.cores:g} {'core' if pool.cores == 1 else 'cores'} ({pool.limit}), and they wait "
            f"their turn. {costs(cost)}",
            evidence={
                "cores": pool.cores,
                "limit": pool.limit,
                "threads": pool.threads,
                "busy_workers": pool.workers,
                "run_queue_share": queue_cost,
                "throttled_share": throttled,
            },
            fix=_fix(pool),
            removed=removed,
        )


def _starvation(run: Run, rank: int) -> float:
    counters = run.counters(rank)
    return counters.worker_queue_s / max(counters.worker_queue_s + counters.worker_cpu_s, 1e-9)


def _pools(run: Run) -> Iterator[_Pool]:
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
        yield _Pool(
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


def _fix(pool: _Pool) -> str:
    if not pool.threads:
        return (
            "Let the loader workers use more cores: reset their affinity in worker_init_fn "
            "(os.sched_setaffinity)."
        )
    steps = []
    if pool.threads > len(pool.ranks):
        threads = max(1, int((pool.cores - pool.workers) // len(pool.ranks)))
        steps.append(f"set OMP_NUM_THREADS={threads} (torch.set_num_threads overrides it)")
    if pool.workers >= 0.5:
        steps.append("lower num_workers")
    if len(pool.ranks) > pool.cores:
        steps.append("run fewer ranks on this host")
    steps.append("give the job more cores (--cpus-per-task, the container's CPU limit, or its affinity)")
    return wording.sentence(", or ".join(steps)) + "."
