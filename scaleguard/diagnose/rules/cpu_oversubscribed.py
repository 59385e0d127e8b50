"""A host's ranks, threads and loader workers want more cores than they have."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...records import wording
from ...records.report import Bound
from ..cores import Pool, is_queueing, pools, queueing
from ..rule import FLOOR_MS, Cause, Rule, Stage, costs, culprits, timed, who
from ..settings import loader_option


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
    false_alarms = (
        "The cost is the time spent waiting for a core. Threads that spin, and ranks that wait for each "
        "other's turn, lose more than that, so it is given as a lower bound."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        if not timed(run) or not is_queueing(run):
            return
        if not (crowded := [pool for pool in pools(run) if pool.is_crowded]):
            return
        ranks = sorted({rank for pool in crowded for rank in pool.ranks})
        queue = queueing(run, ranks)
        queue_cost = float(queue.share.max())
        cost = min(queue_cost + queue.data_cost, 0.95)
        if cost * run.rounds.step_ms < FLOOR_MS:
            return
        pool = max(crowded, key=lambda pool: (pool.threads + pool.workers) / pool.cores)
        throttled = max(run.counters(rank).throttled_s / run.counters(rank).seconds for rank in pool.ranks)
        bound: Bound | None = "at least" if pool.threads > 1 else None
        demand = [wording.count(pool.threads, "compute thread")] if pool.threads else []
        if pool.workers >= 0.5:
            demand.append(wording.count(round(pool.workers), "busy loader worker"))
        yield Cause(
            ranks=culprits(run, ranks),
            cost=cost,
            bound=bound,
            message=f"{who(run, pool.ranks)} {wording.agree(pool.ranks, 'runs')} {wording.listed(demand)} "
            f"on {pool.cores:g} {'core' if pool.cores == 1 else 'cores'} ({pool.limit}), and they wait "
            f"their turn. {costs(run, cost, bound)}",
            evidence={
                "cores": pool.cores,
                "limit": pool.limit,
                "threads": pool.threads,
                "busy_workers": pool.workers,
                "run_queue_share": queue_cost,
                "throttled_share": throttled,
            },
            fix=_fix(run, pool),
            removed=queue.removed,
        )


def _fix(run: Run, pool: Pool) -> str:
    if not pool.threads:
        return (
            "Let the loader workers use more cores: reset their affinity in worker_init_fn "
            "(os.sched_setaffinity)."
        )
    steps, facts, ranks = [], run.facts(pool.ranks[0]), len(pool.ranks)
    threads = max(1, int((pool.cores - pool.workers) // ranks))
    if threads * ranks < pool.threads:
        # Where the variable is set and has had no effect, the script has set the threads itself.
        overridden = facts.environment.get("OMP_NUM_THREADS", "") not in ("", str(facts.machine.threads))
        steps.append(
            f"call torch.set_num_threads({threads}), since OMP_NUM_THREADS is being overridden"
            if overridden
            else f"set OMP_NUM_THREADS={threads} (torch.set_num_threads overrides it)"
        )
    workers = max(int(pool.cores // ranks) - threads, 0)
    if pool.workers >= 0.5 and workers < (facts.loader.workers or 0):
        steps.append(f"lower the workers to {loader_option(run, 'num_workers', workers)}")
    if len(pool.ranks) > pool.cores:
        steps.append("run fewer ranks on this host")
    steps.append("give the job more cores (--cpus-per-task, the container's CPU limit, or its affinity)")
    return wording.sentence(", or ".join(steps)) + "."
