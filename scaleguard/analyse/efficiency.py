"""Estimates the step of one rank alone, and from it the efficiency that `compare` would measure."""

from typing import TYPE_CHECKING

import numpy as np

from ..records.phases import OWN
from ..records.steps import Array
from .rounds import lower_quartile

if TYPE_CHECKING:
    from .run import Run

# A rank counts as no slower than its peers within this share of a step, plus this many standard errors.
SAME_PACE, STANDARD_ERRORS = 0.03, 3.0


class Pace:
    """Estimates the step time at the peers' pace, telling a slow rank from larger inputs and from noise."""

    def __init__(self, run: "Run") -> None:
        rounds, self._recorded = run.rounds, run.recorded
        self._input = np.maximum(run.totals.per_step(run.totals.input_size)[run.recorded], 1)
        stages = run.mesh.stages.ranks if run.recorded.all() else ()
        self._peers = [np.array(ranks) for ranks in stages] or [np.arange(run.recorded.sum())]
        # By phase, this is how much the lateness of a quick rank varies from step to step.
        self._deviation_ms = np.zeros(len(OWN))
        if len(rounds) > 1 and run.world_size > 1:
            own = rounds.phases[..., OWN]
            late = rounds.stages.each(lambda ms: ms - ms.min(axis=1, keepdims=True), own)
            self._deviation_ms = lower_quartile((late / np.sqrt(rounds.steps)[:, None, None]).std(axis=0))
        self._queued_share = use.queued_ms / (run.step_ms or 1) if (use := run.core_use) else 0.0

    def alone_ms(self, phases_ms: Array, steps: Array | float) -> Array:
        """The step at the peers' pace, without comm, wait, or queueing behind other ranks for a core.

        `phases_ms` are means over `steps` steps, as [..., rank, phase].
        """
        phases_ms = phases_ms[..., self._recorded, :]
        own, step_ms = phases_ms[..., OWN], phases_ms.sum(axis=-1).mean(axis=-1)
        # The lower quartile is the peers' pace even when most ranks are the slow ones.
        peer = np.zeros(own.shape, int)
        for ranks in self._peers:
            order = np.argsort(own[..., ranks, :], axis=-2)
            peer[..., ranks, :] = ranks[order[..., [(len(ranks) - 1) // 4], :]]
        # Work that comes with a larger input would have to be done by one rank alone too.
        larger = np.maximum(self._input[:, None] / self._input[peer], 1)
        due = np.take_along_axis(own, peer, axis=-2) * larger
        chance = STANDARD_ERRORS * self._deviation_ms / np.sqrt(np.maximum(steps, 1))[..., None, None]
        is_slow = own > due + SAME_PACE * step_ms[..., None, None] + chance
        paced_ms = np.where(is_slow, due, own).sum(axis=-1).mean(axis=-1)
        # A rank that was slow for want of a core has had that time taken off already.
        spared_ms = own.sum(axis=-1).mean(axis=-1) - paced_ms
        queued_ms = np.clip(self._queued_share * step_ms - spared_ms, 0, None)
        return np.maximum(paced_ms - queued_ms, 0)  # type: ignore[no-any-return]
