"""Makes the report of an analysed run: its figures, its findings and the verdict."""

from collections.abc import Sequence

import numpy as np

from ..analyse.run import Run
from ..analyse.wall_time import wall_time_s
from ..records.phases import PHASES
from ..records.report import RankReport, Report
from ..records.steps import Flag
from .baseline import SCALES_WELL, measured_scaling, mismatch_note
from .code import function_times
from .engine import Failed, diagnose
from .figures import with_figures
from .grading import rounded_cost
from .model.interval import price_of
from .model.judging import RESOLUTION_MS
from .notes import (
    applied_note,
    background_save_note,
    checkpoint_note,
    lost_steps_note,
    padding_note,
    unexplained_note,
    validation_note,
    warmup_note,
)
from .rule import Rule, timed
from .verdict import verdict

NO_MODEL = (
    "the model was never seen being called, so this time is in `other`. "
    "The step must call the module itself, outside any compiled function"
)


def make_report(
    run: Run,
    *,
    own_rules: Sequence[Rule] = (),
    notes: Sequence[str] = (),
    run_dir: str | None = None,
    failed: Failed | None = None,
) -> Report:
    broken: list[str] = []

    def note_failure(rule: str, error: Exception) -> None:
        broken.append(f"The rule {rule} failed and was skipped: {type(error).__name__}: {error}")
        if failed:
            failed(rule, error)

    diagnosis = diagnose(run, note_failure, own_rules)
    findings, unmeasured = diagnosis.findings, _unmeasured(run)
    unexplained = run.rounds.share(diagnosis.unexplained_ms)
    notable = price_of(
        run.rounds, diagnosis.unexplained_ms * (unexplained * (run.step_ms or 0) >= RESOLUTION_MS)
    )
    culprits = next((f.ranks for f in findings if f.cost and f.phase and f.severity != "info"), [])
    healthy, sentence = verdict(run, diagnosis, notable, bool(broken))
    remarks = [
        note(run) for note in (warmup_note, validation_note, padding_note, mismatch_note, lost_steps_note)
    ]
    remarks += (note(run, findings) for note in (checkpoint_note, background_save_note))
    notes = [*notes, *dict.fromkeys(broken), *filter(None, [applied_note(run), *remarks])]
    if run.communication_gap and run.communication_measured:
        notes.append(f"comm and wait are incomplete: {run.communication_gap}.")
    if timed(run):
        notes += filter(None, [unexplained_note(run, diagnosis.unexplained_ms, notable)])
    if scaling := measured_scaling(run):
        notes.append(scaling.note)
        if healthy and scaling.efficiency < SCALES_WELL:
            sentence = f"Healthy from inside, but it has only {scaling.gain}."
    if ignored := run.meta.ignore:
        notes.append(f"Ignored rules: {', '.join(ignored)}.")
    report = Report(
        name=run.meta.name,
        verdict=sentence,
        healthy=healthy,
        world_size=run.world_size,
        steps=run.steps,
        warmup_steps=round(run.warmup.job_steps) if run.warmed_up else 0,
        step_ms=None,
        samples_per_s=None,
        ranks=_ranks(run, unmeasured),
        findings=findings,
        unexplained=rounded_cost(unexplained) if timed(run) else None,
        functions=function_times(run, culprits) if run.meta.profiles else [],
        function_ranks=culprits if run.meta.profiles else [],
        wall_time_s=wall_time_s(run),
        unmeasured=unmeasured,
        applied=run.facts().applied,
        notes=notes,
        run_dir=run_dir,
    )
    return with_figures(report, run)


def _unmeasured(run: Run) -> dict[str, str]:
    reasons = {phase: why for facts in run.meta.ranks.values() for phase, why in facts.unmeasured.items()}
    if run.communication_measured:
        reasons.pop("comm", None)
    elif run.steps:
        reasons["comm"] = reasons["wait"] = run.communication_gap or ""
    steps = run.totals.steps.sum()
    if steps and run.totals.count(Flag.NO_FORWARD).sum() == steps:
        reasons["forward"] = reasons["to_device"] = NO_MODEL
    return reasons


def _ranks(run: Run, unmeasured: dict[str, str]) -> list[RankReport]:
    nulls = dict.fromkeys(phase for phase in PHASES if phase in unmeasured)
    host = run.column("host_phases")
    columns = np.round(run.phases_ms, 3), run.ever(Flag.PRESENT), np.round(run.rank_samples_per_s, 3)
    return [
        RankReport(
            rank=rank,
            host=run.meta.ranks[rank].host if rank in run.meta.ranks else None,
            phases_ms=dict(zip(PHASES, means, strict=True)) | nulls if any(means) else dict.fromkeys(PHASES),
            steps=round(steps),
            samples_per_s=samples_per_s or None,
            host_phases_ms=None
            if host is None
            else dict(zip(PHASES, host[rank].round(3).tolist(), strict=True)),
        )
        for rank, (means, steps, samples_per_s) in enumerate(zip(*(c.tolist() for c in columns), strict=True))
    ]
