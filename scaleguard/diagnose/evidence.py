"""Readings of a run that several rules need."""

from collections.abc import Sequence

import numpy as np

from ..analyse.recent import WINDOW_MS
from ..analyse.run import Run
from ..records import wording
from ..records.phases import BACKWARD, COMM, DATA, FORWARD, OPTIMIZER, OTHER, OWN, TO_DEVICE, WAIT
from ..records.steps import Array

# From here on nvidia-smi looks "fully busy" to a user, and comm plus wait is "high".
BUSY_GPU, HIGH_SYNC = 0.8, 0.2
# A thread that is on a core for this share of its own time is computing, not sleeping or blocked.
COMPUTING = 0.85
# These phases do the same work on every step and rank, so their times show how fast a core is.
CONTROL = [DATA, TO_DEVICE, OPTIMIZER, OTHER]


def slowest_span(run: Run, ranks: Sequence[int], peers: Sequence[int] = ()) -> tuple[str, float] | None:
    """The callback or logger in which `ranks` spend most beyond `peers`, and their ms a step in it."""
    best, best_excess = None, 0.0
    for label, sums in run.totals.spans_ms.items():
        means = run.totals.per_step(sums)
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
        f" The GPUs read {wording.percent(float(np.mean(readings)))} busy all the same: "
        "waiting in a collective counts as utilisation."
    )


def steady_share(run: Run, removed: Array) -> float:
    """The share of a round that `removed`, which is time in collectives, takes even when all goes well.

    A slow link is slow on every step. Between the CPU ranks of one host there is no link, and a collective
    mostly waits for threads to wake up, so there only the quickest rounds show what it really costs.
    """
    shares = np.sort(run.rounds.gain_ms(removed) / run.rounds.wall_ms)
    return float(shares[len(shares) // (10 if run.on_one_cpu_host else 2)] - run.run_queue_share.mean())


def is_computing(run: Run, ranks: Sequence[int]) -> bool:
    """Whether `ranks` train on a CPU, and spend their own time on a core or waiting for one."""
    cpu_ms, chosen = run.column("cpu_ms"), list(ranks)
    if cpu_ms is None or run.facts().device.kind != "cpu":
        return False
    wanted_ms = cpu_ms[chosen] + run.run_queue_share[chosen] * (run.step_ms or 0)
    return bool(wanted_ms.sum() >= COMPUTING * run.phases_ms[chosen][:, OWN].sum())


def background_share(run: Run, ranks: Sequence[int], peers: Sequence[int]) -> float:
    """The most of the run that ScaleGuard's own threads can have taken from `ranks`, beyond their `peers`.

    A rank that computes shares its core and the GIL with them, and rank 0 has most of their work.
    """
    if not is_computing(run, ranks):
        return 0.0
    own_s, peers_s = ([run.counters(rank).background_cpu_s for rank in some] for some in (ranks, peers))
    return 1000 * max(min(own_s) - max(peers_s), 0.0) / float(run.rounds.wall_ms @ run.rounds.weight)


def _ratio(usual: Array, slow: Array, phases: list[int]) -> float:
    """How many times as long `phases` take together in `slow` as in `usual`."""
    return float(slow[phases].sum() / max(usual[phases].sum(), 1e-9))


def slower_cores(usual: Array, slow: Array) -> bool:
    """Whether the means by phase `slow` are those of `usual` on a slower core: everything grew, not only
    the model's work."""
    model, control = _ratio(usual, slow, [FORWARD, BACKWARD]), _ratio(usual, slow, CONTROL)
    return bool(model > 1 and model ** (1 / 3) <= control <= model**3)


def slower_arithmetic(usual: Array, slow: Array) -> bool:
    """Whether forward and backward grew alike, by no more than a neighbour that takes half of a core would
    make them. Such a neighbour can leave the other phases as they were."""
    less, more = sorted(_ratio(usual, slow, [phase]) - 1 for phase in (FORWARD, BACKWARD))
    return bool(0 < more <= min(2 * less, 1))


def pace_explains(usual: Array, slow: Array) -> bool:
    """Whether at least half of the growth would come from all work slowing as much as the model's did."""
    growth, work = _ratio(usual, slow, [FORWARD, BACKWARD]) - 1, [*OWN, COMM]
    return bool(growth * usual[work].sum() >= (slow - usual)[work].sum() / 2)


def fills_a_window(ms: float) -> bool:
    """Whether something that has lasted `ms` is how the job runs now, whatever brought it about."""
    return ms >= WINDOW_MS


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


def time_over_peers(run: Run, ranks: Sequence[int], phases: list[int]) -> Array:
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
