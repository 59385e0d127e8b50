"""Readings of a run that several rules need."""

from collections.abc import Sequence

import numpy as np

from ..analyse.run import Run
from ..records import wording
from ..records.phases import BACKWARD, COMM, FORWARD, WAIT
from ..records.steps import Array

# From here on nvidia-smi looks "fully busy" to a user, and comm plus wait is "high".
BUSY_GPU, HIGH_SYNC = 0.8, 0.2
# For about this long, a shared machine can run everything this much slower with nothing wrong.
DRIFT_MS, MAX_DRIFT = 30_000, 1.8
# A phase with less of the step than this is too noisy to say how fast the machine is.
TELLING_SHARE = 0.1
# Over loopback, gloo takes up to this long for two ranks' collective on a shared machine, however small.
WAKE_UP_MS, MAX_WAKE_UP_MS, MAX_WAKE_UP_HOPS, MAX_WAKE_UP_SHARE = 4.0, 8.0, 3, 0.3


def slowest_span(run: Run, ranks: Sequence[int], peers: Sequence[int] = ()) -> tuple[str, float] | None:
    """The callback or logger in which `ranks` spend most beyond `peers`, and their ms a step in it."""
    best, best_lead = None, 0.0
    for label, sums in run.totals.spans_ms.items():
        means = run.totals.per_step(sums)
        own = float(means[list(ranks)].mean())
        if (lead := own - (float(means[list(peers)].mean()) if peers else 0)) > best_lead:
            best, best_lead = (run.name(label), own), lead
    return best


def busy_gpu_note(run: Run) -> str:
    """A sentence for those who take a busy GPU as proof that nothing is waiting."""
    readings = [c.gpu.utilisation for c in run.meta.counters.values() if c.gpu and c.gpu.samples]
    if not readings or np.mean(readings) < BUSY_GPU or run.share(COMM, WAIT) < HIGH_SYNC:
        return ""
    return (
        f" The GPUs read {wording.percent(float(np.mean(readings)))} busy all the same: "
        "waiting in a collective counts as utilisation."
    )


def is_wake_up_time(run: Run, comm_ms: float, calls: float) -> bool:
    """Whether `comm_ms` a step in `calls` collectives is only the threads of one host waking each other.

    That says more about the machine's load than about the job, unless the steps are tiny beside it.
    """
    # A ring's hops, and so the wake-ups, grow with its ranks.
    allowed_ms = min(WAKE_UP_MS * calls, MAX_WAKE_UP_MS) * min(run.world_size - 1, MAX_WAKE_UP_HOPS)
    return run.on_one_cpu_host and comm_ms < min(allowed_ms, MAX_WAKE_UP_SHARE * run.rounds.step_ms)


def could_be_drift(before: Array, after: Array) -> bool:
    """Whether a step grew, from the means by phase `before` to those `after`, as it does when a shared
    machine gets busier: moderately, and in forward and backward alike."""
    ratio = after.sum() / before.sum()
    old, new = before[[FORWARD, BACKWARD]], after[[FORWARD, BACKWARD]]
    alike = (new > old * (1 + (ratio - 1) / 2)) & (old >= TELLING_SHARE * before.sum())
    return bool(ratio < MAX_DRIFT and alike.all())


def main_phase(run: Run, removed: Array) -> int:
    """The phase that holds most of `removed`, which is [round, rank, phase]."""
    return int(run.rounds.per_step(removed).sum(axis=0).argmax())


def main_ranks(per_rank: Array) -> list[int]:
    """The ranks that hold a real part of `per_rank`: at least a third of what the worst one does."""
    return np.flatnonzero(per_rank >= per_rank.max() / 3).tolist()


def mask(run: Run, ranks: Sequence[int]) -> Array:
    chosen = np.zeros(run.world_size, bool)
    chosen[list(ranks)] = True
    return chosen


def lead_over_peers(run: Run, ranks: Sequence[int], phases: list[int]) -> Array:
    """[round, rank]: how much longer `ranks` spend in `phases` than the others, who must exist."""
    values, chosen = run.rounds.of(phases), mask(run, ranks)
    return np.maximum(values - values[:, ~chosen].mean(axis=1, keepdims=True), 0) * chosen  # type: ignore[no-any-return]


def largest_spikes(run: Run, phases: list[int], share: Array) -> Array:
    """[round, rank]: time in `phases` above each rank's usual, in the highest `share` of its rounds.

    This is the most that an event which hit that share of a rank's rounds can have cost.
    """
    rounds = run.rounds
    values = rounds.of(phases) / rounds.steps[:, None]
    order = np.argsort(-values, axis=0)
    weight = rounds.weight[order] / rounds.weight.sum()
    hit = np.zeros(values.shape, bool)
    np.put_along_axis(hit, order, np.cumsum(weight, axis=0) - weight < share - 1e-9, axis=0)
    usual = np.sort(values, axis=0)[len(values) // 10]
    return np.maximum(values - usual, 0) * hit * rounds.steps[:, None]  # type: ignore[no-any-return]
