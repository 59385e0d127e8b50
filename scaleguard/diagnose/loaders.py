"""Works out why a loader is slow, and what its user can set."""

import math

import numpy as np

from ..analyse.functions import samples_of
from ..analyse.run import Run
from ..records import wording
from ..records.facts import STREAM_SHARD
from ..records.phases import DATA
from ..records.stacks import WORKERS
from .cores import MIN_OBSERVED_S
from .rule import for_trainer

# Workers that compute for less than this share of their time are waiting for something else.
BUSY_WORKER = 0.5
# A rank that computes for this share of its time is not waiting for storage.
BUSY_RANK = 0.8
# Workers that have the next batches ready after this share of the fetches are not what training waits for.
MOSTLY_AHEAD = 0.7
MAX_WORKERS_A_CORE = 4
DISCARDED = "discarded-samples"


def why_slow(run: Run, cost: float) -> tuple[str, str, str]:
    """The cause's name, sentences about it, and the fix. `cost` is the share of time spent waiting."""
    return _with_discarding(run, *_cause(run, cost))


def cores_per_rank(run: Run) -> float:
    """Rank 0's part of the cores that it may use. It is infinite where those are not known."""
    facts = run.facts()
    own, neighbours = facts.machine, [run.facts(rank).machine for rank in run.hosts.get(facts.host, ())]
    limits = (
        (own.host_cores, len(neighbours)),
        (wording.core_count(own.cores), sum(other.cores == own.cores for other in neighbours)),
        (own.quota_cores, sum(other.cgroup == own.cgroup for other in neighbours)),
    )
    return min((cores / max(sharing, 1) for cores, sharing in limits if cores), default=math.inf)


def cores_for_workers(run: Run) -> float:
    """The cores that rank 0 leaves for its loader workers.

    A rank that is mostly blocked needs none itself.
    """
    counters, facts = run.counters(), run.facts()
    computing = counters.seconds >= MIN_OBSERVED_S and counters.cpu_s >= BUSY_RANK * counters.seconds
    threads = facts.machine.threads if facts.device.kind == "cpu" else 1
    return cores_per_rank(run) - threads if computing else max(cores_per_rank(run), 1)


def workers_setting(run: Run, workers: int, persistent: bool = False) -> str:
    """How this trainer's user asks for that many workers on each rank."""
    names = [f"num_workers={workers}", *["persistent_workers=True"] * persistent]
    plain = f"{' and '.join(names)} on each rank's DataLoader"
    divided = workers and run.world_size > len(run.hosts)
    return for_trainer(
        run,
        plain,
        ignite=f"{plain} (idist.auto_dataloader divides it among a host's ranks)" if divided else plain,
        transformers=f"{' and '.join(f'dataloader_{name}' for name in names)} in TrainingArguments",
    )


def _with_discarding(run: Run, cause: str, detail: str, fix: str) -> tuple[str, str, str]:
    """Replaces the cause and the fix if each rank discards most of the samples that it has prepared.

    More workers are the wrong fix in that case.
    """
    loader, passes = run.facts().loader, run.counters().passes
    replicas = run.mesh.replicas
    skips = passes and passes.batches_per_step == replicas and run.meta.duplicates.distinct_batches
    split = (
        "Split the data before it is prepared: give each rank its own files or indices, and read and decode "
        "only those."
    )
    if replicas == 1:
        return cause, detail, fix
    if skips:
        where, split = "the loop", "Split the data before it is prepared, with a DistributedSampler."
    elif STREAM_SHARD in loader.splitters:
        where = STREAM_SHARD
        split = (
            "Split the data before it is prepared: use a data set with an index, or a `datasets` stream that "
            f"has at least {replicas:,} shards, or do the costly work in the collate function."
        )
    elif loader.sampling == "stream" and not loader.splitters and not run.meta.duplicates.groups:
        return (
            cause,
            detail,
            f"{fix} Also check that the stream takes its rank's share before it prepares it.",
        )
    else:
        return cause, detail, fix
    detail = (
        f" Every rank prepares each sample, and {where} then keeps only 1 in {replicas:,}, so loading gets "
        "no quicker with more ranks."
    )
    return DISCARDED, detail, split


