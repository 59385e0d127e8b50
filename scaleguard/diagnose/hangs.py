"""Explains a hang from where each rank is."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from msgspec.structs import replace

from ..records import wording
from ..records.packet import RENDEZVOUS, SOME_COLLECTIVE, Rendezvous, Stall, Status
from ..records.report import HANG, Code, Finding
from ..records.stacks import OWN_MARK
from .rendezvous import why_they_do_not_meet, why_torchrun_waits

# A finding keeps this many groups of equal stacks.
MAX_STACKS = 8
# A longer hang is given in minutes or hours.
MAX_IN_SECONDS = 600


def explain(stall: Stall, hosts: Mapping[int, str]) -> Finding:
    hang = _described(stall, hosts)
    step = max(min(group.status.step for group in stall.groups), 1)
    if (resumed_s := stall.resumed_after_s) is not None:
        return replace(
            hang,
            severity="info",
            since_step=step,
            until_step=step,
            message=f"Progress resumed after {_seconds(resumed_s)}. While it was stuck: "
            + wording.sentence(hang.message),
            evidence=hang.evidence | {"resumed_after_s": round(resumed_s, 1)},
        )
    idle_s = max(hang.evidence["idle_s"], stall.lasted_s)
    joint = ", and" if stall.alone and not stall.rendezvous else "."
    return replace(
        hang,
        since_step=step,
        message=f"No progress for {_seconds(idle_s)}{joint} {hang.message}",
        evidence=hang.evidence | {"idle_s": round(idle_s, 1)},
    )


def cause_of(stall: Stall, hosts: Mapping[int, str]) -> str:
    """The first sentence of the explanation, which does not say how long the hang has lasted."""
    return wording.sentence(_described(stall, hosts).message.partition(". ")[0].rstrip(".")) + "."


def is_the_same_hang(one: Finding, other: Finding) -> bool:
    """Whether two findings differ only in how long the hang had lasted."""
    timeless = [(f.rule, f.since_step, f.ranks, f.evidence | {"idle_s": 0}) for f in (one, other)]
    return timeless[0] == timeless[1]


def _described(stall: Stall, hosts: Mapping[int, str]) -> Finding:
    """The finding with its hosts and lines of code, and with a message that begins at the cause."""
    statuses = {rank: group.status for group in stall.groups for rank in group.ranks}
    if stall.rendezvous:
        hang = _in_rendezvous(stall, stall.rendezvous, statuses)
    elif stall.alone:
        [(rank, status)] = statuses.items()
        hang = _seen_alone(rank, status, stall.alone, stall.blames_rank_0)
    else:
        hang = _seen_together(statuses, stall.silent, hosts, stall.absent)
    # Without a culprit, the hosts and the line describe the whole job, so every rank must have been seen.
    subjects = hang.ranks or ([] if stall.alone or stall.absent else sorted(statuses))
    seen = [statuses[rank] for rank in subjects if rank in statuses]
    lines = {status.worker_place or status.place for status in seen}
    place: dict[str, object] = {"hosts": list(dict.fromkeys(filter(None, map(hosts.get, subjects))))}
    if len(lines) == 1 and (line := lines.pop()):
        place["line"] = str(line)
    frames = dict.fromkeys(
        frame
        for status in seen or statuses.values()
        for frame in (status.worker_place, status.place)
        if frame
    )
    code = [Code(function=one.function, file=one.file, line=one.line, share=1.0) for one in frames]
    return replace(hang, code=code[:MAX_STACKS], evidence=hang.evidence | place)


def _seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < MAX_IN_SECONDS else wording.duration(seconds)


def _seen_together(
    statuses: Mapping[int, Status],
    silent: Sequence[int],
    hosts: Mapping[int, str],
    absent: Sequence[int],
) -> Finding:
    """Explains a hang from the statuses of the ranks that still answer, and of those that failed.

    `silent` are the ranks that answered once and no longer do. `absent` are those that never did.
    """
    live = {
        rank: status for rank, status in sorted(statuses.items()) if not status.finished and not status.failed
    }
    finished = [rank for rank, status in statuses.items() if status.finished and not status.failed]
    failed = sorted(rank for rank, status in statuses.items() if status.failed)
    waiting = _waiting(live)
    elsewhere = [rank for rank in live if rank not in waiting]

    def named(ranks: Sequence[int]) -> str:
        places = wording.listed(dict.fromkeys(hosts[rank] for rank in ranks if rank in hosts))
        return wording.sentence(wording.ranks(ranks)) + (f" ({places})" if places else "")

    known = {rank: status for rank, status in live.items() if status.collective != SOME_COLLECTIVE}
    culprits: Sequence[int] = []
    outside = next((status.stage for status in live.values() if status.stage), None)
    phase = None
    if failed:
        kind, culprits = "silent", sorted({*failed, *silent})
        cause = f"{named(failed)} left training with an exception, and the others were not told."
        fix = (
            "Read that rank's traceback, and let the exception end its process so that the launcher stops "
            "the job."
        )
    elif silent:
        kind, culprits = "silent", silent
        cause = f"{named(silent)} stopped answering: dead, frozen, or in native code that holds the GIL."
        fix = (
            "Look at that machine's logs for a crash or an out-of-memory kill; `py-spy dump` shows a frozen "
            "process."
        )
    elif not elsewhere and (skippers := _skipped_alone(statuses)):
        kind, culprits = "skipped-backward", list(skippers)
        epoch, batch = skippers[culprits[0]]
        cause = (
            f"{named(culprits)} ran no backward pass for a batch that the others trained on: batch {batch:,} "
            f"of epoch {epoch:,}{f' on rank {culprits[0]}' * (len(culprits) > 1)}, counting from 0. So the "
            "others wait for a gradient reduction that never comes."
        )
        fix = "Skip a batch on all ranks or on none: all-reduce the decision before any rank acts on it."
    elif not elsewhere and not outside and (finished or _unequal_batches(live)):
        kind = "batch-counts"
        culprits = finished or _fewest_batches(live)
        cause = f"The ranks have different batch counts: r{named(culprits)[1:]} ran out first."
        fix = (
            "Give every rank the same number of batches (DistributedSampler, drop_last, a fixed epoch "
            "length), or use Join."
        )
    elif elsewhere and (waiting or finished):
        kind, culprits, phase = "stuck-rank", elsewhere, live[elsewhere[0]].phase
        place = "GPU kernel" if live[elsewhere[0]].device_stuck else "loader" if phase == "data" else "code"
        cause = (
            f"{named(elsewhere)} {wording.agree(elsewhere, 'is stuck in its', 'are stuck in their')} own "
            f"{place}{_at(live[elsewhere[0]])}."
        )
        fix = "Start from the innermost frames of that rank's stack."
    elif absent and (elsewhere or len(_grouped(live, _collective)) <= 1):
        kind = "unseen-ranks"
        cause = "The cause may lie with a rank that cannot be seen."
        fix = "Add the callback or attach the handler on every rank. For now, `py-spy dump` shows the others."
    elif elsewhere:
        kind, phase = "stuck-everywhere", live[elsewhere[0]].phase
        cause = "No rank is seen waiting in a collective."
        if len(live) == 1:
            place = "loader" if phase == "data" else "code"
            cause = f"The process is stuck in its own {place}{_at(live[elsewhere[0]])}."
        if live[elsewhere[0]].device_stuck:
            cause = "The GPU is stuck in a kernel, or in a collective that cannot be timed."
        fix = "Start from the stacks."
    elif len(groups := _grouped(known, _collective)) > 1:
        kind = "different-collectives"
        # With a clear majority, the few that went elsewhere are the ones to look at.
        if 2 * len(groups[0]) > len(live):
            culprits = [rank for group in groups[1:] for rank in group]
        cause = "The ranks are in different collectives, so none can finish."
        fix = (
            "Make every rank call the same collectives in the same order: look for a sync under `if rank == "
            "0`."
        )
    else:
        kind, phase = "same-collective", "comm"
        cause = "All ranks are in the same collective, which points at the network."
        fix = "Check the links between the hosts (`scaleguard probe`), firewalls, and NCCL_DEBUG=INFO."
    if absent:
        cause += (
            f" Nothing is heard from {wording.ranks(absent)}, which may have exited or may not run "
            "ScaleGuard."
            if outside
            else f" ScaleGuard does not run on {wording.ranks(absent)}."
        )
    idle_s = min((status.idle_s for status in live.values()), default=0)
    if overdue := next((status for status in live.values() if status.is_overdue), None):
        idle_s = overdue.idle_s
        cause += f" The process group's timeout will end the job after {overdue.timeout_s:.0f} s."
    places = [_place(ranks, live[ranks[0]], ranks[0] in waiting) for ranks in _grouped(live, _position)]
    return Finding(
        rule=HANG,
        severity="critical",
        ranks=sorted(culprits),
        phase=None if outside and phase == "other" else phase,
        message=" ".join([cause, *places[: wording.MAX_LISTED]]),
        evidence={
            "kind": kind,
            **(
                {"stage": live[culprits[0]].stage if culprits and culprits[0] in live else outside}
                if outside
                else {}
            ),
            "idle_s": round(idle_s, 1),
            "waiting": sorted(waiting),
            "elsewhere": elsewhere,
            "silent": list(silent),
            "finished": finished,
            "failed": failed,
            "absent": list(absent),
            "positions": [
                {"ranks": ranks, "step": s.step, "phase": s.phase, "collective": s.collective}
                for ranks in _grouped(live, _position)
                for s in [live[ranks[0]]]
            ],
            "stacks": _stacks(live, culprits),
        },
        fix=fix,
    )


def _seen_alone(rank: int, status: Status, why: str, blames_rank_0: bool) -> Finding:
    """A hang as one rank sees it when rank 0 cannot be asked. `why` says what became of rank 0."""
    is_stuck_itself = bool(status.stage) and not status.collective
    return Finding(
        rule=HANG,
        severity="critical",
        ranks=[0] if blames_rank_0 else [rank] if is_stuck_itself else [],
        message=f"{why}. {_place([rank], status, bool(status.collective))}",
        evidence={
            "kind": "no-lead",
            "idle_s": round(status.idle_s, 1),
            "stacks": _stacks({rank: status}, []),
        },
        fix="Start from the innermost frames of that rank's stack."
        if is_stuck_itself
        else "Look at rank 0's machine and logs first, then compare the other ranks' hang files.",
    )


def _in_rendezvous(stall: Stall, rendezvous: Rendezvous, statuses: Mapping[int, Status]) -> Finding:
    # A rank that has left the rendezvous again, as under NCCL, has arrived too.
    missing = sorted({*stall.absent, *stall.silent})
    if waiting := [rank for rank, status in statuses.items() if status.stage == RENDEZVOUS]:
        cause, fix, culprits = why_they_do_not_meet(rendezvous, missing)
        cause = f"{_place(waiting, statuses[waiting[0]], False)} {cause}"
    else:
        (cause, fix), culprits = why_torchrun_waits(rendezvous), []
    idle_s = min(status.idle_s for status in statuses.values())
    return Finding(
        rule=HANG,
        severity="critical",
        ranks=culprits,
        message=cause,
        evidence={
            "kind": "rendezvous",
            "stage": RENDEZVOUS,
            "idle_s": round(idle_s, 1),
            "waiting": sorted(statuses),
            "absent": missing,
            "variables": rendezvous.variables,
            "stacks": _stacks(statuses, []),
        },
        fix=fix,
    )


def _at(status: Status) -> str:
    if status.worker_place:
        return f": a worker stands in {status.worker_place}"
    return f", in {status.place}" if status.place else ""


def _position(status: Status) -> Hashable:
    return status.step, status.stage, status.phase, status.collective


def _collective(status: Status) -> Hashable:
    return status.collective, status.group, status.enqueued


def _grouped(statuses: Mapping[int, Status], key: Callable[[Status], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for rank, status in statuses.items():
        groups.setdefault(key(status), []).append(rank)
    return sorted(groups.values(), key=len, reverse=True)


def _waiting(live: Mapping[int, Status]) -> set[int]:
    """The ranks that wait for another one.

    A GPU that is stuck outside any timed collective is assumed to be in an untimed one if some other rank is
    stuck on its host, with its own GPU idle.
    """
    on_a_host = any(not status.collective and not status.device_stuck for status in live.values())
    return {rank for rank, status in live.items() if status.collective or (status.device_stuck and on_a_host)}


def _skipped_alone(statuses: Mapping[int, Status]) -> dict[int, tuple[int, int]]:
    """The ranks that have skipped more batches than others, each with one that those did not skip.

    A loop that takes two batches for each step seems to skip one in every step, which tells nothing.
    """
    fewest = min(statuses.values(), key=lambda status: status.skipped)
    is_habit = fewest.skipped >= fewest.step - 1 > 0
    in_backward = [one.epoch for one in statuses.values() if one.phase == "backward" and not one.finished]
    found = {}
    for rank, status in sorted(statuses.items()):
        own = [place for place in status.last_skipped if place not in fewest.last_skipped]
        # A skip is harmless within an accumulation. It is the cause only if the rank has gone on alone.
        is_ahead = (
            (status.finished or status.phase != "backward")
            and bool(in_backward)
            and status.epoch >= max(in_backward)
        )
        if status.skipped > fewest.skipped and own and is_ahead and not is_habit:
            found[rank] = own[-1]
    return found


def _unequal_batches(live: Mapping[int, Status]) -> bool:
    # Hosts run ahead of their GPUs by different amounts, which says nothing if all GPUs are at one place.
    if all(status.runs_ahead for status in live.values()) and len(_grouped(live, _collective)) == 1:
        return False
    return len({(status.epoch, status.step) for status in live.values()}) > 1 and bool(_fewest_batches(live))


def _fewest_batches(live: Mapping[int, Status]) -> list[int]:
    """Ranks that have left an epoch in which others still have batches."""
    earliest = min(status.epoch for status in live.values())
    return [rank for rank, status in live.items() if status.epoch > earliest]


def _place(ranks: Sequence[int], status: Status, waiting: bool) -> str:
    during = status.stage or status.phase
    doing = f"{wording.agree(ranks, 'is', 'are')} in {during}"
    if waiting:
        doing = f"{wording.agree(ranks, 'waits')} in {status.collective or 'a collective'}, during {during}"
    step = "" if status.stage else f", at step {status.step:,}"
    line = f", under {status.place}" if status.place else ""
    return f"{wording.sentence(wording.ranks(ranks))} {doing}{step}{line}."


def _stacks(live: Mapping[int, Status], first: Sequence[int]) -> list[dict[str, object]]:
    groups = sorted(
        _grouped(live, lambda status: (status.stack, status.worker_stack)), key=set(first).isdisjoint
    )
    return [
        {"ranks": ranks, **_frames(frames), **extra}
        for ranks in groups[:MAX_STACKS]
        for frames, extra in ((live[ranks[0]].worker_stack, {"worker": True}), (live[ranks[0]].stack, {}))
        if frames or not extra
    ]


def _frames(stack: Sequence[str]) -> dict[str, object]:
    """The frames without their marks, and under "own" the indices of the user's, if there are any."""
    own = [at for at, frame in enumerate(stack) if frame.startswith(OWN_MARK)]
    return {"frames": [frame.removeprefix(OWN_MARK) for frame in stack], **({"own": own} if own else {})}
