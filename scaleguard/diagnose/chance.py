"""Estimates how much of a loss could be the noise of a healthy but shared machine, in ms a step."""

from collections.abc import Sequence

import numpy as np

from ..analyse.run import Run
from ..records.phases import BACKWARD, COMM, COMPUTE, DATA, FORWARD, OPTIMIZER, OTHER, OWN, TO_DEVICE
from ..records.steps import Array
from .model.claims import Loss

# A thread that is on a core for this share of its own time is computing, not sleeping or blocked.
COMPUTING = 0.85
# Other load on a core comes and goes within seconds. One burst of it costs a job up to this much time.
SPELL_MS = 3000.0
# These phases do the same work on every step and rank, so their times show how fast a core is.
CONTROL = [DATA, TO_DEVICE, OPTIMIZER, OTHER]
# Collectives on one host are judged by this share of their rounds, the quickest.
QUICKEST = 0.1


def blocked_ms(run: Run) -> Array | None:
    """By rank, the time outside comm and wait in which it neither runs nor queues for a core.

    It is None on a GPU.
    """
    if (cpu_ms := run.column("cpu_ms")) is None or run.facts().device.kind != "cpu":
        return None
    wanted_ms = cpu_ms + run.run_queue_share * (run.step_ms or 0)
    return np.maximum(run.phases_ms[:, OWN].sum(axis=1) - wanted_ms, 0)  # type: ignore[no-any-return]


def is_computing(run: Run, ranks: Sequence[int], peers: Sequence[int] = ()) -> bool:
    """Whether `ranks` train on a CPU and are hardly blocked. Waits that their `peers` share don't count."""
    if (blocked := blocked_ms(run)) is None:
        return False
    own_ms, chosen = run.phases_ms[:, OWN].sum(axis=1), list(ranks)
    if len(peers):
        beside_ms = own_ms - run.phases_ms[:, COMPUTE].sum(axis=1)
        blocked = blocked - np.minimum(blocked, beside_ms)[list(peers)].mean()
    return bool(blocked[chosen].sum() <= (1 - COMPUTING) * own_ms[chosen].sum())


def slower_cores_ms(loss: Loss, usual: Array, slow: Array, has_changed: bool) -> float:
    """The part of `loss` that other load on the machine may explain, for CPU ranks that compute.

    `usual` and `slow` are mean times by phase. Other load normally slows every phase. It can also slow
    forward and backward alone, to half speed at worst, which is accepted as the cause only if the same cores
    were quicker at other times (`has_changed`).
    """

    def ratio(phases: list[int]) -> float:
        return float(slow[phases].sum() / max(usual[phases].sum(), 1e-9))

    model, work = ratio([FORWARD, BACKWARD]), [*OWN, COMM]
    less, more = sorted(ratio([phase]) - 1 for phase in (FORWARD, BACKWARD))
    is_even = model ** (1 / 3) <= ratio(CONTROL) <= model**3 or (has_changed and more <= min(2 * less, 1))
    explains_most = (model - 1) * usual[work].sum() >= (slow - usual)[work].sum() / 2
    is_the_cores = model > 1 and is_even and explains_most
    return min(loss.step_ms, SPELL_MS / loss.measured.total_steps) * is_the_cores


def out_of_step_ms(loss: Loss, usual: Array, slow: Array) -> float:
    """The part of `loss` that CPU ranks of one machine may lose by being in different phases at a time.

    They share its caches and memory, so a phase is up to twice as quick on a rank whose peers wait meanwhile.
    That explains the loss only as far as the peers (`usual`, by phase) are slower than these ranks (`slow`)
    in other phases.
    """
    later_ms = (slow - usual)[list(COMPUTE)]
    possible_ms = np.clip(later_ms, 0, usual[list(COMPUTE)]).sum()
    return min(loss.step_ms, float(possible_ms), float(-later_ms.clip(max=0).sum()))


def background_ms(run: Run, ranks: Sequence[int], peers: Sequence[int]) -> float:
    """The most that ScaleGuard's own threads can have taken from `ranks`, beyond their `peers`.

    A rank that computes shares its core and the GIL with them, and rank 0 has most of their work.
    """
    own_s, peers_s = ([run.counters(rank).background_cpu_s for rank in some] for some in (ranks, peers))
    return 1000 * max(min(own_s) - max(peers_s), 0.0) / run.rounds.total_steps


def our_share(run: Run) -> float:
    """The share of the run for which ScaleGuard's own threads have kept rank 0 alone from its core."""
    if run.world_size == 1 or not len(run.rounds) or not is_computing(run, [0], [1]):
        return 0.0
    return min(
        background_ms(run, [0], range(1, run.world_size)) / run.rounds.step_ms, float(run.run_queue_share[0])
    )


def queueing_ms(run: Run) -> float:
    """The time in a step that a rank waits for a core, averaged over the ranks."""
    return float(run.run_queue_share.mean()) * run.rounds.step_ms


def waking_ms(loss: Loss) -> float:
    """The part of a loss in collectives that is spent waiting for threads to be scheduled.

    CPU ranks of one host use no network, so only the quickest rounds show the real transfer time. All ranks
    work on the transfer at once, so even those rounds are slowed if the ranks outnumber the cores.
    """
    run = loss.run
    ms = (loss.ms[COMM].min(axis=1) / run.rounds.steps)[loss.ms[COMM].any(axis=1)]
    if not run.on_one_cpu_host or not ms.any():
        return queueing_ms(run)
    at_once = min(run.core_use.cores / run.world_size, 1) if run.core_use else 1
    return max(queueing_ms(run), loss.step_ms * (1 - at_once * float(np.quantile(ms, QUICKEST) / ms.mean())))
