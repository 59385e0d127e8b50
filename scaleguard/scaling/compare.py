"""Measured scaling: several runs side by side, against the smallest."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct, field

from ..analyse.run import Run
from ..diagnose.baseline import SAME_WORK, SCALES_WELL, sample_size_ratio
from ..diagnose.rule import timed
from ..diagnose.stored import diagnose_folder
from ..errors import ScaleGuardError
from ..paths import local_path
from ..records import wording
from ..records.phases import PHASES
from ..records.report import RESULT_FORMAT, Finding, Report, Work
from ..records.steps import Flag
from ..storage.reader import RunFolder, runs_in
from .differences import MODEL, TRAINED, Difference, differences, settings

# The key in `loss` for time spent on samples that another rank or loader worker also trains on.
REPEATED = "repeated samples"
# Two runs of one job differ by this much without any cause.
NOISE = 0.05
# A folder of runs stands for at most this many of its newest.
MAX_FROM_FOLDER = 12

RunSource = str | os.PathLike[str] | RunFolder


class ComparedRun(Struct, frozen=True, kw_only=True):
    """One run against the reference."""

    name: str  # short, and unlike the other runs' names
    run_dir: str
    world_size: int
    hosts: int
    steps: int
    step_ms: float
    batch_size: float | None  # per rank and step
    global_batch_size: float | None  # over all ranks, per optimizer step
    samples_per_s: float | None  # without repeated samples; None where the batch size is unknown
    processed_samples_per_s: float | None  # with them
    speedup: float
    efficiency: float  # the speed-up over the ratio of the world sizes
    scaling: str  # "reference", "same size", "weak", "strong", "mixed" or "unknown"
    phases_ms: dict[str, float | None]  # means over the ranks
    # By phase, and for repeated samples: the share of this run's time that the reference does not spend on
    # the same samples. The shares add up to 1 - efficiency, and a gain is negative.
    loss: dict[str, float]
    findings: list[Finding]


class Comparison(Struct, frozen=True, kw_only=True):
    format: int = RESULT_FORMAT
    verdict: str
    scaling: str  # as in ComparedRun, for the runs as a whole
    reference: int  # index in `runs` of the smallest run; of several, the first
    runs: list[ComparedRun]  # in the order given
    differences: list[Difference]
    warnings: list[str]  # why the figures may mislead
    notes: list[str]
    failures: list[str] = field(default_factory=list)  # the limits that were asked for and missed


@dataclass(frozen=True)
class _Measured:
    """What a comparison keeps of a run, so that many large ones fit in memory."""

    folder: str
    report: Report
    hosts: int
    replicas: float
    work: Work
    steps_per_s: float  # over all replicas
    samples_per_s: float  # 0 where unknown
    distinct_share: float
    shares: list[float]  # of the time, by phase
    settings: dict[str, str]
    doubts: list[str]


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
    names = _names([run.folder for run in measured])
    at = min(range(len(measured)), key=lambda index: measured[index].report.world_size)
    by_samples = all(run.samples_per_s for run in measured)
    compared = [
        _against(run, measured[at], name, by_samples) for run, name in zip(measured, names, strict=True)
    ]
    kinds = {run.scaling for run in compared} - {"reference", "same size"}
    scaling = "same size" if not kinds else kinds.pop() if len(kinds) == 1 else "mixed"
    warnings = [f"{name} {doubt}." for run, name in zip(measured, names, strict=True) for doubt in run.doubts]
    other_jobs = [_other_job(run, measured[at]) for run in measured]
    warnings += _other_work(measured, names, at, other_jobs)
    if not by_samples:
        warnings.append(
            "The batch size is not known in every run, so speed-ups assume the same batch per rank."
        )
    return Comparison(
        verdict=_verdict(compared, at, [not how for how in other_jobs]),
        scaling=scaling,
        reference=at,
        runs=compared,
        differences=differences([run.settings for run in measured]),
        warnings=warnings,
        notes=notes,
        failures=list(_failures(compared, at, min_efficiency, max_slowdown)),
    )


def _load(sources: Sequence[RunSource], notes: list[str]) -> list[_Measured]:
    parent = None
    if len(sources) == 1 and not isinstance(sources[0], RunFolder):
        parent = local_path(sources[0])
    paths = runs_in(parent) if parent and os.path.isdir(parent) else []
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
    replicas, work = run.world_size / run.ranks_per_replica, run.work
    batches = {
        "batch size": f"{work.batch_size:g}" if work.batch_size else "unknown",
        "accumulation": str(work.accumulation),
    }
    return _Measured(
        folder=str(folder.path),
        report=report,
        hosts=len(run.hosts),
        replicas=replicas,
        work=work,
        steps_per_s=1000 * replicas / run.step_ms,
        samples_per_s=float(run.rank_samples_per_s[run.recorded].mean()) * replicas,
        distinct_share=run.distinct_share,
        shares=[run.share(phase) for phase in range(len(PHASES))],
        settings=settings(run.meta) | batches,
        doubts=list(_doubts(run, report)),
    )


def _doubts(run: Run, report: Report) -> Iterator[str]:
    rules = {finding.rule for finding in report.findings}
    if run.distinct_share < 1 and not run.model_parallel:
        yield (
            f"did different work: {wording.percent(1 - run.distinct_share)} of its samples are duplicates of "
            "another rank's or worker's, and do not count as throughput"
        )
    if "no-gradient-sync" in rules:
        yield "never reduced its gradients, so its ranks trained separate models and its speed is not real"
    if "launch-mismatch" in rules:
        yield "did not run as it was launched (launch-mismatch)"
    if not run.recorded.all():
        yield "lacks the records of some ranks; they are assumed to be as fast as the others"
    if not run.warmed_up:
        yield "has no steps after warm-up, so its figures are those of the warm-up"
    elif not timed(run) and run.recorded.all():
        yield f"has only {wording.count(int(run.totals.count(Flag.PRESENT).max()), 'step')} after warm-up"
    if run.meta.state != "finished":
        yield "is still going, or was killed" if run.meta.state == "running" else "ended in an exception"


def _other_work(
    measured: list[_Measured], names: list[str], at: int, other_jobs: list[list[str]]
) -> Iterator[str]:
    base = measured[at]
    for run, name, other_job in zip(measured, names, other_jobs, strict=True):
        opening = f"{name} did different work from {names[at]}"
        yield from (f"{opening}: {how}." for how in other_job)
        if _scaling(run, base) == "mixed":
            yield f"{opening}: neither its batch per rank nor its global batch is the same."
        elif _scaling(run, base) == "same size" and not _same_batch(run, base):
            yield f"{opening}: its batch size is {run.work.batch_size:g}, not {base.work.batch_size:g}."


def _other_job(run: _Measured, base: _Measured) -> list[str]:
    """What makes a sample dearer or cheaper in `run`, so that its speed-up says nothing of scaling."""
    found = []
    if (model := run.settings.get(MODEL)) != base.settings.get(MODEL):
        found.append(f"its model is {model}, not {base.settings.get(MODEL)}")
    elif (size := run.settings.get(TRAINED)) != base.settings.get(TRAINED):
        found.append(f"it trains {size} of its parameters, not {base.settings.get(TRAINED)}")
    if ratio := sample_size_ratio(run.work, base.work):
        found.append(f"its samples are {ratio:.2g} times as large")
    return found


def _global_batch(run: _Measured) -> float:
    return run.work.batch_size * run.work.accumulation * run.replicas


def _same_batch(run: _Measured, base: _Measured) -> bool:
    sizes = run.work.batch_size, base.work.batch_size
    return not all(sizes) or math.isclose(*sizes, rel_tol=SAME_WORK)


def _scaling(run: _Measured, base: _Measured) -> str:
    if run is base:
        return "reference"
    if run.report.world_size == base.report.world_size:
        return "same size"
    if not run.work.batch_size or not base.work.batch_size:
        return "unknown"
    growth = _global_batch(run) / _global_batch(base)
    # The nearer of the two wins, since both are near where the world sizes hardly differ.
    misses = {"strong": abs(math.log(growth)), "weak": abs(math.log(growth * base.replicas / run.replicas))}
    kind = min(misses, key=lambda kind: misses[kind])
    return kind if misses[kind] <= SAME_WORK else "weak" if _same_batch(run, base) else "mixed"


def _against(run: _Measured, base: _Measured, name: str, by_samples: bool) -> ComparedRun:
    def spent(one: _Measured) -> dict[str, float]:
        """Rank-seconds for one distinct sample, by what they go into."""
        each = one.report.world_size / (one.samples_per_s if by_samples else one.steps_per_s)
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
        global_batch_size=round(_global_batch(run), 2) or None,
        samples_per_s=float(f"{run.samples_per_s * run.distinct_share:.6g}") or None,
        processed_samples_per_s=float(f"{run.samples_per_s:.6g}") or None,
        speedup=round(efficiency * report.world_size / base.report.world_size, 6),
        efficiency=round(efficiency, 6),
        scaling=_scaling(run, base),
        phases_ms={
            phase: None if phase in report.unmeasured else round(share * step_ms, 3)
            for phase, share in zip(PHASES, run.shares, strict=True)
        },
        loss={part: round((own[part] - reference[part]) / total, 6) for part in own},
        findings=report.findings,
    )


def _names(folders: list[str]) -> list[str]:
    """The fewest trailing parts of the paths that tell the runs apart."""
    paths = [os.path.abspath(folder).split(os.sep) for folder in folders]
    distinct = len({tuple(path) for path in paths})
    depth = 1
    while len({tuple(path[-depth:]) for path in paths}) < distinct:
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def _verdict(runs: list[ComparedRun], at: int, same_job: list[bool]) -> str:
    base = runs[at]
    alike = [run for run, same in zip(runs, same_job, strict=True) if same and run is not base]
    others = alike or runs[:at] + runs[at + 1 :]
    run = max(others, key=lambda run: (run.world_size, abs(math.log(run.speedup or 1e-6))))
    if run.world_size == base.world_size:
        if abs(run.speedup - 1) < NOISE:
            return f"The runs are equally fast, within {wording.percent(NOISE)}."
        if run.speedup > 1:
            return f"{run.name} is {run.speedup:.2f} times as fast as {base.name}{_mostly(run, -1)}."
        share = wording.percent(run.speedup)
        return f"{run.name} is slower: it has {share} of the speed of {base.name}{_mostly(run, 1)}."
    opening = "Scales well" if run.efficiency >= SCALES_WELL else "Scales poorly"
    if not alike:
        opening = "Not like for like"
    elif run.speedup < 1 + NOISE and run.efficiency < SCALES_WELL:
        opening = "More ranks are slower" if run.speedup < 1 - NOISE else "More ranks are no faster"
    cause = _mostly(run, 1) if run.efficiency < 1 - NOISE else ""
    text = (
        f"{opening}: {run.world_size:,} ranks give {run.speedup:.2f} times the throughput of "
        f"{base.world_size:,}, an efficiency of {wording.percent(run.efficiency)}{cause}."
    )
    fastest = max(others, key=lambda run: run.speedup)
    if fastest.speedup > max(run.speedup, 1) * (1 + NOISE):
        text += f" The fastest run is {fastest.name}, with {wording.count(fastest.world_size, 'rank')}."
    return text


def _mostly(run: ComparedRun, sign: int) -> str:
    part = max(run.loss, key=lambda part: sign * run.loss[part])
    return f"; the largest {'loss' if sign > 0 else 'gain'} is in {part}"


def _failures(
    runs: list[ComparedRun], at: int, min_efficiency: float | None, max_slowdown: float | None
) -> Iterator[str]:
    for run in runs[:at] + runs[at + 1 :]:
        if min_efficiency is not None and run.efficiency < min_efficiency:
            yield f"{run.name} has an efficiency of {run.efficiency:.1%}, below {min_efficiency:.1%}."
        if max_slowdown is not None and (slowdown := 1 / (run.speedup or 1e-6) - 1) > max_slowdown:
            yield f"{run.name} is {slowdown:.1%} slower than {runs[at].name}, above {max_slowdown:.1%}."
