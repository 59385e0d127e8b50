"""Rounds: the stretches between two meetings of all ranks, and the replay that prices a fix.

A step is the wrong unit for blame. A slow callback at the end of one step is waited for in the next, and
under accumulation the wait comes several steps later. Within a round, cause and wait lie together.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from ..records.phases import COMM, DATA, OWN, WAIT
from ..records.steps import Array


@dataclass(frozen=True)
class Rounds:
    """A weighted sample of the run's rounds after warm-up. Arrays are [round, rank] unless marked."""

    first_step: Array  # [round]
    steps: Array  # [round]
    weight: Array  # [round]: how many rounds of the run each one stands for
    wall_ms: Array  # [round], as measured; a replay leaves it alone
    phases: Array  # [round, rank, phase], ms
    gc_phases: Array  # [round, rank, phase]: the part of `phases` that went into garbage collection
    late: Array  # the time over the peers' pace, taken step by step
    first_fetch: Array  # `data` in steps that began an epoch
    input_size: Array
    gradient_comm: Array
    redundant_comm: Array  # gradient_comm in steps without an optimizer step
    extra_comm: Array

    def __len__(self) -> int:
        return len(self.steps)

    @cached_property
    def own(self) -> Array:
        """Each rank's time outside comm and wait."""
        return self.of(OWN)

    @cached_property
    def step_ms(self) -> float:
        return float(self.per_step(self.wall_ms))

    @cached_property
    def gc(self) -> Array:
        return self.gc_phases.sum(axis=2)  # type: ignore[no-any-return]

    def since(self, step: int) -> "Rounds":
        """The rounds from `step` on, which is counted from 0."""
        first = int(np.searchsorted(self.first_step, step))
        return Rounds(**{column.name: getattr(self, column.name)[first:] for column in fields(self)})

    def of(self, phases: list[int]) -> Array:
        chosen = np.zeros(self.phases.shape[2], self.phases.dtype)
        chosen[phases] = 1
        return np.einsum("nrp,p->nr", self.phases, chosen)  # type: ignore[no-any-return]

    def per_step(self, values: Array) -> Array:
        """The mean per step of `values`, whose first axis is the round."""
        weight = (self.weight / (self.weight * self.steps).sum()).astype(np.float32)
        return np.einsum("n,n...->...", weight, values.astype(np.float32, copy=False))  # type: ignore[no-any-return]

    def gain_ms(self, removed: Array, in_turns: bool = False) -> Array:
        """How much shorter each round gets if each rank has `removed` ms less to do.

        A rank can finish earlier by what it is spared plus what it spent waiting, and the round ends with
        the last rank. So nothing is gained from a rank that nobody was seen to wait for. With `in_turns`
        the ranks are spared their time on different steps of the round, so the savings may add up.
        """
        slack, most = (self.phases[..., WAIT] + removed).min(axis=1), removed.max(axis=1)
        if in_turns:
            most = np.minimum(removed.sum(axis=1), most * self.steps)
        return np.minimum(slack, most)  # type: ignore[no-any-return]

    def price(self, removed: Array, spikes: int = 0, in_turns: bool = False) -> float:
        """The share of wall time won by `removed`, with the `spikes` largest gains cut to the next one."""
        gain = self.gain_ms(removed, in_turns)
        if spikes:
            gain = np.minimum(gain, np.sort(gain)[-min(spikes + 1, len(gain))])
        return float(self.per_step(gain)) / self.step_ms if self.step_ms else 0.0

    def in_phases(self, removed: Array, phases: list[int]) -> Array:
        """Spread `removed` over `phases` in proportion to their time, as [round, rank, phase]."""
        spread = np.zeros_like(self.phases)
        share = np.minimum(removed / np.maximum(self.of(phases), 1e-9), 1)
        for phase in phases:
            spread[..., phase] = self.phases[..., phase] * share
        return spread

    def without(self, removed: Array) -> "Rounds":
        """The rounds as they would be without `removed`, which is [round, rank, phase]."""
        removed = np.minimum(removed, self.phases)
        spared = removed.sum(axis=2)
        phases = self.phases - removed
        phases[..., WAIT] += spared - self.gain_ms(spared)[:, None]
        first_fetch = np.minimum(self.first_fetch, phases[..., DATA])
        return replace(self, phases=phases, first_fetch=first_fetch, late=np.maximum(self.late - spared, 0))


def own_time(phases: Array) -> Array:
    """The time outside comm and wait, where the last axis of `phases` is the phase."""
    return np.einsum("...p->...", phases) - phases[..., COMM] - phases[..., WAIT]  # type: ignore[no-any-return]


def peers_pace(values: Array) -> Array:
    """The lower median over ranks, as [round, 1]. Of two ranks, that is the faster one."""
    middle = (values.shape[1] - 1) // 2
    return np.partition(values, middle, axis=1)[:, middle : middle + 1]


def excess(values: Array) -> Array:
    """How far each rank is above its peers' pace in each round."""
    return np.maximum(values - peers_pace(values), 0)  # type: ignore[no-any-return]
