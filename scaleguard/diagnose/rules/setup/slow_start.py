"""Much of the job goes by before its steps begin."""

from collections.abc import Iterator
from pathlib import Path

from ....analyse.functions import Time
from ....analyse.run import Run
from ....analyse.wall_time import START_UP, wall_time_s
from ....records import wording
from ....records.launch import Launch
from ....records.report import Code
from ...code import as_code
from ...naming import by_function
from ...rule import Cause, Rule, where

MIN_SECONDS, MIN_SHARE_OF_JOB = 10.0, 0.3
MIN_NAMED_SHARE = 0.2
FIXES = {
    "imports": "Put the Python environment on a local disk, import less, and look at what a launch script "
    "does before it starts Python.",
    "setup": "Do that work once and keep its result, or do it lazily.",
    "rendezvous": "Start all ranks at the same time, and look at the logs of those that come last.",
    "compiling": "Keep torch.compile's cache between runs (TORCHINDUCTOR_CACHE_DIR).",
}


class SlowStart(Rule):
    name = "slow-start"
    costs_step_time = False
    detects = (
        "Start-up takes at least 10 s and 30% of the job: imports, set-up, the rendezvous, compiling, and "
        "what the first steps take beyond later ones. It names the function. It is judged when the run has "
        "finished, since only then is the job's length known. Ordinary imports alone make it information."
    )
    matters = "More ranks do not shorten it, and every restart pays it again."
    fix = "Start at the function that it names: do that work once and keep its result."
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
        avoidable_s, largest = sum(avoidable.values()), max(avoidable, key=avoidable.__getitem__)
        is_serious = avoidable_s >= MIN_SECONDS / 2 and avoidable_s >= MIN_SHARE_OF_JOB / 2 * job_s
        ranks = _slow_ranks(run, avoidable_s)
        sentence, code = _functions(
            launches[ranks[0] if ranks else 0], avoidable_s, start_s, where(run, ranks)
        )
        listed = ", ".join(
            f"{part} {_seconds(parts[part])}" for part in START_UP if parts[part] >= 0.05 * start_s
        )
        if is_serious and avoidable_s < 0.8 * start_s:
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
            fix=f"Start at {code[0].function} ({Path(code[0].file).name}:{code[0].line}). {FIXES['setup']}"
            if code
            else FIXES[largest if is_serious else "imports"],
        )


def _seconds(seconds: float) -> str:
    return wording.milliseconds(1000 * seconds)


def _slow_ranks(run: Run, lost_s: float) -> list[int]:
    """The ranks that the others have waited for, the slowest first."""
    own_s = {rank: launch.own_s for rank, launch in run.meta.launches.items()}
    quickest_s = min(own_s.values())
    return sorted(
        (rank for rank in own_s if own_s[rank] - quickest_s >= lost_s / 2), key=lambda rank: -own_s[rank]
    )


def _functions(launch: Launch, lost_s: float, start_s: float, on_ranks: str) -> tuple[str, list[Code]]:
    stacks = {one.frames: Time(1000 * one.seconds) for one in launch.stacks}
    found = by_function(stacks, [], only_new=False)
    if not (found := [named for named in found if named.time.ms / 1000 >= MIN_NAMED_SHARE * lost_s]):
        unseen = (
            " Most of the set-up came before ScaleGuard was made; `scaleguard run` names its functions too."
        )
        return unseen * (launch.unsampled_s >= lost_s / 2), []
    first = found[0]
    sentence = f" {_seconds(first.time.ms / 1000)}{on_ranks} went into {first.with_caller}."
    return sentence, [as_code(named, 1000 * start_s) for named in found]
