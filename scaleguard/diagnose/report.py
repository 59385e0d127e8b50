"""Makes the report of an analysed run: its figures, its findings and the verdict."""

from collections.abc import Sequence

import numpy as np

from ..analyse.device_use import device_use
from ..analyse.run import Run
from ..records.phases import PHASES
from ..records.report import RankReport, Report
from ..records.steps import Flag
from .baseline import SCALES_WELL, measured_scaling, mismatch_note
from .engine import Failed, diagnose
from .notes import lost_steps_note, stall_note, validation_note, warmup_note
from .rule import Rule
from .verdict import verdict

NO_MODEL = (
    "the model was never seen being called, so this time is in `other`. "
    "The step must call the module itself, outside any compiled function"
)
NO_NVML = "the GPU caught up with its host, and NVML gave too few readings to tell how much it did meanwhile"
NO_BATCH_SIZE = "the batch size cannot be read from what the batches have stored; pass the batch_size option"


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
    healthy, sentence = verdict(run, diagnosis, bool(broken))
    remarks = warmup_note(run), validation_note(run), mismatch_note(run), lost_steps_note(run)
    notes = [*notes, *dict.fromkeys(broken), *filter(None, remarks)]
    if run.communication_gap and run.communication_measured:
        notes.append(f"comm and wait are incomplete: {run.communication_gap}.")
    if healthy is not False and not any(f.cost for f in (*findings, *diagnosis.ignored)):
        notes += filter(None, [stall_note(run)])
    if scaling := measured_scaling(run):
        notes.append(scaling.note)
        if healthy and scaling.efficiency < SCALES_WELL:
            sentence = f"Healthy from inside, but it has only {scaling.gain}."
    if ignored := run.meta.ignore:
        notes.append(f"Ignored rules: {', '.join(ignored)}.")
    use = device_use(run)
    busy = float(use.busy[run.recorded].mean()) if use else None
    if busy is not None and np.isnan(busy):
        busy, unmeasured["device_busy"] = None, NO_NVML
    samples_per_s, bandwidth = run.samples_per_s, run.bandwidth_bits_per_s
    return Report(
        verdict=sentence,
        healthy=healthy,
        world_size=run.world_size,
        steps=run.steps,
        warmup_steps=round(run.warmup.job_steps) if run.warmed_up else 0,
        step_ms=_figure(run.step_ms),
        samples_per_s=_figure(samples_per_s),
        distinct_samples_per_s=_figure(samples_per_s and samples_per_s * run.distinct_share),
        efficiency=_figure(run.efficiency),
        device_busy=_figure(busy),
        work=run.work,
        gradient_bytes=run.gradient_bytes,
        bandwidth_bits_per_s=_figure(bandwidth),
        bandwidth_is_upper_bound=bandwidth is not None and run.overlap_ms is None,
        ranks=_ranks(run, unmeasured),
        findings=findings,
        unmeasured=unmeasured,
        notes=notes,
        run_dir=run_dir,
    )


def _figure(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")


def _unmeasured(run: Run) -> dict[str, str]:
    reasons = {phase: why for facts in run.meta.ranks.values() for phase, why in facts.unmeasured.items()}
    if run.communication_measured:
        reasons.pop("comm", None)
    elif run.steps:
        reasons["comm"] = reasons["wait"] = run.communication_gap or ""
    steps = run.totals.steps.sum()
    if steps and run.totals.count(Flag.NO_FORWARD).sum() == steps:
        reasons["forward"] = reasons["to_device"] = NO_MODEL
    if steps and not run.totals.samples.any():
        reasons["samples_per_s"] = NO_BATCH_SIZE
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
