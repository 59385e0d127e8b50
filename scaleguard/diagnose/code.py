"""Gives a finding about time the functions that the time goes into, and tells code from machine."""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from ..analyse.functions import Samples, Time, samples_of
from ..analyse.run import Run
from ..records import wording
from ..records.phases import COMPUTE, DATA, OTHER, PHASES, TO_DEVICE
from ..records.report import Code, Finding, FunctionTime
from ..records.stacks import WORKERS
from .naming import Named, by_function, other_phases

NAMING_RULES = ("straggler", "slowdown", "slow-callback", "input-bound", "host-bound")
# A function is named from this many samples on, and from this share of the time in question.
MIN_SAMPLES, MIN_SHARE = 4, 0.1
# Code is at fault if what only the culprit runs makes up this much of its extra time.
MOST_OF_EXTRA = 0.4
# A machine does not make a phase this many times as long, so the peers need no samples in it to compare.
BEYOND_SLOWNESS = 5
MAX_NAMED, MAX_SHOWN_A_PHASE = 5, 6
UNDECIDED_FIX = (
    "There are too few stack samples yet to tell that rank's code from its machine. The report of a longer "
    "run says which it is."
)


def with_code(run: Run, finding: Finding) -> Finding:
    if (
        finding.rule not in NAMING_RULES
        or not finding.cost
        or finding.phase not in PHASES
        or not run.meta.profiles
    ):
        return finding
    # The fix for samples that are thrown away is to make fewer, however they are made.
    if finding.explained_by is not None or finding.evidence.get("cause") == "discarded-samples":
        return finding
    first, creeps = finding.since_step or 1, "slope_ms_per_step" in finding.evidence
    ranks, phase = finding.ranks or range(run.world_size), PHASES.index(finding.phase)
    own = samples_of(run.meta.profiles, ranks, max(first, run.steps // 2 * creeps), finding.until_step)
    in_workers = phase == DATA and own.total(WORKERS).samples >= MIN_SAMPLES
    place = WORKERS if in_workers else phase
    if finding.rule == "straggler":
        usual = samples_of(run.meta.profiles, _peers(run, ranks), first, finding.until_step)
    elif finding.rule == "slowdown" and not creeps:
        usual = samples_of(run.meta.profiles, ranks, 1, _last_whole_period(run, ranks, first))
    else:
        return _naming(finding, main_functions(own, place), own.total(place).ms, in_workers, "")
    # A GPU that is slow by itself shows nothing of that in its host's stacks.
    on_device = run.facts().clock != "host" and phase in COMPUTE and not finding.evidence.get("on_host")
    return (
        finding if on_device or "input_ratio" in finding.evidence else _compared(finding, own, usual, place)
    )


def main_functions(samples: Samples, phase: int) -> list[Named]:
    least_ms = MIN_SHARE * samples.total(phase).ms
    found = by_function(samples.by_phase.get(phase, {}), other_phases(samples, phase), only_new=False)
    return [named for named in found if named.time.samples >= MIN_SAMPLES and named.time.ms >= least_ms]


def function_times(run: Run, culprits: Sequence[int]) -> list[FunctionTime]:
    """Each phase's measured time, shared out among its functions as the samples are."""
    ranks, host = list(culprits) or list(range(run.world_size)), run.column("host_phases")
    phases_ms, peers = run.phases_ms if host is None else host, _peers(run, ranks)
    own, theirs = (samples_of(run.meta.profiles, some) for some in (ranks, peers))

    def shared_out(samples: Samples, some: list[int], phase: int) -> list[tuple[Named, float]]:
        found = by_function(samples.by_phase.get(phase, {}), other_phases(samples, phase), only_new=False)
        scale = float(phases_ms[some, phase].mean()) / (samples.total(phase).ms or 1) if found else 0
        return [(named, round(named.time.ms * scale, 3)) for named in found]

    times = []
    for phase in sorted(own.by_phase.keys() & range(len(PHASES))):
        peers_ms = {(n.frame.function, n.frame.file): ms for n, ms in shared_out(theirs, peers, phase)}
        for named, ms in shared_out(own, ranks, phase)[:MAX_SHOWN_A_PHASE]:
            frame = named.frame
            beside = peers_ms.get((frame.function, frame.file), 0.0) if theirs.by_phase else None
            times.append(
                FunctionTime(
                    phase=PHASES[phase],
                    function=frame.function,
                    file=frame.file,
                    line=frame.line,
                    ms=ms,
                    peers_ms=beside,
                )
            )
    return times


def _peers(run: Run, ranks: Sequence[int]) -> list[int]:
    return sorted(set(range(run.world_size)) - set(ranks))


def _last_whole_period(run: Run, ranks: Sequence[int], before_step: int) -> int:
    profile = next((run.meta.profiles[rank] for rank in ranks if rank in run.meta.profiles), None)
    # A period also holds the beginning of the step after its last.
    ends = [period.first_step + period.steps - 1 for period in profile.periods] if profile else []
    return max((end for end in ends if end + 1 < before_step), default=0)


def _compared(finding: Finding, own: Samples, usual: Samples, phase: int) -> Finding:
    """`usual` are the samples of the peers, or those from before a change."""
    slow, normal = own.total(phase), usual.total(phase)
    extra_ms = slow.ms - normal.ms
    if phase != WORKERS and "rank_ms" in finding.evidence:  # The clocks know the gap better than few samples.
        measured_ms = finding.evidence["rank_ms"] - finding.evidence["peers_ms"]
        extra_ms = max(extra_ms, measured_ms / 2)
    elsewhere = [usual.by_phase.get(phase, {}), *other_phases(usual, phase)]
    could_be_slowness = slow.ms < BEYOND_SLOWNESS * normal.ms or not usual.by_phase
    unseen = by_function(own.by_phase.get(phase, {}), elsewhere, only_new=True)
    new = [
        named
        for named in unseen
        if named.time.samples >= MIN_SAMPLES
        and named.time.ms >= MIN_SHARE * extra_ms
        # Had the peers run it as well, they would have been seen in it so often.
        and (not could_be_slowness or normal.samples * named.time.ms / slow.ms >= MIN_SAMPLES)
    ]
    is_straggler = finding.rule == "straggler"
    if new and sum(named.time.ms for named in new) >= MOST_OF_EXTRA * extra_ms > 0:
        aside = "which the other ranks do not run" if is_straggler else "which did not run before"
        finding = replace(finding, evidence=finding.evidence | {"at_fault": "code"})
        blames_hardware = not is_straggler or phase in (*COMPUTE, TO_DEVICE, OTHER)
        blames_hardware &= not finding.evidence.get("on_host")
        return _naming(
            replace(finding, fix="") if blames_hardware else finding, new, extra_ms, phase == WORKERS, aside
        )
    if phase not in COMPUTE or "memory_grows" in finding.evidence:
        return finding
    may_be_code = bool(unseen) and unseen[0].time.ms >= MOST_OF_EXTRA * extra_ms
    if may_be_code or min(slow.samples, normal.samples) < 2 * MIN_SAMPLES:
        return replace(finding, fix=UNDECIDED_FIX) if is_straggler else finding
    than = "on the other ranks" if is_straggler else "before"
    message = f"{finding.message} The same code runs as {than}, only more slowly."
    return replace(finding, message=message, evidence=finding.evidence | {"at_fault": "machine"})


def _naming(finding: Finding, found: list[Named], of_ms: float, in_workers: bool, aside: str) -> Finding:
    if not found:
        return finding
    of_ms = max(of_ms, sum(named.time.ms for named in found))
    found = sorted(found[:MAX_NAMED], key=lambda named: not named.frame.own)
    first, largest = found[0], max(found, key=lambda named: named.time.ms)
    parts = filter(None, [first.with_caller, aside])
    whose = "the loader workers' time" if in_workers else "the extra time" if aside else "that time"
    message = f"{wording.percent(first.time.ms / of_ms)} of {whose} goes into {', '.join(parts)}"
    message += f"; it {doing}." if (doing := _doing(first.time)) else "."
    if largest is not first:
        message += f" {wording.percent(largest.time.ms / of_ms)} goes into {largest.frame}."
    if _activity(first.time) == "blocked":
        start = f"Start at {first.frame}: find what it waits for."
    elif first.frame.own:
        start = f"Start at {first.frame}: make it cheaper or keep its result."
    else:  # A user cannot edit a library's function.
        start = "" if finding.fix else f"Find what calls {first.frame}, and have it do so less often."
    return replace(
        finding,
        message=f"{finding.message} {message}",
        fix=f"{start} {finding.fix}".strip(),
        code=[as_code(named, of_ms) for named in found],
    )


def as_code(named: Named, of_ms: float) -> Code:
    frame, share = named.frame, round(min(named.time.ms / of_ms, 1), 3)
    return Code(
        function=frame.function,
        file=frame.file,
        line=frame.line,
        share=share,
        own=frame.own,
        activity=_activity(named.time),
    )


def _holds_the_gil(time: Time) -> bool:
    return time.in_python > time.samples / 2


def _activity(time: Time) -> Literal["computing", "blocked"] | None:
    if _holds_the_gil(time):
        return "computing"
    if not (asked := time.running + time.blocked):
        return None
    return (
        "blocked"
        if (time.samples - time.in_python) * time.blocked / asked > time.samples / 2
        else "computing"
    )


def _doing(time: Time) -> str:
    if _holds_the_gil(time):
        return "computes in Python, holding the GIL"
    doing = {
        "computing": "computes in native code",
        "blocked": "is blocked, as in a sleep, a lock or I/O",
        None: "",
    }
    return doing[_activity(time)]