def _slow_to_hand_over(run: Run) -> bool:
    """Whether the workers are ahead, and the usual fetch is slow all the same. Storage that stalls now and
    then also leaves them ahead most of the time, but its usual fetch is quick."""
    ahead = [c.workers_ahead for c in run.meta.counters.values() if c.workers_ahead is not None]
    fetches = run.rounds.phases[..., DATA] / run.rounds.steps[:, None]
    return bool(ahead and np.mean(ahead) >= MOSTLY_AHEAD and np.median(fetches) >= fetches.mean() / 2)


def is_quickly_prepared(run: Run) -> bool:
    """Whether the workers were seen to take less time over a batch than the rank waits for one."""
    samples = samples_of(run.meta.profiles, range(run.world_size))
    return 0 < samples.total(WORKERS).ms < float(run.rounds.means[:, DATA].mean())


def enough_workers(workers: int, cost: float) -> int:
    """The number of workers that would deliver a batch in the time that the rest of the step takes."""
    return max(math.ceil(max(workers, cost) / max(1 - cost, 0.02)), workers + 1, 2)


def workers_busy(run: Run) -> float | None:
    """The mean share of time in which a loader worker runs or waits for a core, or None if not observed."""
    observed = [c for c in run.meta.counters.values() if c.seconds >= MIN_OBSERVED_S and c.worker_samples]
    if not observed or not (workers := run.facts().loader.workers):
        return None
    return float(np.mean([(c.worker_cpu_s + c.worker_queue_s) / c.seconds / workers for c in observed]))


def _cause(run: Run, cost: float) -> tuple[str, str, str]:
    workers = run.facts().loader.workers
    if workers is None:
        return (
            "unknown",
            "",
            "Prepare batches ahead in other processes, as a DataLoader with num_workers does.",
        )
    enough = enough_workers(workers, cost)
    possible = int(min(enough, max(cores_for_workers(run), 0)))
    more = workers_setting(run, possible, persistent=not workers) if possible > workers else None
    if workers == 0:
        detail = " The loader has no workers, so each batch is prepared while training stands still."
        fix = f"Set {more}."
        if not possible:
            fix = (
                "Make each sample cheaper (cache or precompute it): loading is computation, and the ranks "
                "leave no core for workers."
            )
            if (threads := int(cores_per_rank(run)) - 1) > 0:
                fix += (
                    f" Or free one with torch.set_num_threads({threads}), and set "
                    f"{workers_setting(run, 1, True)}."
                )
        elif possible < enough and cores_for_workers(run) < cores_per_rank(run):
            fix += " A rank has no cores for more, so make each sample cheaper if that is not enough."
        return "no-workers", detail, fix
    if _slow_to_hand_over(run):
        return (
            "hand-over",
            " The loader's workers have the batches ready, so the time goes in handing them over.",
            "Collate a batch into a few compact tensors: each one passes between processes by itself."
            + f" Or set {workers_setting(run, 0)}, since preparing a batch takes less time."
            * is_quickly_prepared(run),
        )
    subject = f"The loader's {wording.count(workers, 'worker')} per rank"
    if (busy := workers_busy(run)) is None:
        fix = (
            f"Try {more}, and check the storage."
            if more
            else "Check the storage, and make each sample cheaper."
        )
        return "unknown", f" {subject} cannot keep up.", fix
    if busy >= BUSY_WORKER:
        detail = (
            f" {subject} {'is' if workers == 1 else 'are'} computing {wording.percent(min(busy, 1))} of the "
            "time: too few workers."
        )
        return (
            "too-few-workers",
            detail,
            f"Set {more}, or make each sample cheaper."
            if more
            else "Make each sample cheaper, or give each rank more cores: it has none for another worker.",
        )
    detail = (
        f" {subject} {'is' if workers == 1 else 'are'} blocked {wording.percent(1 - busy)} of the time, "
        "which points at slow storage or a remote source."
    )
    # Workers that mostly wait can share a core.
    possible = int(min(enough, max(cores_for_workers(run), 0) / max(busy, 1 / MAX_WORKERS_A_CORE)))
    more = workers_setting(run, possible) if possible > workers else None
    overlap = f"overlap reads with {more}" if more else "overlap reads with threads in each worker"
    fix = f"Copy or cache the data on a local disk, read it in larger pieces, or {overlap}."
    return "slow-storage", detail, fix
