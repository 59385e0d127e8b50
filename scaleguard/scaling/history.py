"""Finds the earlier runs that a run is compared with: for `slower-than-before`, and for its scaling.

Only the two JSON files of each are read, never its step records, and the search is bounded in folders,
bytes and time.
"""

import itertools
import os
import time
from collections.abc import Callable, Hashable
from pathlib import Path

import msgspec

from ..diagnose.catalogue import rule_of
from ..errors import ScaleGuardError
from ..paths import local_path
from ..records.facts import RankFacts
from ..records.meta import Baseline, EarlierRun, RunMeta
from ..records.phases import PHASES
from ..records.report import Report
from ..storage.documents import read_document
from ..storage.listing import newest_first
from ..storage.reader import RunFolder
from ..storage.writer import META_FILE, REPORT_FILE
from .differences import HOSTS, differences, host_names, settings

# The search ends at the first of these limits. The newest folders come first.
MAX_FOLDERS, MAX_BYTES, MAX_SECONDS = 2000, 32 * 2**20, 1.0
# `slower-than-before` uses fewer runs. The rest are spares, since some may have had another batch size.
MAX_RUNS, MAX_SMALLER = 16, 4
# A run with fewer steps than this after warm-up, such as a smoke test, says little about its usual pace.
MIN_STEPS = 10
# A run that did not finish counts once it has trained this long: long jobs often end by preemption.
MIN_UNFINISHED_MS = 60_000
MAX_CHANGES = 8


def find_baseline(
    output_dir: Path,
    meta: RunMeta,
    *,
    named: str | None,
    own_folder: Path | None,
    clock: Callable[[], float] = time.monotonic,
) -> Baseline | None:
    """Earlier runs of the job that `meta` describes, or the run that the user `named`.

    Raises ScaleGuardError only for a named run that cannot be used. Other folders are passed over.
    """
    if named is not None:
        return Baseline(named=True, runs=(_named_run(output_dir, meta, named, own_folder),))
    if not meta.ranks:
        return None
    try:
        folders = newest_first(output_dir)
    except OSError:
        return None
    job, now, deadline = _job(meta), settings(meta), clock() + MAX_SECONDS
    runs: list[EarlierRun] = []
    smaller: list[EarlierRun] = []
    left_bytes = MAX_BYTES
    for folder in itertools.islice(folders, MAX_FOLDERS):
        if len(runs) == MAX_RUNS or left_bytes <= 0 or clock() > deadline:
            break
        if own_folder and folder.name == own_folder.name:
            continue
        try:
            if (size := (folder / META_FILE).stat().st_size) > left_bytes:
                continue
            left_bytes -= size
            earlier = read_document(folder / META_FILE, RunMeta)
            if not earlier.ranks:
                continue
            same = _job(earlier) == job
            if not same and not (len(smaller) < MAX_SMALLER and _is_smaller(earlier, meta)):
                continue
            left_bytes -= (folder / REPORT_FILE).stat().st_size
            report = read_document(folder / REPORT_FILE, Report)
        except (OSError, ScaleGuardError):
            continue
        if is_telling(earlier, report):
            (runs if same else smaller).append(_summary(folder, earlier, report, now))
    return Baseline(runs=tuple(runs), smaller=tuple(smaller)) if runs or smaller else None


def _named_run(output_dir: Path, meta: RunMeta, named: str, own_folder: Path | None) -> EarlierRun:
    path = local_path(named)
    if not os.path.exists(path) and os.path.exists(output_dir / path):
        path = output_dir / path
    try:
        folder = RunFolder(path, passing_over=own_folder)
        report = read_document(folder.path / REPORT_FILE, Report)
    except ScaleGuardError as error:
        raise ScaleGuardError(f"the baseline cannot be used: {error}") from None
    if not _timed_steps(folder.meta, report):
        raise ScaleGuardError(f"the baseline cannot be used: {folder.path} has no steps after warm-up")
    return _summary(folder.path, folder.meta, report, settings(meta))


def _job(meta: RunMeta) -> Hashable:
    """What must be equal for two runs to be one job, except the batch, which `slower-than-before` checks."""
    facts: RankFacts = meta.ranks[min(meta.ranks)]
    model = msgspec.structs.replace(facts.model, find_unused_parameters=False, data_parallel=(), gpus=0)
    return meta.world_size, facts.trainer, facts.device.kind, model


def program(meta: RunMeta) -> Hashable:
    """What must be equal for runs of any sizes to be of one program. `meta` must describe some rank."""
    facts = meta.ranks[min(meta.ranks)]
    model = facts.model.name, facts.model.parameters, facts.model.gradient_bytes
    return meta.script, facts.trainer, facts.device.kind, facts.device.name, model


def _is_smaller(earlier: RunMeta, meta: RunMeta) -> bool:
    return earlier.world_size < meta.world_size and program(earlier) == program(meta)


def _timed_steps(meta: RunMeta, report: Report) -> int:
    # A report that has nothing but warm-up shows that as its figures, with no steps left out.
    only_warmup = meta.warmup_steps and not report.warmup_steps
    return 0 if only_warmup or not report.step_ms or not report.ranks else report.steps - report.warmup_steps


def is_telling(meta: RunMeta, report: Report) -> bool:
    steps = _timed_steps(meta, report)
    if steps < MIN_STEPS or meta.absent or any(rule_of(finding).spoils_speed for finding in report.findings):
        return False
    return meta.state == "finished" or steps * (report.step_ms or 0) >= MIN_UNFINISHED_MS


def _summary(folder: Path, meta: RunMeta, report: Report, now: dict[str, str]) -> EarlierRun:
    ranks = [
        {phase: rank.phases_ms.get(phase) or 0.0 for phase in PHASES} for rank in report.ranks if rank.steps
    ]
    changed = [row for row in differences([settings(meta), now]) if row.setting != HOSTS]
    return EarlierRun(
        name=folder.name,
        script=meta.script,
        world_size=meta.world_size,
        work=report.work,
        phases_ms={
            phase: round(sum(rank[phase] for rank in ranks) / max(len(ranks), 1), 3) for phase in PHASES
        },
        peak_ms={phase: max((rank[phase] for rank in ranks), default=0.0) for phase in PHASES},
        samples_per_s=report.distinct_samples_per_s or 0.0,
        hosts=tuple(host_names(meta)),
        changes=tuple(
            f"{row.setting}: {row.values[0]}, now {row.values[1]}" for row in changed[:MAX_CHANGES]
        ),
    )
