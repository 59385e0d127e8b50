"""Reads the runs of a comparison from their folders."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..analyse.run import Run
from ..diagnose.catalogue import rule_of
from ..diagnose.endings import ending_sentence
from ..diagnose.rule import timed
from ..diagnose.stored import diagnose_folder
from ..errors import ScaleGuardError
from ..paths import local_path
from ..records import wording
from ..records.batching import Batching
from ..records.phases import PHASES
from ..records.report import Report, Work
from ..records.steps import Flag
from ..storage.listing import newer_without_meta, runs_in
from ..storage.reader import RunFolder
from ..storage.writer import META_FILE
from .differences import settings
from .history import MIN_UNFINISHED_MS

# At most this many of the newest runs are taken from a folder of runs.
MAX_FROM_FOLDER = 12

RunSource = str | os.PathLike[str] | RunFolder


@dataclass(frozen=True)
class Measured:
    """What a comparison keeps of a run, so that many large ones fit in memory."""

    folder: str
    report: Report
    hosts: int
    replicas: float
    work: Work
    batching: Batching
    epoch_steps: float | None
    samples_per_s: float  # 0 where unknown
    distinct_share: float
    shares: list[float]  # of the time, by phase
    settings: dict[str, str]
    doubts: list[str]
    usable: bool
    # These two are in the unit of work that all runs are known in.
    batch: float = 0.0  # one replica's work in a step; 0 where only steps can be counted
    rate: float = 0.0  # the whole job's work in a second


def measure_runs(sources: Sequence[RunSource], notes: list[str]) -> list[Measured]:
    parent = None
    if len(sources) == 1 and not isinstance(sources[0], RunFolder):
        parent = local_path(sources[0])
    paths = runs_in(parent) if parent and os.path.isdir(parent) else []
    if parent and paths and (unreadable := newer_without_meta(parent, paths[-1])):
        notes.append(f"Left out: the newest run, {unreadable.name}, which has no {META_FILE}.")
    measured = [] if paths else [measure_run(source, notes) for source in sources]
    for path in reversed(paths):
        if len(measured) == MAX_FROM_FOLDER:
            notes.append(f"{parent} holds {len(paths):,} runs; these are the newest.")
            break
        try:
            measured.insert(0, measure_run(path, notes))
        except ScaleGuardError as error:
            notes.append(f"Left out: {error}.")
    if len(measured) < 2:
        found = f"a comparison needs two or more runs, and got {len(measured)}"
        raise ScaleGuardError(". ".join([found, *notes[: wording.MAX_LISTED]]))
    return measured


def measure_run(source: RunSource, notes: list[str]) -> Measured:
    folder = source if isinstance(source, RunFolder) else RunFolder(source)
    run, report = diagnose_folder(folder)
    if not run.step_ms:
        raise ScaleGuardError(f"{folder.path} has no steps to compare")
    notes += [text if folder.path.name in text else f"{folder.path.name}: {text}" for text in folder.notices]
    replicas, work = run.mesh.replicas, run.work
    shares = run.mesh.batch_shares * run.recorded
    batches = {
        "batch size": f"{work.batch_size:g}" if work.batch_size else "unknown",
        "accumulation": str(work.accumulation),
    }
    if not work.batch_size:
        batching = run.facts().batching
        claims = {"loader batch size": batching.loader_size, "logged batch size": batching.logged_size}
        batches |= {name: str(size) for name, size in claims.items() if size}
    return Measured(
        folder=str(folder.path),
        report=report,
        hosts=len(run.hosts),
        replicas=replicas,
        work=work,
        batching=run.facts().batching,
        epoch_steps=run.epoch_steps,
        samples_per_s=float(run.rank_samples_per_s @ shares) * replicas / max(float(shares.sum()), 1e-9),
        distinct_share=run.distinct_share,
        shares=[run.share(phase) for phase in range(len(PHASES))],
        settings=settings(run.meta) | batches,
        doubts=list(_doubts(run, report)),
        usable=timed(run) and (run.meta.state == "finished" or run.steps * run.step_ms >= MIN_UNFINISHED_MS),
    )


def _doubts(run: Run, report: Report) -> Iterator[str]:
    if run.distinct_share < 1 and not run.model_parallel:
        yield (
            f"did different work: {wording.percent(1 - run.distinct_share)} of its samples are duplicates of "
            "another rank's or worker's, and do not count as throughput"
        )
    yield from dict.fromkeys(filter(None, (rule_of(finding).spoils_speed for finding in report.findings)))
    if not run.recorded.all():
        yield "lacks the records of some ranks; they are assumed to be as fast as the others"
    if not run.warmed_up:
        yield "has no steps after warm-up, so its figures are those of the warm-up"
    elif not timed(run) and run.recorded.all():
        yield f"has only {wording.count(int(run.totals.count(Flag.PRESENT).max()), 'step')} after warm-up"
    if ending := ending_sentence(run):
        yield f"did not finish. {ending.removesuffix('.')}"
    elif run.meta.state == "running":
        yield "is still going, or was killed just now"
