"""Finds the functions in which time is lost, and decides whether the code or the machine is at fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ..analyse.functions import Samples, Time, samples_of
from ..analyse.run import Run
from ..records import wording
from ..records.phases import COMPUTE, DATA, PHASES
from ..records.report import Code, FunctionTime
from ..records.stacks import RIVALS, WORKERS
from .model.claims import Loss
from .naming import Named, by_function, other_phases

# A function is named from this many samples on, and from this share of the time in question.
MIN_SAMPLES, MIN_SHARE = 4, 0.1
# Code is at fault if what only the culprit runs makes up this much of its extra time.
MOST_OF_EXTRA = 0.4
# A slow machine cannot make a phase this many times as long, so beyond it the peers' samples are not needed.
BEYOND_SLOWNESS = 5
MAX_NAMED, MAX_SHOWN_A_PHASE = 5, 6


@dataclass(frozen=True)
class Functions:
    """What the stack samples say of a loss."""

    code: list[Code] = field(default_factory=list)
    sentence: str = ""
    first: str = ""  # the function that `sentence` is about
    start: str = ""  # where to begin with the fix
    library_start: str = ""  # the same for a library's function, used only where there is no better advice
    # This is set where the samples were compared with others. It is "unknown" where there were too few.
    at_fault: Literal["code", "machine", "unknown"] | None = None

    @property
    def evidence(self) -> dict[str, str]:
        return {"at_fault": self.at_fault} if self.at_fault in ("code", "machine") else {}

    def fix(self, general: str) -> str:
        return f"{self.start} {general}".strip() or self.library_start


def functions_in(loss: Loss, ranks: Sequence[int], phase: int, first_step: int = 1) -> Functions:
    """The largest functions of a phase, or of the loader's workers."""
    own, place = _sampled(loss, ranks, phase, first_step)
    # The rank's own stack shows only that it waits for the workers.
    if place == DATA and loss.run.facts().loader.workers:
        return Functions()
    return _naming(main_functions(own, place), own.total(place).ms, place == WORKERS, "")


def rival_functions(run: Run, ranks: Sequence[int]) -> Functions:
    """The largest functions of the other threads that were seen to hold the GIL."""
    samples = samples_of(run.meta.profiles, ranks)
    return _naming(main_functions(samples, RIVALS), samples.total(RIVALS).ms, False, "")


def functions_beside_peers(loss: Loss, ranks: Sequence[int], phase: int, extra_ms: float) -> Functions:
    """The functions that only `ranks` run. The clocks have measured `extra_ms` more for them in all."""
    own, place = _sampled(loss, ranks, phase)
    usual = samples_of(loss.run.meta.profiles, _peers(loss.run, ranks), loss.since_step, loss.until_step)
    return _compared(own, usual, place, extra_ms, "which the other ranks do not run", "on the other ranks")


def functions_beside_the_past(loss: Loss, ranks: Sequence[int], phase: int) -> Functions:
    """The functions that did not run before the loss began."""
    own, place = _sampled(loss, ranks, phase)
    usual = samples_of(loss.run.meta.profiles, ranks, 1, _last_whole_period(loss.run, ranks, loss.since_step))
    return _compared(own, usual, place, 0, "which did not run before", "before")


def is_on_device(run: Run, phase: int) -> bool:
    """Whether the phase is timed on a GPU, in which case the host's stacks cannot explain its slowness."""
    return run.facts().clock != "host" and phase in COMPUTE


def _sampled(loss: Loss, ranks: Sequence[int], phase: int, first_step: int = 1) -> tuple[Samples, int]:
    """The samples of `ranks` while the loss lasted, and the place in them that stands for `phase`."""
    own = samples_of(loss.run.meta.profiles, ranks, max(loss.since_step, first_step), loss.until_step)
    return own, WORKERS if phase == DATA and own.total(WORKERS).samples >= MIN_SAMPLES else phase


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
            beside = peers_ms.get((frame.function, frame.file), 0.0) if theirs.steps else None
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
    return run.mesh.stages.peers(ranks, run.world_size)


