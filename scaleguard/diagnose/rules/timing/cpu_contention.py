"""Reports other processes that take the cores that a rank needs."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import DATA
from ...cores import MIN_OBSERVED_S, STARVED, is_queueing, pools, queueing, starvation
from ...model.claims import Claim, Label, Loss, by_stretch, main_ranks
from ...rule import Rule, Stage, culprits, who

# A rank that waits for a core less than this share of its time loses too little to be looked into.
NOTABLE = 0.03
# Other processes must have run for at least this share of the time that the rank and its workers waited.
EXPLAINED = 0.5


class CpuContention(Rule):
    name = "cpu-contention"
    may_be_the_host = True
    stage = Stage.COUNTED
    in_brief = "other processes take the cores"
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

    def check(self, run: Run) -> Iterator[Claim]:
        return by_stretch(run, _claim) if is_queueing(run) else iter(())


def _claim(run: Run) -> Claim | None:
    waiting = {
        rank
        for rank, counters in run.meta.counters.items()
        if counters.seconds >= MIN_OBSERVED_S
        and (run.run_queue_share[rank] >= NOTABLE or starvation(run, rank) >= STARVED)
    }
    if not waiting:
        return None
    others, waited = _cores_used_by_others(run), np.zeros(run.world_size)
    for rank in waiting.difference(*(pool.ranks for pool in pools(run) if pool.is_crowded)):
        counters = run.counters(rank)
        waited_s = max(counters.run_queue_s, counters.worker_queue_s / (run.facts(rank).loader.workers or 1))
        # A second of a core that others use keeps one thread of the job waiting for a second at most. Beyond
        # that, the job's threads wait for each other, or for a core that a hypervisor has taken.
        queued_s = counters.run_queue_s + counters.worker_queue_s
        if others[rank] * counters.seconds >= max(EXPLAINED * queued_s, counters.cores_stolen_s):
            waited[rank] = waited_s / counters.seconds
    if not waited.any():
        return None
    ranks, worst = main_ranks(waited), int(waited.argmax())
    return Claim(
        queueing(run, np.flatnonzero(waited).tolist()), partial(_label, run, ranks, worst, others[worst])
    )


def _label(run: Run, ranks: list[int], worst: int, others: float, loss: Loss) -> Label:
    share = float(run.run_queue_share[ranks].mean())
    subject = f"{who(run, ranks)} {wording.agree(ranks, 'waits')} for a core {wording.percent(share)}"
    if loss.phase == DATA and (starved := starvation(run, worst)) >= STARVED:
        subject = f"The loader workers of r{who(run, ranks)[1:]} wait for a core {wording.percent(starved)}"
    return Label(
        ranks=culprits(run, ranks),
        # Ranks and threads that are held up at different moments also wait for each other.
        bound="at least" if len(ranks) > 1 or run.facts(worst).machine.threads > 1 else None,
        message=f"{subject} of the time, while other processes keep {others:.1f} of the "
        f"{wording.count(wording.core_count(run.facts(worst).machine.cores), 'core')} busy.",
        evidence={"run_queue_share": share, "cores_used_by_others": others},
        fix="Find the other processes on that machine (top), and stop them or move them to other cores; or "
        "give the job cores of its own (taskset, --cpus-per-task, --exclusive).",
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
