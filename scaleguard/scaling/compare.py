"""Measured scaling: several runs side by side, against the smallest that is usable."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from ..analyse.run import Run
from ..diagnose.baseline import SAME_WORK, sample_size_ratio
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
from .comparison import REPEATED, ComparedRun, Comparison, judged_runs
from .comparison_verdict import cause, verdict
from .differences import DATA_SET, MODEL, TRAINED, differences, settings
from .history import MIN_UNFINISHED_MS
from .run_names import RANKS, RunName, name_runs

__all__ = ["ComparedRun", "Comparison", "compare_folders", "compare_runs"]

# At most this many of the newest runs are taken from a folder of runs.
MAX_FROM_FOLDER = 12
UNKNOWN_SAMPLES = "The number of samples is not known in every run, so speed-ups go by"

RunSource = str | os.PathLike[str] | RunFolder


@dataclass(frozen=True)
class _Measured:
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


def compare_runs(
    runs: Iterable[RunSource], *, min_efficiency: float | None = None, max_slowdown: float | None = None
) -> Comparison:
    """Compare two or more run folders, as `scaleguard compare` does. A lone folder of runs gives its runs.

    `failures` lists the runs whose efficiency is below `min_efficiency` (0.8 for 80%), or that need more
    than `max_slowdown` (0.1 for 10%) longer than the smallest run for the same samples.
    Raises ScaleGuardError where a run is missing, empty, damaged or of a newer format.
    """
    for option, limit in (("min_efficiency", min_efficiency), ("max_slowdown", max_slowdown)):
        if limit is not None and not 0 <= limit < math.inf:
            raise ScaleGuardError(f"{option} must be a share such as 0.8, not {limit!r}")
    notes: list[str] = []
    measured = _load([runs] if isinstance(runs, str | os.PathLike) else list(runs), notes)
    return _compared(measured, notes, min_efficiency, max_slowdown)


def compare_folders(folders: Sequence[RunFolder], min_efficiency: float | None = None) -> Comparison:
    """Like `compare_runs`, but one run is enough."""
    notes: list[str] = []
    return _compared([_measure(folder, notes) for folder in folders], notes, min_efficiency, None)


def _compared(
    measured: list[_Measured], notes: list[str], min_efficiency: float | None, max_slowdown: float | None
) -> Comparison:
    basis, measured, caveats = _in_one_unit(measured)
    names = name_runs(
        [run.report.name for run in measured],
        [run.settings | {RANKS: str(run.report.world_size)} for run in measured],
        [run.folder for run in measured],
    )
    judged = judged_runs([run.usable for run in measured])
    at = _reference(measured, judged, has_limit=min_efficiency is not None or max_slowdown is not None)
    compared = [_against(run, measured[at], name.short) for run, name in zip(measured, names, strict=True)]
    compared = [
        msgspec.structs.replace(run, cause=found[1]) if (found := cause(run, compared[at])) else run
        for run in compared
    ]
    kinds = {compared[one].scaling for one in judged} - {"reference", "same size"}
    notes += [
        f"{wording.sentence(name.fallback)} is {os.path.basename(run.folder)}."
        for run, name in zip(measured, names, strict=True)
        if name.fallback.startswith("run ")
    ]
    other_jobs = [_other_job(run, measured[at]) for run in measured]
    differing = differences([run.settings for run in measured])
    others = [one for one in judged if one != at]
    alike = [one for one in others if not other_jobs[one]]
    sentence, pair = verdict(compared, names, at, alike or others, bool(alike), differing)
    if pair and not all(measured[one].usable for one in pair):
        sentence += " This is uncertain, because one of the two runs is very short or did not finish."
    return Comparison(
        verdict=sentence,
        pair=pair,
        like_for_like=bool(alike),
        scaling="same size" if not kinds else kinds.pop() if len(kinds) == 1 else "mixed",
        basis=basis,
        reference=at,
        runs=compared,
        differences=differing,
        warnings=[
            *_doubt_warnings(measured, names, judged),
            *_other_work(measured, names, at, other_jobs),
            *caveats,
        ],
        notes=notes,
        failures=list(_failures(compared, names, at, min_efficiency, max_slowdown)),
    )


def _reference(measured: list[_Measured], judged: list[int], has_limit: bool) -> int:
    """The smallest of the `judged` runs. Of several it is the first usable one, or under a limit the first.

    A limit checks the later of two runs, so that one must not become the reference and escape the check.
    """
    return min(
        judged, key=lambda at: (measured[at].report.world_size, not (measured[at].usable or has_limit))
    )


def _doubt_warnings(measured: list[_Measured], names: list[RunName], judged: list[int]) -> Iterator[str]:
    """One warning for each run whose own figures may mislead."""
    for at, (run, name) in enumerate(zip(measured, names, strict=True)):
        sentences = [f"{name.subject(True)} {doubt}." for doubt in run.doubts]
        if at not in judged:
            sentences.append("The verdict does not rest on that run.")
        if sentences:
            yield " ".join(sentences)


def _in_one_unit(runs: list[_Measured]) -> tuple[str, list[_Measured], list[str]]:
    """The best unit of work that all runs are known in, the runs in that unit, and what to say about it."""

    def counted(batches: Iterable[float]) -> list[_Measured]:
        return [
            replace(run, batch=batch, rate=1000 * (batch or 1) * run.replicas / (run.report.step_ms or 1))
            for run, batch in zip(runs, batches, strict=True)
        ]

    if all(run.samples_per_s for run in runs):
        return (
            "samples",
            [replace(run, batch=run.work.batch_size, rate=run.samples_per_s) for run in runs],
            [],
        )
    if all(run.batching.logged_size for run in runs):
        why = f"{UNKNOWN_SAMPLES} steps, each weighted by the batch size that it logs."
        return "steps", counted(run.batching.logged_size for run in runs), [why]
    # An epoch may be cut to a fixed number of steps, so batches of equal size are the better evidence.
    equal_batches = all(run.work.input_size and not _input_ratio(run, runs[0]) for run in runs)
    same_data = len({run.settings.get(DATA_SET) for run in runs}) == 1
    if same_data and not equal_batches and all(run.epoch_steps and run.batching.whole_epochs for run in runs):
        parts = (1 / ((run.epoch_steps or 1) * run.replicas * run.distinct_share) for run in runs)
        return "epochs", counted(parts), [f"{UNKNOWN_SAMPLES} the time of an epoch."]
    return (
        "steps",
        counted([0] * len(runs)),
        [f"{UNKNOWN_SAMPLES} steps, and assume the same batch per rank."],
    )


def _input_ratio(run: _Measured, base: _Measured) -> float | None:
    """How many times as large the batches of `run` are, or None where they are not known to differ."""
    own, others = run.work.input_size, base.work.input_size
    return own / others if own and others and not math.isclose(own, others, rel_tol=SAME_WORK) else None


def _load(sources: Sequence[RunSource], notes: list[str]) -> list[_Measured]:
    parent = None
    if len(sources) == 1 and not isinstance(sources[0], RunFolder):
        parent = local_path(sources[0])
    paths = runs_in(parent) if parent and os.path.isdir(parent) else []
    if parent and paths and (unreadable := newer_without_meta(parent, paths[-1])):
        notes.append(f"Left out: the newest run, {unreadable.name}, which has no {META_FILE}.")
    measured = [] if paths else [_measure(source, notes) for source in sources]
    for path in reversed(paths):
        if len(measured) == MAX_FROM_FOLDER:
            notes.append(f"{parent} holds {len(paths):,} runs; these are the newest.")
            break
        try:
            measured.insert(0, _measure(path, notes))
        except ScaleGuardError as error:
            notes.append(f"Left out: {error}.")
    if len(measured) < 2:
        found = f"a comparison needs two or more runs, and got {len(measured)}"
        raise ScaleGuardError(". ".join([found, *notes[: wording.MAX_LISTED]]))
    return measured


def _measure(source: RunSource, notes: list[str]) -> _Measured:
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
    return _Measured(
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


def _other_work(
    measured: list[_Measured], names: list[RunName], at: int, other_jobs: list[list[str]]
) -> Iterator[str]:
    base = measured[at]
    for run, name, other_job in zip(measured, names, other_jobs, strict=True):
        opening = f"{name.subject(True)} did different work from {names[at].subject()}"
        yield from (f"{opening}: {how}." for how in other_job)
        if _scaling(run, base) == "mixed":
            yield f"{opening}: neither its batch per rank nor its global batch is the same."
        elif _scaling(run, base) == "same size" and not _same_batch(run, base):
            sizes = run.work.batch_size, base.work.batch_size
            yield f"{opening}: its batch size is " + (
                "{:g}, not {:g}.".format(*sizes)
                if all(sizes)
                else f"{run.batch / base.batch:.2g} times as large."
            )


def _other_job(run: _Measured, base: _Measured) -> list[str]:
    """What makes a sample take more or less work in `run`, so that its speed-up says nothing of scaling."""
    found = []
    if (model := run.settings.get(MODEL)) != base.settings.get(MODEL):
        found.append(f"its model is {model}, not {base.settings.get(MODEL)}")
    elif (size := run.settings.get(TRAINED)) != base.settings.get(TRAINED):
        found.append(f"it trains {size} of its parameters, not {base.settings.get(TRAINED)}")
    if ratio := sample_size_ratio(run.work, base.work):
        found.append(f"its samples are {ratio:.2g} times as large")
    elif not run.batch and (ratio := _input_ratio(run, base)):
        found.append(f"its batches are {ratio:.2g} times as large")
    return found


def _global_batch(run: _Measured) -> float:
    return run.batch * run.work.accumulation * run.replicas


def _same_batch(run: _Measured, base: _Measured) -> bool:
    sizes = run.batch, base.batch
    return not all(sizes) or math.isclose(*sizes, rel_tol=SAME_WORK)


def _scaling(run: _Measured, base: _Measured) -> str:
    if run is base:
        return "reference"
    if run.report.world_size == base.report.world_size:
        return "same size"
    if not run.batch or not base.batch:
        return "unknown"
    growth = _global_batch(run) / _global_batch(base)
    # The nearer of the two wins, since both are near where the world sizes hardly differ.
    misses = {"strong": abs(math.log(growth)), "weak": abs(math.log(growth * base.replicas / run.replicas))}
    kind = min(misses, key=lambda kind: misses[kind])
    return kind if misses[kind] <= SAME_WORK else "weak" if _same_batch(run, base) else "mixed"


def _against(run: _Measured, base: _Measured, name: str) -> ComparedRun:
    def spent(one: _Measured) -> dict[str, float]:
        """Rank-seconds for one distinct sample, by what they go into."""
        each = one.report.world_size / one.rate
        by_phase = {phase: each * share for phase, share in zip(PHASES, one.shares, strict=True)}
        return by_phase | {REPEATED: each * (1 / one.distinct_share - 1)}

    report, own, reference = run.report, spent(run), spent(base)
    total, step_ms = sum(own.values()), report.step_ms or 0.0
    efficiency = sum(reference.values()) / total
    return ComparedRun(
        name=name,
        run_dir=run.folder,
        world_size=report.world_size,
        hosts=run.hosts,
        steps=report.steps,
        step_ms=step_ms,
        batch_size=run.work.batch_size or None,
        global_batch_size=round(run.work.batch_size * run.work.accumulation * run.replicas, 2) or None,
        samples_per_s=float(f"{run.samples_per_s * run.distinct_share:.6g}") or None,
        processed_samples_per_s=float(f"{run.samples_per_s:.6g}") or None,
        samples_source=report.samples_source,
        tokens_per_s=report.tokens_per_s and float(f"{report.tokens_per_s * run.distinct_share:.6g}"),
        padding=run.work.padding,
        speedup=round(efficiency * report.world_size / base.report.world_size, 6),
        efficiency=round(efficiency, 6),
        scaling=_scaling(run, base),
        phases_ms={
            phase: None if phase in report.unmeasured else round(share * step_ms, 3)
            for phase, share in zip(PHASES, run.shares, strict=True)
        },
        loss={part: round((own[part] - reference[part]) / total, 6) for part in own},
        findings=report.findings,
        usable=run.usable,
    )


def _failures(
    runs: list[ComparedRun],
    names: list[RunName],
    at: int,
    min_efficiency: float | None,
    max_slowdown: float | None,
) -> Iterator[str]:
    for run, name in zip(runs, names, strict=True):
        if run is runs[at]:
            continue
        who = name.subject(True)
        if min_efficiency is not None and run.efficiency < min_efficiency:
            yield f"{who} has an efficiency of {run.efficiency:.1%}, below {min_efficiency:.1%}."
        if max_slowdown is not None and (slowdown := 1 / (run.speedup or 1e-6) - 1) > max_slowdown:
            yield f"{who} is {slowdown:.1%} slower than {names[at].subject()}, above {max_slowdown:.1%}."
