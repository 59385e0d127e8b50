"""Other processes take the cores that a rank needs."""

from collections.abc import Iterator

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.report import Bound
from ..cores import MIN_OBSERVED_S, STARVED, is_queueing, pools, queueing, starvation
from ..evidence import main_ranks
from ..rule import FLOOR_MS, Cause, Rule, Stage, costs, culprits, timed, who

# A rank that waits for a core less than this share of its time loses too little to be looked into.
NOTABLE = 0.03
# Other processes must have run for at least this share of the time that the rank waited.
EXPLAINED = 0.5


class CpuContention(Rule):
    name = "cpu-contention"
    stage = Stage.CONTENTION
    detects = (
        "A rank or its loader workers are ready to run and have no core, because processes outside the job "
        "use those cores. The kernel's run-queue time shows the wait, and its per-core counters show the "
        "others."
    )
    matters = "The rank computes at a fraction of its speed, every phase grows, and its peers wait for it."
    fix = "Stop or move the other processes (`top` names them), or give the job cores of its own."
    false_alarms = (
        "The other process may be part of your setup, such as a tracker's uploader or a data server. A "
        "virtual machine's neighbours are not reported, and the rule is silent while they take more of the "
        "cores than other processes do."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        if not timed(run) or not is_queueing(run):
            return
        waiting = [
            rank
            for rank, counters in run.meta.counters.items()
            if counters.seconds >= MIN_OBSERVED_S
            and (run.run_queue_share[rank] >= NOTABLE or starvation(run, rank) >= STARVED)
        ]
        if not waiting:
            return
        crowded = {rank for pool in pools(run) if pool.is_crowded for rank in pool.ranks}
        others = _cores_used_by_others(run)
        waited = np.zeros(run.world_size)
        for rank in set(waiting) - crowded:
            counters = run.counters(rank)
            share = max(counters.run_queue_s, counters.worker_queue_s / (run.facts(rank).loader.workers or 1))
            # Threads also queue for a core that a hypervisor has taken, and no process is to blame for that.
            least_s = max(EXPLAINED * share, counters.cores_stolen_s)
            waited[rank] = share / counters.seconds * (others[rank] >= least_s / counters.seconds)
        if not waited.any():
            return
        ranks, rounds = main_ranks(waited), run.rounds
        queue = queueing(run, ranks)
        cost = min(rounds.price(queue.share * rounds.wall_ms[:, None]) + queue.data_cost, 0.95)
        if cost * rounds.step_ms < FLOOR_MS:
            return
        share, worst = float(run.run_queue_share[ranks].mean()), int(waited.argmax())
        subject = f"{who(run, ranks)} {wording.agree(ranks, 'waits')} for a core {wording.percent(share)}"
        if queue.data_cost > cost / 2:
            subject = f"The loader workers of r{who(run, ranks)[1:]} wait for a core "
            subject += wording.percent(starvation(run, worst))
        # Ranks and threads that are held up at different moments also wait for each other.
        bound: Bound | None = "at least" if len(ranks) > 1 or run.facts(worst).machine.threads > 1 else None
        yield Cause(
            ranks=culprits(run, ranks),
            cost=cost,
            bound=bound,
            sustained=cost - FLOOR_MS / rounds.step_ms,
            message=f"{subject} of the time, while other processes keep {others[worst]:.1f} of the "
            f"{wording.count(wording.core_count(run.facts(worst).machine.cores), 'core')} busy. "
            f"{costs(run, cost, bound)}",
            evidence={"run_queue_share": share, "cores_used_by_others": others[worst]},
            fix="Find the other processes on that machine (top), and stop them or move them to other cores; "
            "or give the job cores of its own (taskset, --cpus-per-task, --exclusive).",
            removed=queue.removed,
        )


def _cores_used_by_others(run: Run) -> dict[int, float]:
    """By rank, how many of its cores are kept busy by processes that are no rank and no loader worker."""
    ours: dict[str, dict[str, float]] = {}  # by machine and affinity mask: the cores that the job uses
    for rank, facts in run.meta.ranks.items():
        counters, masks = run.counters(rank), ours.setdefault(facts.machine.kernel_id or facts.host, {})
        used = (counters.cpu_s + counters.worker_cpu_s) / (counters.seconds or 1)
        masks[facts.machine.cores] = masks.get(facts.machine.cores, 0.0) + used
    found = dict.fromkeys(range(run.world_size), 0.0)
    for rank, facts in run.meta.ranks.items():
        counters, own = run.counters(rank), wording.cores_in(facts.machine.cores)
        masks = ours[facts.machine.kernel_id or facts.host]
        used = sum(cores for mask, cores in masks.items() if not own.isdisjoint(wording.cores_in(mask)))
        found[rank] = max(counters.cores_busy_s / (counters.seconds or 1) - used, 0.0)
    return found
