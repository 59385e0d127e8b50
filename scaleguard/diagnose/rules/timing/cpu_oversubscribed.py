"""Reports a host whose ranks, threads and loader workers need more cores than they have."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ...cores import Pool, is_queueing, pools, queue_share, queueing
from ...loaders import cores_for_workers
from ...model.claims import Claim, Label, by_stretch
from ...rule import Rule, Stage, culprits, who
from ...settings import loader_option


class CpuOversubscribed(Rule):
    name = "cpu-oversubscribed"
    stage = Stage.COUNTED
    in_brief = "the ranks share too few cores"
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

    def check(self, run: Run) -> Iterator[Claim]:
        return by_stretch(run, _claim) if is_queueing(run) else iter(())


def _claim(run: Run) -> Claim | None:
    if not (crowded := [pool for pool in pools(run) if pool.is_crowded]):
        return None
    ranks = sorted({rank for pool in crowded for rank in pool.ranks})
    pool = max(crowded, key=lambda pool: (pool.threads + pool.workers) / pool.cores)
    return Claim(queueing(run, ranks), lambda loss: _label(run, ranks, pool))


def _label(run: Run, ranks: list[int], pool: Pool) -> Label:
    demand = [wording.count(pool.threads, "compute thread")] if pool.threads else []
    if round(pool.workers):
        demand.append(wording.count(round(pool.workers), "busy loader worker"))
    return Label(
        ranks=culprits(run, ranks),
        bound="at least" if pool.threads > 1 else None,
        message=f"{who(run, pool.ranks)} {wording.agree(pool.ranks, 'runs')} {wording.listed(demand)} on "
        f"{pool.cores:g} {'core' if pool.cores == 1 else 'cores'} ({pool.limit}), and they wait their turn.",
        evidence={
            "cores": pool.cores,
            "limit": pool.limit,
            "threads": pool.threads,
            "busy_workers": pool.workers,
            "run_queue_share": queue_share(run)[ranks].max(),
            "throttled_share": max(one.throttled_s / one.seconds for one in map(run.counters, pool.ranks)),
        },
        fix=_fix(run, pool),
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
    # Keep one worker if a core is free, or else the advice for a slow loader would be to add it back.
    workers = max(int(pool.cores // ranks) - threads, int(cores_for_workers(run) >= 1))
    if round(pool.workers) and workers < (facts.loader.workers or 0):
        steps.append(f"lower the workers to {loader_option(run, 'num_workers', workers)}")
    if len(pool.ranks) > pool.cores:
        steps.append("run fewer ranks on this host")
    steps.append("give the job more cores (--cpus-per-task, the container's CPU limit, or its affinity)")
    return wording.sentence(", or ".join(steps)) + "."
