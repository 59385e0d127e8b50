"""Measured scaling: several runs side by side, against the smallest that is usable."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ..errors import ScaleGuardError
from ..records import wording
from ..records.phases import PHASES
from ..storage.reader import RunFolder
from .comparison import REPEATED, ComparedRun, Comparison, judged_runs
from .comparison_verdict import cause, verdict
from .differences import differences
from .measured import Measured, RunSource, measure_run, measure_runs
from .run_names import RANKS, RunName, name_runs
from .same_work import in_one_unit, other_work_warnings, sample_differences, scaling_kind

__all__ = ["ComparedRun", "Comparison", "compare_folders", "compare_runs"]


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
    measured = measure_runs([runs] if isinstance(runs, str | os.PathLike) else list(runs), notes)
    return _compared(measured, notes, min_efficiency, max_slowdown)


def compare_folders(folders: Sequence[RunFolder], min_efficiency: float | None = None) -> Comparison:
    """Like `compare_runs`, but one run is enough."""
    notes: list[str] = []
    return _compared([measure_run(folder, notes) for folder in folders], notes, min_efficiency, None)


def _compared(
    measured: list[Measured], notes: list[str], min_efficiency: float | None, max_slowdown: float | None
) -> Comparison:
    basis, measured, caveats = in_one_unit(measured)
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
    other_jobs = [sample_differences(run, measured[at]) for run in measured]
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
            *other_work_warnings(measured, names, at, other_jobs),
            *caveats,
        ],
        notes=notes,
        failures=list(_failures(compared, names, at, min_efficiency, max_slowdown)),
    )


def _reference(measured: list[Measured], judged: list[int], has_limit: bool) -> int:
    """The smallest of the `judged` runs. Of several it is the first usable one, or under a limit the first.

    A limit checks the later of two runs, so that one must not become the reference and escape the check.
    """
    return min(
        judged, key=lambda at: (measured[at].report.world_size, not (measured[at].usable or has_limit))
    )


def _doubt_warnings(measured: list[Measured], names: list[RunName], judged: list[int]) -> Iterator[str]:
    """One warning for each run whose own figures may mislead."""
    for at, (run, name) in enumerate(zip(measured, names, strict=True)):
        sentences = [f"{name.subject(True)} {doubt}." for doubt in run.doubts]
        if at not in judged:
            sentences.append("The verdict does not rest on that run.")
        if sentences:
            yield " ".join(sentences)


def _against(run: Measured, base: Measured, name: str) -> ComparedRun:
    def spent(one: Measured) -> dict[str, float]:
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
        scaling=scaling_kind(run, base),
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
