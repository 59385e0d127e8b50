"""Every rank waits for its next batch."""

import math
from collections.abc import Iterator

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.phases import DATA
from ..evidence import main_ranks
from ..rule import FLOOR_MS, HICCUPS_IN_ONE_PLACE, Cause, Rule, Stage, costs, timed

# Workers that compute for less than this share of their time are waiting for something else.
BUSY_WORKER = 0.5
# A rank that computes for this share of its time is not waiting for storage.
BUSY_RANK = 0.8
# Workers' use of the CPU is sampled, and means little before this long.
MIN_OBSERVED_S = 0.3
# Workers that have the next batches ready after this share of the fetches are not what training waits for.
MOSTLY_AHEAD = 0.7


class InputBound(Rule):
    name = "input-bound"
    stage = Stage.PHASE
    detects = (
        "All ranks wait for data. It tells a loader without workers from one whose workers are all computing "
        "(too few), one whose workers are mostly blocked (slow storage), and one whose batches are ready but "
        "slow to hand over."
    )
    matters = "The device idles while a batch is prepared, and more ranks on the same storage make it worse."
    fix = (
        "Use loader workers, or more of them; cache the data on a local disk; make each sample cheaper; "
        "collate a batch into few tensors."
    )
    false_alarms = "A data source that is slow by nature, such as a live stream or a simulator."
    unseen_on_hardware = "Telling a slow hand-over from slow storage where the loader pins memory."

    def check(self, run: Run) -> Iterator[Cause]:
        if not timed(run):
            return
        rounds = run.rounds
        data = rounds.phases[..., DATA]
        means = rounds.per_step(data)
        # Waiting that only some ranks do, or that they do in turns, is a straggler or uneven load.
        in_common = float(rounds.per_step(data.min(axis=1))) >= means.mean() / 3
        if means.min() < 2 * FLOOR_MS or len(main_ranks(means)) < run.world_size:
            return
        if not in_common and not run.facts().loader.workers:
            return
        cost = rounds.price(data)
        cause, detail, fix = _cause(run, cost)
        yield Cause(
            phase="data",
            cost=cost,
            sustained=rounds.price(data, HICCUPS_IN_ONE_PLACE) - FLOOR_MS / rounds.step_ms,
            message=f"{'All ranks wait' if run.world_size > 1 else 'The job waits'} "
            f"{wording.milliseconds(float(means.mean()))} a step for data.{detail} {costs(run, cost)}",
            evidence={"data_ms": means.mean(), "workers": run.facts().loader.workers, "cause": cause},
            fix=fix,
            removed=rounds.in_phases(data, [DATA]),
        )


def _no_core_to_spare(run: Run) -> bool:
    """Whether rank 0 computes all the time, loading included, and its host has a core per rank at most."""
    facts, counters = run.facts(), run.counters()
    cores = min(facts.machine.quota_cores or math.inf, facts.machine.host_cores or math.inf)
    computing = counters.seconds >= MIN_OBSERVED_S and counters.cpu_s >= BUSY_RANK * counters.seconds
    return computing and cores <= len(run.hosts.get(facts.host, ()))


def _slow_to_hand_over(run: Run) -> bool:
    """Whether the workers are ahead, and the usual fetch is slow all the same. Storage that stalls now and
    then also leaves them ahead most of the time, but its usual fetch is quick."""
    ahead = [c.workers_ahead for c in run.meta.counters.values() if c.workers_ahead is not None]
    fetches = run.rounds.phases[..., DATA] / run.rounds.steps[:, None]
    return bool(ahead and np.mean(ahead) >= MOSTLY_AHEAD and np.median(fetches) >= fetches.mean() / 2)


def _cause(run: Run, cost: float) -> tuple[str, str, str]:
    workers = run.facts().loader.workers
    if workers is None:
        return (
            "unknown",
            "",
            "Prepare batches ahead in other processes, as a DataLoader with num_workers does.",
        )
    # How many workers would deliver a batch in the time that the rest of the step takes.
    enough = int(np.ceil(max(workers, cost) / max(1 - cost, 0.02)))
    if workers == 0:
        detail = " The loader has no workers, so each batch is prepared while training stands still."
        fix = f"num_workers={max(enough, 2)} and persistent_workers=True on each rank's DataLoader."
        if _no_core_to_spare(run):
            fix = (
                "Make each sample cheaper (cache or precompute it): loading is computation, and the ranks "
                f"leave no core for workers. With more cores, set {fix}"
            )
        else:
            fix = f"Set {fix}"
        if run.facts().trainer == "ignite" and run.world_size > len(run.hosts):
            fix += " idist.auto_dataloader divides its num_workers among a host's ranks."
        return "no-workers", detail, fix
    if _slow_to_hand_over(run):
        return (
            "hand-over",
            " The loader's workers have the batches ready, so the time goes in handing them over.",
            "Collate a batch into a few compact tensors: each one passes between processes by itself. "
            "If samples are cheap to prepare, try num_workers=0.",
        )
    observed = [c for c in run.meta.counters.values() if c.seconds >= MIN_OBSERVED_S and c.worker_samples]
    subject = f"The loader's {wording.count(workers, 'worker')} per rank"
    if not observed:
        return "unknown", f" {subject} cannot keep up.", f"Try num_workers={enough}, and check the storage."
    busy = float(np.mean([(c.worker_cpu_s + c.worker_queue_s) / c.seconds / workers for c in observed]))
    if busy >= BUSY_WORKER:
        detail = (
            f" {subject} {'is' if workers == 1 else 'are'} computing {wording.percent(min(busy, 1))} of the "
            "time: too few workers."
        )
        return (
            "too-few-workers",
            detail,
            f"Raise num_workers to {enough} if there are cores for it, or make each sample cheaper.",
        )
    detail = (
        f" {subject} {'is' if workers == 1 else 'are'} blocked {wording.percent(1 - busy)} of the time, "
        "which points at slow storage or a remote source."
    )
    fix = (
        "Copy or cache the data on a local disk, read it in larger pieces, or overlap reads with "
        f"num_workers={enough}."
    )
    return "slow-storage", detail, fix
