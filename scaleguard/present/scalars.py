"""The series that trackers plot over time, under one set of names."""

import numpy as np

from ..analyse.groups import by_role
from ..analyse.run import Run
from ..analyse.totals import Totals
from ..records.goodput import Goodput
from ..records.phases import COMM, PHASES, WAIT
from ..records.report import Report
from ..records.steps import Array, Purpose
from .figures.memory import KINDS as MEMORY_KINDS
from .groups import blamed
from .mesh import role_rows

# Up to this many ranks each get their own series. Past it a chart shows the spread, and the culprits.
MAX_RANK_SERIES = 16
MAX_CULPRIT_SERIES = 4


def scalars_since(
    earlier: Totals | None, run: Run, report: Report, job: Goodput | None = None
) -> dict[str, float]:
    """Means over the steps since `earlier`, by "chart/series". What was not measured is left out."""
    now, before = run.totals, earlier or Totals(run.world_size)
    steps = now.steps - before.steps
    if not steps.any():
        return {}
    seen = steps > 0
    sums = now.phases_ms - before.phases_ms
    means = sums / np.maximum(steps, 1)[:, None]
    scalars = {"step/step_ms": float(sums.sum() / steps.sum())}
    if report.samples_per_s is not None and seen.all():
        scalars["throughput/samples_per_s"] = job_rate(run, now.samples - before.samples, sums)
    if run.tokens_per_s is not None and seen.all():
        tokens = now.columns["tokens"] - before.columns.get("tokens", 0)
        scalars["throughput/tokens_per_s"] = job_rate(run, tokens, sums)
    for name, figure in (
        ("throughput/model_flops_per_s", report.model_flops_per_s),
        ("efficiency/mfu", report.mfu),
    ):
        if figure and run.step_ms:
            scalars[name] = figure * run.step_ms / max(scalars["step/step_ms"], 1e-9)
    if report.bubble is not None and seen.all():
        scalars["pipeline/bubble"] = run.bubble_of(means)
    if role_rows(report) and run.communication_measured:
        earlier_sums = by_role(run, before)
        for role, by_name in by_role(run, now).items():
            *_, comm_ms, wait_ms = ((by_name - earlier_sums.get(role, 0)) / steps.max()).tolist()
            scalars |= {f"comm_by_role_ms/{role}": comm_ms, f"wait_by_role_ms/{role}": wait_ms}
    if report.efficiency is not None and seen.all():
        scalars["efficiency/estimated"] = float(run.efficiency_of(means, float(steps.max())))
    if job and job.goodput is not None:
        scalars["efficiency/goodput"] = job.goodput
    if bandwidth := _bandwidth(run, before):
        scalars["bandwidth/bits_per_s"] = bandwidth
        scalars["gradients/bytes"] = float(run.gradient_bytes or 0)
    for name in MEMORY_KINDS:
        if len(run.series) and (latest := np.nan_to_num(run.series[name][-1]).max()) > 0:
            scalars[f"memory/{name}"] = float(latest)
    culprits = list(blamed(report))
    for index, phase in enumerate(PHASES):
        # A phase that has never occurred would only add an empty chart.
        if phase not in report.unmeasured and (index in (COMM, WAIT) or now.phases_ms[:, index].any()):
            scalars[f"phases_ms/{phase}"] = float(means[seen, index].mean())
            for series, ms in _by_rank(means[:, index], seen, culprits).items():
                scalars[f"{phase}_ms/{series}"] = ms
    return scalars


def job_rate(run: Run, counts: Array, phases_ms: Array) -> float:
    """The whole job's samples or tokens a second, from each rank's sums over the same steps."""
    return float(1000 * counts / np.maximum(phases_ms.sum(axis=1), 1e-9) @ run.mesh.batch_shares)


def _bandwidth(run: Run, before: Totals) -> float | None:
    """The run's bandwidth, rescaled to how long reductions took lately."""
    if not run.bandwidth_bits_per_s or not run.exposed_reduction_ms or not run.gradient_bytes:
        return None
    moved = exposed_ms = 0.0
    for label, source in run.sources(Purpose.GRADIENTS).items():
        earlier = before.sources.get(label)
        moved += source.bytes - (earlier.bytes if earlier else 0)
        exposed_ms += source.comm_ms - (earlier.comm_ms if earlier else 0)
    if not moved or not exposed_ms:
        return None
    hidden_ms = run.hidden_reduction_ms
    lately_ms = exposed_ms * run.gradient_bytes / moved
    return run.bandwidth_bits_per_s * (run.exposed_reduction_ms + hidden_ms) / (lately_ms + hidden_ms)


def _by_rank(ms: Array, seen: Array, culprits: list[int]) -> dict[str, float]:
    if len(ms) <= MAX_RANK_SERIES:
        return {f"rank_{rank}": float(ms[rank]) for rank in np.flatnonzero(seen)}
    ordered = np.sort(ms[seen])
    spread = {"min": ordered[0], "median": ordered[len(ordered) // 2], "max": ordered[-1]}
    named = {f"rank_{rank}": ms[rank] for rank in culprits[:MAX_CULPRIT_SERIES] if seen[rank]}
    return {series: float(value) for series, value in (spread | named).items()}
