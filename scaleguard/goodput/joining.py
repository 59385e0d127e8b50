"""Decides which runs are attempts of one job. Without evidence that it goes on from another, a run is a job
of its own.
"""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum

from ..records.meta import RunMeta
from .attempt import Attempt

# A kill loses the records of the last seconds, and a checkpoint may lie in those.
UNRECORDED_S = 10.0
CTRL_C = "KeyboardInterrupt"
# Kubernetes may end a pod's name in five random characters out of these, which its replacement draws anew.
POD_SUFFIX = re.compile(r"-[bcdfghjklmnpqrstvwxz2456789]{5}$")

Job = Sequence[Attempt]


class Evidence(IntEnum):
    """Why a run is taken for a job's next attempt, from the weakest to the strongest."""

    NONE = 0
    SAME_START = 1  # The job had nothing to resume from, and the run is the same computation again.
    COUNT = 2  # It goes on from a step that the job has reached.
    LAUNCHER = 3  # torchrun, SLURM or Kubernetes has started the same command again.
    WEIGHTS = 4  # It goes on from the weights in one of the job's checkpoints.


def jobs_of(attempts: Iterable[Attempt]) -> list[list[Attempt]]:
    """Groups the attempts into jobs. The job with the newest attempt comes last."""
    jobs: list[list[Attempt]] = []
    for new in sorted(attempts, key=lambda attempt: attempt.began_at):
        scores = [(evidence(job, new), _is_same_command(job[-1], new), at) for at, job in enumerate(jobs)]
        strongest, _, at = max(scores, default=(Evidence.NONE, False, 0))
        jobs.append([*(jobs.pop(at) if strongest else ()), new])
    return jobs


def is_same_program(one: RunMeta, other: RunMeta) -> bool:
    """Whether two runs have the same script, name and model.

    The number of ranks may differ, and the model is ignored for a run that ended before describing it.
    """
    firsts = (meta.ranks[min(meta.ranks)] for meta in (one, other) if meta.ranks)
    models = {(f.trainer, f.model.name, f.model.parameters) for f in firsts if f.model.parameters}
    return (one.script, one.name) == (other.script, other.name) and len(models) <= 1


