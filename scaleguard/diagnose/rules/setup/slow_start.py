"""Reports a job that spends much of its time before its steps begin."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ....analyse.functions import Time, samples_of
from ....analyse.run import Run
from ....analyse.wall_time import START_UP, start_up_s, wall_time_s
from ....records import wording
from ....records.report import Code
from ...code import as_code
from ...naming import by_function
from ...rule import Cause, Rule, where

MIN_SECONDS, MIN_SHARE_OF_JOB = 10.0, 0.3
MIN_NAMED_SHARE = 0.2
FIXES = {
    "imports": "`python -X importtime` shows which modules take the time. If none does, look at what your "
    "launch script does before it starts Python. If all are slow, put the environment on a local disk.",
    "setup": "Do that work once and keep its result, or do it lazily.",
    "rendezvous": "Start all ranks at the same time, and look at the logs of those that come last.",
    "compiling": "Keep torch.compile's cache between runs (TORCHINDUCTOR_CACHE_DIR).",
}


class SlowStart(Rule):
    name = "slow-start"
    costs_step_time = False
    detects = (
        "Start-up takes at least 10 s and 30% of the job: imports, set-up, the rendezvous, compiling, and "
        "what the first steps take beyond later ones. It names a function that set-up goes into. It is "
        "judged when the run has finished, since only then is the job's length known. Ordinary imports alone "
        "make it information."
    )
    matters = "More ranks do not shorten it, and every restart pays it again."
    fix = (
        "That depends on the part that took the time: a local disk for imports, keeping the result of the "
        "function that it names for set-up, or torch.compile's cache for compiling."
    )
    false_alarms = "A short trial of a job that will run for much longer."

    def check(self, run: Run) -> Iterator[Cause]:
        parts, launches = wall_time_s(run), run.meta.launches
        if not parts or run.meta.state != "finished" or launches[0].cut_short:
            return
        start_s, job_s = sum(parts[part] for part in START_UP), sum(parts.values())
        if start_s < max(MIN_SECONDS, MIN_SHARE_OF_JOB * job_s):
            return
        # Every job has to import its libraries.
        avoidable = {part: parts[part] for part in START_UP} | {"imports": launches[0].blocked_imports_s}
        # A launcher that starts the other ranks late, as Lightning's does, has rank 0 wait for their imports.
        others_s = max(
            (one.imports_s - one.blocked_imports_s for rank, one in launches.items() if rank), default=0
        )
        avoidable["rendezvous"] = max(avoidable["rendezvous"] - others_s, 0)
        avoidable_s = sum(avoidable.values())
        is_serious = avoidable_s >= MIN_SECONDS / 2 and avoidable_s >= MIN_SHARE_OF_JOB / 2 * job_s
        lost = avoidable if is_serious else {part: parts[part] for part in START_UP}
        lost_s = sum(lost.values())
        if ranks := _slow_ranks(run, lost_s):
            lost = _beyond_the_quickest(run, ranks[0])
        sentence, code = _functions(run, ranks, lost_s, start_s)
        listed = ", ".join(
            f"{part} {_seconds(parts[part])}" for part in START_UP if parts[part] >= 0.05 * start_s
        )
        if is_serious and wording.percent(avoidable_s / job_s) != wording.percent(start_s / job_s):
            listed += (
                f". Up to {_seconds(avoidable_s)} of that can be saved, since the rest is ordinary importing"
            )
        yield Cause(
            ranks=ranks,
            cost=avoidable_s / job_s if is_serious else None,
            bound="at most",
            at_least="warning" if is_serious else "info",
            message=f"Start-up took {_seconds(start_s)} of this job's {_seconds(job_s)}, which is "
            f"{wording.percent(start_s / job_s)}: {listed}.{sentence}",
            evidence={"start_up_s": start_s, "job_s": job_s},
            code=code,
            fix=_fix(lost, code),
        )


def _fix(lost: dict[str, float], code: list[Code]) -> str:
    """The fix for the part that took longest, and then for any other part that took half as long."""
    fixes = dict(FIXES)
    if code:
        fixes["setup"] = (
            f"Start at {code[0].function} ({Path(code[0].file).name}:{code[0].line}). {FIXES['setup']}"
        )
    longest = sorted(lost, key=lambda part: -lost[part])
    return " ".join(fixes[part] for part in longest if lost[part] >= lost[longest[0]] / 2)


def _seconds(seconds: float) -> str:
    return wording.milliseconds(1000 * seconds)


def _slow_ranks(run: Run, lost_s: float) -> list[int]:
    """The ranks that the others have waited for, the slowest first."""
    own_s = {rank: launch.own_s for rank, launch in run.meta.launches.items()}
    quickest_s = min(own_s.values())
    return sorted(
        (rank for rank in own_s if own_s[rank] - quickest_s >= lost_s / 2), key=lambda rank: -own_s[rank]
    )


def _own_parts(run: Run, rank: int) -> dict[str, float]:
    """A rank's start-up without its waiting for other ranks."""
    parts = start_up_s(run, rank)
    parts["setup"] -= run.meta.launches[rank].waiting_s
    del parts["rendezvous"]
    return parts


def _beyond_the_quickest(run: Run, rank: int) -> dict[str, float]:
    quickest = _own_parts(run, min(run.meta.launches, key=lambda one: run.meta.launches[one].own_s))
    return {part: max(seconds - quickest[part], 0) for part, seconds in _own_parts(run, rank).items()}


def _functions(run: Run, ranks: list[int], lost_s: float, start_s: float) -> tuple[str, list[Code]]:
    """The functions that set-up goes into, on the slowest of `ranks` or else on rank 0."""
    rank = ranks[0] if ranks else 0
    launch, setup_ms = run.meta.launches[rank], 1000 * _own_parts(run, rank)["setup"]
    found = by_function({one.frames: Time(1000 * one.seconds) for one in launch.stacks}, [], only_new=False)
    # The samples include the warm-up steps, and what every step takes is no part of the start-up.
    usual_ms: Counter[tuple[str, str]] = Counter()
    for stacks in samples_of(run.meta.profiles, [rank]).by_phase.values():
        for named in by_function(stacks, [], only_new=False):
            usual_ms[named.frame.function, named.frame.file] += round(named.time.ms * run.warmup.steps[rank])
    for named in found:
        named.time.ms = min(named.time.ms - usual_ms[named.frame.function, named.frame.file], setup_ms)
    found = [named for named in found if named.time.ms / 1000 >= MIN_NAMED_SHARE * lost_s]
    if not found:
        unseen = (
            " Most of the set-up came before ScaleGuard was made; `scaleguard run` names its functions too."
        )
        return unseen * (launch.unsampled_s >= lost_s / 2), []
    found.sort(key=lambda named: -named.time.ms)
    sentence = f" {_seconds(found[0].time.ms / 1000)}{where(run, ranks)} went into {found[0].with_caller}."
    return sentence, [as_code(named, 1000 * start_s) for named in found]
