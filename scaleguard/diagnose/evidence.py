"""Readings of a run that several rules need."""

import math
from collections.abc import Sequence

import numpy as np

from ..analyse.run import Run
from ..records import wording
from ..records.phases import COMM, WAIT
from ..records.steps import Array
from .model.claims import Loss

# From here on nvidia-smi looks "fully busy" to a user, and comm plus wait is "high".
BUSY_GPU, HIGH_SYNC = 0.8, 0.2
# This share of a rank's rounds, the quickest, is assumed to be free of an event, however frequent it is.
USUAL = 0.1
# From this share of a phase on, the time that other rules have claimed is pointed out.
OTHER_FINDINGS = 0.15


def slowest_span(
    run: Run, ranks: Sequence[int], peers: Sequence[int] = (), most_ms: float = math.inf
) -> tuple[str, float] | None:
    """The callback or logger in which `ranks` spend most beyond `peers`, and their ms a step in it.

    One that takes longer than `most_ms` on any of `ranks` is skipped, since it is a separate fault.
    """
    best, best_excess = None, 0.0
    for label, sums in run.totals.spans_ms.items():
        means = run.totals.per_step(sums)
        if means[list(ranks)].max() > most_ms:
            continue
        own = float(means[list(ranks)].mean())
        if (excess_ms := own - (float(means[list(peers)].mean()) if peers else 0)) > best_excess:
            best, best_excess = (run.name(label), own), excess_ms
    return best


def run_less_often(callback: str) -> str:
    return f"Run {callback} less often, or move its work off the training thread."


def busy_gpu_note(run: Run) -> str:
    """A sentence for those who take a busy GPU as proof that nothing is waiting."""
    readings = [c.gpu.utilisation for c in run.meta.counters.values() if c.gpu and c.gpu.samples]
    if not readings or np.mean(readings) < BUSY_GPU or run.share(COMM, WAIT) < HIGH_SYNC:
        return ""
    return (
        f"The GPUs read {wording.percent(float(np.mean(readings)))} busy all the same: "
        "waiting in a collective counts as utilisation."
    )


def other_findings_note(loss: Loss, ranks: Sequence[int], phase: int) -> str:
    """A sentence that says why a loss is much less than its phase's time in the table."""
    all_ms, left_ms = (
        float(rounds.means[list(ranks), phase].mean()) for rounds in (loss.measured, loss.run.rounds)
    )
    if all_ms - left_ms < OTHER_FINDINGS * all_ms:
        return ""
    return f" Other findings account for {wording.milliseconds(all_ms - left_ms)} of that time."


def mask(run: Run, ranks: Sequence[int]) -> Array:
    chosen = np.zeros(run.world_size, bool)
    chosen[list(ranks)] = True
    return chosen


def largest_spikes(run: Run, phases: list[int], counts: Array) -> Array:
    """[round, rank]: time in `phases` above each rank's usual, in as many of its highest rounds as `counts`.

    This is the most that so many events can have cost.
    """
    rounds = run.rounds
    values = rounds.of(phases) / rounds.steps[:, None]
    order = np.argsort(-values, axis=0)
    weight, hit = rounds.weight[order], np.zeros(values.shape, bool)
    np.put_along_axis(hit, order, np.cumsum(weight, axis=0) - weight < counts - 1e-9, axis=0)
    usual = np.quantile(values, USUAL, axis=0)
    return np.maximum(values - usual, 0) * hit * rounds.steps[:, None]  # type: ignore[no-any-return]


def time_over_peers(run: Run, ranks: Sequence[int], phases: list[int]) -> Array:
    """[round, rank]: how much longer `ranks` spend in `phases` than their peers, who must exist."""
    values, chosen = run.rounds.of(phases), mask(run, ranks)
    peers = run.mesh.stages.peers(ranks, run.world_size)
    return np.maximum(values - values[:, peers].mean(axis=1, keepdims=True), 0) * chosen  # type: ignore[no-any-return]