def may_be_a_restart(attempt: Attempt) -> bool:
    """This is False where a run is known to start anew, without a launcher that restarts it."""
    launcher = attempt.facts.launcher
    counts = (launcher.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return attempt.lineage.first_count != 0 or "KUBERNETES" in launcher or any(one != "0" for one in counts)


def evidence(job: Job, new: Attempt) -> Evidence:
    last, trained = job[-1], [attempt for attempt in job if attempt.progress.steps]
    if last.is_alive or last.steps_ended_at > new.began_at:
        return Evidence.NONE
    if not all(is_same_program(attempt.meta, new.meta) for attempt in job):
        return Evidence.NONE
    is_over = last.meta.state == "finished"
    if is_restarted(last, new) and not (is_over and _is_at_the_start(job, new)):
        return Evidence.WEIGHTS if _has_saved_weights(job, new) else Evidence.LAUNCHER
    if trained and _branches_off(trained[-1], new):
        return Evidence.NONE
    if _has_saved_weights(job, new):
        return Evidence.WEIGHTS
    if trained and _goes_on(trained, new):
        return Evidence.COUNT
    return Evidence.SAME_START if _starts_alike(trained, last, new) else Evidence.NONE


def is_restarted(last: Attempt, new: Attempt) -> bool:
    if last.lineage.command != new.lineage.command or _is_same_process(last, new):
        return False
    before, now = last.facts.launcher, new.facts.launcher

    def shares(name: str) -> bool:
        return name in now and before.get(name) == now[name]

    if shares("SLURM_JOB_ID") and before.get("SLURM_RESTART_COUNT") != now.get("SLURM_RESTART_COUNT"):
        return True
    if shares("TORCHELASTIC_RUN_ID"):
        # Each torchrun agent counts its own restarts, so the count may not change.
        launches = last.lineage.launched, new.lineage.launched
        is_same_agent = bool(launches[0] and launches[1] and abs(launches[0] - launches[1]) < 0.1)
        has_counted = now.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if is_same_agent or (has_counted and last.meta.state != "finished"):
            return True
    pods = {POD_SUFFIX.sub("", attempt.facts.host) for attempt in (last, new)}
    # The pods of a sweep may share their name and command too.
    is_new_start = last.lineage.first_count == new.lineage.first_count == 0
    is_other = is_new_start and last.lineage.first_rate != new.lineage.first_rate
    return shares("KUBERNETES") and len(pods) == 1 and last.state() in ("killed", "hung") and not is_other


def starts_anew(job: Job, at: int) -> bool:
    """Whether an attempt with the job's initial step count is known to have started from scratch.

    It could instead have loaded the weights without the count, even from a checkpoint that was not seen.
    """
    has_nothing_to_load = _has_saved(job) and not _has_saved(job[:at])
    return _has_first_weights(job, job[at]) or has_nothing_to_load


def _has_first_weights(job: Job, new: Attempt) -> bool:
    firsts = (one.lineage.first_weights for one in job if one is not new and one.progress.steps)
    return new.lineage.first_weights is not None and new.lineage.first_weights == next(firsts, None)


def _is_at_the_start(job: Job, new: Attempt) -> bool:
    return new.lineage.first_count == 0 or _has_first_weights(job, new)


def _has_saved(job: Job) -> bool:
    return any(attempt.progress.saves or attempt.lineage.marks for attempt in job)


def _has_saved_weights(job: Job, new: Attempt) -> bool:
    """Whether `new` starts from the weights in one of the job's checkpoints.

    The job's initial weights do not count, since they match every run with the same seed.
    """
    weights = new.lineage.first_weights
    return not _has_first_weights(job, new) and any(
        mark.weights == weights for attempt in job for mark in attempt.lineage.marks
    )


def _branches_off(last: Attempt, new: Attempt) -> bool:
    """Whether `new` starts a new job by skipping the latest checkpoint, after a normal end or with another
    command. With the same command after a failure, it is a rollback instead.
    """
    is_over, progress = last.meta.state == "finished", last.progress
    first, before = new.lineage.first_count, last.lineage.first_count
    if not is_over and (_is_same_command(last, new) or not progress.saves):
        return False
    saved = (progress.last_save if progress.saves else progress.counted) - 1
    is_latest = any(
        one.weights == new.lineage.first_weights for one in last.lineage.marks if one.counted >= saved
    )
    if first is not None and before is not None:
        return first < before + saved and (is_over or not is_latest)
    # Without a count, resuming a finished job with another command could as well be fine-tuning.
    return not is_latest or (is_over and not _is_same_command(last, new))


def _has_unmarked_save(attempt: Attempt) -> bool:
    """Whether the last checkpoint has no `Mark`, because the weights were unreadable or a kill came first."""
    marked = max((mark.counted for mark in attempt.lineage.marks), default=-2)
    return bool(attempt.progress.saves) and attempt.progress.last_save > marked + 1


def _goes_on(trained: Job, new: Attempt) -> bool:
    """Whether `new` resumes the job, judging by step counts, where its weights match no `Mark`.

    The mismatch rules it out only if the checkpoint at that count has a `Mark`.
    """
    last, first, origin = trained[-1], new.lineage.first_count, trained[0].lineage.first_count
    weights, is_same_command = new.lineage.first_weights, _is_same_command(last, new)
    if first is None or origin is None or last.last_count is None:
        is_unseen = _has_unmarked_save(last) or (weights is None and _has_saved(trained))
        is_cut_short = last.meta.state != "finished"
        return is_same_command and is_cut_short and is_unseen and not _has_first_weights(trained, new)
    if first <= origin:
        return False
    for attempt in trained:
        # Where the weights are sharded, another number of ranks gives rank 0 other ones.
        is_comparable = weights is not None and attempt.meta.world_size == new.meta.world_size
        offset = first - (attempt.lineage.first_count or 0)
        if is_comparable and any(mark.counted == offset for mark in attempt.lineage.marks):
            return False
    is_last_save = bool(last.progress.saves) and first == last.last_count - (
        last.progress.counted - last.progress.last_save
    )
    unrecorded = last.counts_per_s * min(UNRECORDED_S, new.began_at - last.steps_ended_at)
    reached = max(attempt.last_count or 0 for attempt in trained)
    return is_last_save or (is_same_command and first <= reached + unrecorded + 1)


def _starts_alike(trained: Job, last: Attempt, new: Attempt) -> bool:
    if not _is_same_command(last, new):
        return False
    if _is_same_process(last, new):  # as when it hangs after training
        return not new.progress.steps
    if last.meta.state == "finished" or last.how == CTRL_C:
        return False
    if not (trained and new.progress.steps):
        return True
    before, now = trained[-1].lineage, new.lineage
    return (
        now.first_weights is not None
        and not _has_saved(trained[-1:])
        and (before.first_weights, before.first_count, before.first_rate)
        == (now.first_weights, now.first_count, now.first_rate)
    )


def _is_same_command(one: Attempt, other: Attempt) -> bool:
    return one.lineage.command is not None and one.lineage.command == other.lineage.command


def _is_same_process(one: Attempt, other: Attempt) -> bool:
    started = one.lineage.process_started
    return started is not None and started == other.lineage.process_started
