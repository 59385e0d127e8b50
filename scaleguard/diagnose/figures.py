"""The headline figures of a report."""

import numpy as np
from msgspec.structs import replace

from ..analyse.device_use import device_use
from ..analyse.flops import flops_per_s, peak_flops
from ..analyse.groups import group_reports, role_reports
from ..analyse.run import Run
from ..records import wording
from ..records.report import Report
from ..records.steps import Flag

NO_NVML = "the GPU caught up with its host, and NVML gave too few readings to tell how much it did meanwhile"
NO_BATCH_SIZE = "neither the loader nor the batches show the batch size"
ESTIMATED = "To keep measuring cheap, collectives were timed on {} of the steps; the rest are estimated."
BRIEF = "To keep measuring cheap, {} of the batches were read; the size of the rest is estimated."
PADDING_COUNTED = "Tokens a second include padding: the attention mask was on a GPU, or had another shape."


def with_figures(report: Report, run: Run) -> Report:
    """`report` with the run's figures, and with the reason for each one that is not known."""
    unmeasured = dict(report.unmeasured)
    if run.totals.steps.any() and not run.rank_samples_per_s.any():
        unmeasured["samples_per_s"] = f"{run.count_disagreement or NO_BATCH_SIZE}; pass the batch_size option"
    batching = run.facts().batching
    use = device_use(run)
    busy = float(use.busy[run.recorded].mean()) if use else None
    if busy is not None and np.isnan(busy):
        busy, unmeasured["device_busy"] = None, NO_NVML
    timed, read = (
        1 - float(run.totals.count(flag).max()) / max(run.totals.job_steps, 1)
        for flag in (Flag.ESTIMATED, Flag.BRIEF)
    )
    notes = [PADDING_COUNTED] * bool(run.tokens_per_s and batching.padding_counted)
    notes += [ESTIMATED.format(wording.percent(timed))] * (timed < 1)
    notes += [BRIEF.format(wording.percent(read))] * (read < 1)
    samples_per_s, bandwidth = run.samples_per_s, run.bandwidth_bits_per_s
    flops, peak = flops_per_s(run), peak_flops(run)
    # Few CPU users want these figures, so their absence is explained only on a GPU or if an option is set.
    if run.facts().device.kind == "cuda" or run.meta.flops_per_step or run.meta.peak_flops:
        if flops.text and not flops.value:
            why = f"{flops.text}; pass the flops_per_step option"
            unmeasured |= dict.fromkeys(("model_flops_per_s", "mfu"), why)
        elif flops.value and not peak.value:
            unmeasured["mfu"] = f"{peak.text}; pass the peak_flops option"
    mfu = flops.value / peak.value if flops.value and peak.value else None
    if mfu and mfu > 1:
        mfu, unmeasured["mfu"] = None, f"the FLOPs from {flops.text} exceed the peak from {peak.text}"
    return replace(
        report,
        step_ms=_figure(run.step_ms),
        samples_per_s=_figure(samples_per_s),
        distinct_samples_per_s=_figure(samples_per_s and samples_per_s * run.distinct_share),
        samples_source=(batching.source or None) if samples_per_s else None,
        tokens_per_s=_figure(run.tokens_per_s),
        parameters=(run.mesh.model and run.mesh.model.parameters) or None,
        model_flops_per_s=_figure(flops.value),
        mfu=_figure(mfu),
        flops_source=flops.text if flops.value else None,
        peak_source=peak.text if mfu else None,
        bubble=_figure(run.bubble),
        mesh=run.mesh.report(),
        roles=role_reports(run),
        efficiency=_figure(run.efficiency),
        device_busy=_figure(busy),
        work=run.work,
        groups=group_reports(run),
        measured_in_full=round(min(timed, read), 4),
        gradient_bytes=run.gradient_bytes,
        bandwidth_bits_per_s=_figure(bandwidth),
        bandwidth_is_upper_bound=bandwidth is not None and run.overlap_ms is None,
        unmeasured=unmeasured,
        notes=report.notes + notes,
    )


def _figure(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