def _last_whole_period(run: Run, ranks: Sequence[int], before_step: int) -> int:
    profile = next((run.meta.profiles[rank] for rank in ranks if rank in run.meta.profiles), None)
    # A period also holds the beginning of the step after its last.
    ends = [period.first_step + period.steps - 1 for period in profile.periods] if profile else []
    return max((end for end in ends if end + 1 < before_step), default=0)


def _compared(
    own: Samples, usual: Samples, phase: int, measured_ms: float, aside: str, than: str
) -> Functions:
    """Names the functions that are in `own` and not in `usual`, and says whether code or machine is at fault.

    `usual` are the samples of the peers, or those from before a change.
    """
    if not own.by_phase and not usual.by_phase:
        return Functions()
    slow, normal = own.total(phase), usual.total(phase)
    # The measured difference is more reliable than one estimated from a few samples.
    extra_ms = max(slow.ms - normal.ms, measured_ms / 2 * (phase != WORKERS))
    elsewhere = [usual.by_phase.get(phase, {}), *other_phases(usual, phase)]
    could_be_slowness = slow.ms < BEYOND_SLOWNESS * normal.ms or not usual.steps
    unseen = by_function(own.by_phase.get(phase, {}), elsewhere, only_new=True)
    new = [
        named
        for named in unseen
        if named.time.samples >= MIN_SAMPLES
        and named.time.ms >= MIN_SHARE * extra_ms
        # If the peers ran this function too, at least MIN_SAMPLES of their samples would show it.
        and (not could_be_slowness or normal.samples * named.time.ms / slow.ms >= MIN_SAMPLES)
    ]
    if new and sum(named.time.ms for named in new) >= MOST_OF_EXTRA * extra_ms > 0:
        return replace(_naming(new, extra_ms, phase == WORKERS, aside), at_fault="code")
    if phase not in COMPUTE:
        return Functions()
    may_be_code = bool(unseen) and unseen[0].time.ms >= MOST_OF_EXTRA * extra_ms
    if may_be_code or min(slow.samples, normal.samples) < 2 * MIN_SAMPLES:
        return Functions(at_fault="unknown")
    return Functions(sentence=f"The same code runs as {than}, only more slowly.", at_fault="machine")


def _naming(found: list[Named], of_ms: float, in_workers: bool, aside: str) -> Functions:
    if not found:
        return Functions()
    of_ms = max(of_ms, sum(named.time.ms for named in found))
    found = sorted(found[:MAX_NAMED], key=lambda named: not named.frame.own)
    first, largest = found[0], max(found, key=lambda named: named.time.ms)
    parts = filter(None, [first.with_caller, aside])
    whose = "the loader workers' time" if in_workers else "the extra time" if aside else "that time"
    message = f"{wording.percent(first.time.ms / of_ms)} of {whose} goes into {', '.join(parts)}"
    message += f"; it {doing}." if (doing := _doing(first.time)) else "."
    if largest is not first:
        message += f" {wording.percent(largest.time.ms / of_ms)} goes into {largest.frame}."
    named = Functions([as_code(one, of_ms) for one in found], message, str(first.frame))
    is_blocked = activity(first.time) == "blocked"
    if first.frame.own:
        advice = "find what it waits for" if is_blocked else "make it cheaper or keep its result"
        return replace(named, start=f"Start at {first.frame}: {advice}.")
    advice = "find what that waits for" if is_blocked else "have it do so less often"
    if first.caller:
        return replace(named, library_start=f"Start at {first.caller}, which calls {first.frame}: {advice}.")
    return replace(named, library_start=f"Find what in your code leads to {first.frame}, and {advice}.")


def as_code(named: Named, of_ms: float) -> Code:
    frame, share = named.frame, round(min(named.time.ms / of_ms, 1), 3)
    return Code(
        function=frame.function,
        file=frame.file,
        line=frame.line,
        share=share,
        own=frame.own,
        activity=activity(named.time),
    )


def _holds_the_gil(time: Time) -> bool:
    return time.in_python > time.samples / 2


def activity(time: Time) -> Literal["computing", "blocked"] | None:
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
    return doing[activity(time)]
