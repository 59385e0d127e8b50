"""Divides a job's wall time among its useful steps and the causes of loss."""

import math
from collections.abc import Sequence

from ..analyse.progress import working_s_until
from ..diagnose.catalogue import rule_of
from ..records import wording
from ..records.goodput import CAUSES, USEFUL, AttemptReport, Goodput
from ..records.phases import CHECKPOINT, PHASES
from .attempt import Attempt, clock_time
from .checkpoints import checkpoint_advice
from .hosts import hosts_at_fault, suspect_hosts
from .joining import Job, starts_anew

NO_COUNT = (
    "Repeated steps are unknown, and count as useful. They show only in a step count that a checkpoint "
    "restores: the trainer's, or that in the state of an optimizer such as Adam."
)


def account(job: Job, notes: Sequence[str] = ()) -> Goodput:
    firsts = _first_counts(job)
    starts = [_start(one, job[at - 1].steps_ended_at if at else -math.inf) for at, one in enumerate(job)]
    reports = [_report(job, at, firsts, starts) for at in range(len(job))]
    wall_s = reports[-1].start_s + reports[-1].wall_s
    sums = {part: sum(report.seconds[part] for report in reports) for part in reports[0].seconds}
    sums["gaps"] = max(wall_s - sum(sums.values()), 0.0)
    repeats = [report.repeated_steps for report in reports]
    is_known = None not in repeats
    unmeasured = [str(at + 1) for at, one in enumerate(job) if one.facts.stopped_at_step is not None]
    notes = [*notes, *[NO_COUNT] * (not is_known)]
    if unmeasured:
        notes.append(f"Goodput is unknown, since measuring stopped in attempt {wording.listed(unmeasured)}.")
    if (first := reports[0].first_step or 0) > 1:
        notes.append(f"The first attempt here went on from step {first:,}. What came before it is left out.")
    return Goodput(
        name=job[-1].meta.name or job[-1].meta.script,
        goodput=round(sums[USEFUL] / wall_s, 4) if wall_s and not unmeasured else None,
        wall_s=round(wall_s, 3),
        useful_s=round(sums[USEFUL], 3),
        repeated_steps=sum(filter(None, repeats)) if is_known else None,
        lost_s={
            cause: round(sums[cause], 3) if is_known or cause != "repeated" else None for cause in CAUSES
        },
        attempts=reports,
        suspect_hosts=suspect_hosts(job, [report.faults for report in reports]),
        checkpoints=checkpoint_advice(job),
        notes=notes,
    )


def _first_counts(job: Job) -> list[int | None]:
    """The step count that each attempt resumed from, or None if unknown or not restored by its checkpoint."""
    origin = next((attempt for attempt in job if attempt.progress.steps), job[0])
    firsts = []
    for at, attempt in enumerate(job):
        first = attempt.lineage.first_count if attempt.progress.steps else None
        is_reset = (
            first is not None and attempt is not origin and first <= min(origin.lineage.first_count or 0, 1)
        )
        firsts.append(None if is_reset and not starts_anew(job, at) else first)
    return firsts


def _start(attempt: Attempt, after: float) -> float:
    """The start of its launcher, its process or its set-up: the earliest that follows `after`."""
    lineage, launch = attempt.lineage, attempt.meta.launches.get(0)
    known = [lineage.launched, lineage.process_started] if lineage.launched else []
    known.append(attempt.began_at - (launch.seconds if launch else 0.0))
    return next((at for at in known if at and after <= at <= attempt.began_at), min(after, attempt.began_at))


def _report(job: Job, at: int, firsts: list[int | None], starts: list[float]) -> AttemptReport:
    attempt, first, is_last = job[at], firsts[at], at == len(job) - 1
    progress, launch = attempt.progress, attempt.meta.launches.get(0)
    room_s = max((math.inf if is_last else starts[at + 1]) - attempt.steps_ended_at, 0.0)
    later = [firsts[index] for index in range(at + 1, len(job)) if job[index].progress.steps]
    counted, unrecorded_s = progress.counted, 0.0
    repeated: int | None = 0
    repeated_s = 0.0
    if later and progress.steps and (first is None or None in later):
        repeated = None
    elif later and first is not None:
        kept = min(count for count in later if count is not None) - first
        repeated = min(max(counted - kept, 0), counted)
        repeated_s = (progress.working_s - working_s_until(progress, kept)) * bool(repeated)
        if kept > counted and attempt.counts_per_s:  # It got further than its records show.
            counted, unrecorded_s = kept, min((kept - counted) / attempt.counts_per_s, room_s)
    warming_s = min(max(attempt.start_up_s - launch.seconds, 0.0), progress.working_s) if launch else 0.0
    repeated_s = min(max(repeated_s, 0.0), progress.working_s - warming_s)
    kept_s = progress.working_s - warming_s - repeated_s + unrecorded_s
    findings_s = kept_s * _share_of_findings(attempt)
    standing_s = (
        min(attempt.ended_at - attempt.steps_ended_at, room_s) - unrecorded_s if attempt.hang else 0.0
    )
    seconds = {
        USEFUL: kept_s - findings_s,
        "repeated": repeated_s,
        "start_up": attempt.began_at - starts[at] + warming_s,
        "checkpoints": progress.checkpoint_s,
        "hangs": progress.seconds - progress.checkpoint_s - progress.working_s + max(standing_s, 0.0),
        "findings": findings_s,
    }
    return AttemptReport(
        run_dir=str(attempt.path),
        state=attempt.state(is_last),
        ending=attempt.ending(is_last, progress.steps if first is None else first + counted),
        started=clock_time(starts[at]),
        start_s=round(starts[at] - starts[0], 3),
        wall_s=round(sum(seconds.values()), 3),
        world_size=attempt.meta.world_size,
        steps=counted or progress.steps,
        first_step=first,
        last_step=None if first is None else first + counted,
        repeated_steps=repeated,
        seconds={part: round(value, 3) for part, value in seconds.items()},
        faults=hosts_at_fault(attempt),
    )


def _share_of_findings(attempt: Attempt) -> float:
    """The share of the attempt's working time that warnings and temporary faults cost.

    Checkpoints and hangs are counted separately.
    """
    progress, lasting, passing = attempt.progress, 0.0, 0.0
    for finding in attempt.findings:
        if finding.phase != PHASES[CHECKPOINT] and rule_of(finding).costs_step_time:
            share = finding.cost_over_run or finding.cost or 0.0
            passing += share * bool(finding.until_step)
            lasting += share * finding.stands
    lost_s = lasting * progress.seconds + max(passing * progress.seconds - progress.stalled_s, 0.0)
    return min(lost_s / progress.working_s, 1.0) if progress.working_s else 0.0
