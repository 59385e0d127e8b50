"""The runs of one job in a folder, and what a forecast learns from having several."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..analyse.run import Run
from ..diagnose.baseline import other_step
from ..diagnose.stored import diagnose_folder
from ..errors import ScaleGuardError
from ..paths import local_path
from ..records import wording
from ..storage.listing import runs_in
from ..storage.reader import RunFolder
from .history import MAX_FOLDERS, is_telling, program
from .networks import Links, measured_network
from .step_model import fill_hosts, predict
from .workload import Workload

# Of a job's runs, at most this many of the newest are read for each world size, and this many in all.
MAX_OF_A_SIZE, MAX_RUNS = 5, 20


@dataclass(frozen=True)
class JobRuns:
    main: Run  # The forecast takes the gradient buckets, step time spread and network from this run.
    others: Sequence[Run] = ()
    notices: Sequence[str] = ()


def read_job(source: str | os.PathLike[str] | RunFolder) -> JobRuns:
    """A run by itself, or from a folder of runs all those of the newest one's job."""
    newest = source if isinstance(source, RunFolder) else RunFolder(source)
    paths = [] if isinstance(source, RunFolder) else _runs_under(source, newest)
    run, report = diagnose_folder(newest)
    if len(paths) < 2 or not newest.meta.ranks:
        return JobRuns(run, notices=newest.notices)
    found = [run] if is_telling(newest.meta, report) else []
    for path in paths[-2 : -MAX_FOLDERS - 1 : -1]:
        if len(found) == MAX_RUNS:
            break
        try:
            meta = (folder := RunFolder(path)).meta
            alike = sum(one.world_size == meta.world_size for one in found)
            if meta.ranks and program(meta) == program(newest.meta) and alike < MAX_OF_A_SIZE:
                earlier, report = diagnose_folder(folder)
                found += [earlier] * is_telling(meta, report)
        except ScaleGuardError:
            continue
    job = job_of(found or [run])
    if left_out := len(paths) - 1 - len(job.others):
        notice = (
            f"{wording.count(left_out, 'run')} of the {len(paths):,} in the folder "
            f"{'is' if left_out == 1 else 'are'} left out: of another job, batch or placing on hosts, or too "
            "short, faulty or old."
        )
        return replace(job, notices=[notice])
    return job


def job_of(runs: Sequence[Run]) -> JobRuns:
    """The runs with the first one's model and work per rank, and whose ranks are placed on hosts alike."""
    first = runs[0]
    alike = [
        run
        for run in runs
        if run.facts().model.parameters == first.facts().model.parameters
        and not other_step(first.work, run.work)
    ]

    def reach(run: Run) -> tuple[bool, bool, int]:
        return measured_network(run), len(run.hosts) > 1, run.world_size

    farthest = max(map(reach, alike))
    largest = sorted((run for run in alike if reach(run) == farthest), key=lambda run: run.step_ms or 0)
    main = largest[(len(largest) - 1) // 2]
    hosts = _layout(main)
    return JobRuns(
        main,
        [
            run
            for run in alike
            if run is not main
            and _layout(run) == (fill_hosts(run.world_size, hosts) if len(hosts) > 1 else (run.world_size,))
        ],
    )


def learned(work: Workload, links: Links, job: JobRuns) -> Workload:
    """`work`, corrected so that the forecast matches the measured step time at each world size.

    `work` and `links` come from the job's main run.
    """
    if not job.others:
        return work
    by_size: dict[int, list[Run]] = {}
    for run in (job.main, *job.others):
        by_size.setdefault(run.world_size, []).append(run)
    times_ms = {size: [_step_ms(run, job.main) for run in runs] for size, runs in sorted(by_size.items())}
    usual_ms = {size: statistics.median(ms) for size, ms in times_ms.items()}
    work = replace(work, own_ms=usual_ms.pop(1, work.own_ms))
    scatter = max(abs(one / statistics.median(ms) - 1) for ms in times_ms.values() for one in ms)
    return replace(
        work,
        corrections=tuple(
            (size, ms - predict(work, links.network(), _layout(by_size[size][0])).ms)
            for size, ms in usual_ms.items()
        ),
        scatter=max(work.scatter, min(scatter, 0.9)),
    )


def _step_ms(run: Run, main: Run) -> float:
    """What `run` takes for as many samples as a rank of `main` has in its mean step.

    The two may differ, since an epoch's last batch is shorter by an amount that depends on the world size.
    """
    if not (run.samples_per_s and main.samples_per_s and main.step_ms):
        return run.step_ms or 0.0
    return main.step_ms * (main.samples_per_s / main.world_size) / (run.samples_per_s / run.world_size)


def _runs_under(source: str | os.PathLike[str], newest: RunFolder) -> list[os.PathLike[str]]:
    parent = local_path(source)
    return list(runs_in(parent)) if newest.path.parent == parent else []


def _layout(run: Run) -> tuple[int, ...]:
    return tuple(map(len, run.hosts.values())) or (1,)
