"""Rounds, and how long they would take without some of their time.

A round reaches from one meeting of all ranks, in a collective, to the next.

A step is the wrong unit for blame. A slow callback at the end of one step is waited for in the next, and
under accumulation the wait comes several steps later. Within a round, cause and wait lie together.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from ..records.phases import BACKWARD, CHECKPOINT, COMM, DATA, FORWARD, OWN, VALIDATION, WAIT
from ..records.steps import Array
from .stages import NO_STAGES, Stages

# With fewer rounds than this, one stall looks like a pattern.
MIN_ROUNDS = 4
# A serious fault is to be announced within 20 s or 30 steps, so `Rounds.present` is a little shorter.
PRESENT_MS, PRESENT_ROUNDS = 15_000, 24

ByPhase = Mapping[int, Array]  # for some phases, milliseconds as [round, rank]


@dataclass(frozen=True)
class Rounds:
    """A weighted sample of the run's rounds after warm-up. Arrays are [round, rank] unless marked."""

    first_step: Array  # [round]
    steps: Array  # [round]
    weight: Array  # [round]: how many rounds of the run each one stands for
    wall_ms: Array  # [round], as measured; a replay leaves it alone
    stretch: Array  # [round]: the number of the stretch that it lies in
    phases: Array  # [round, rank, phase], ms
    gc_phases: Array  # [round, rank, phase]: the part of `phases` that went into garbage collection
    late: Array  # the time over the peers' pace, taken step by step
    first_fetch: Array  # `data` in steps that began an epoch
    input_size: Array
    gradient_comm: Array
    redundant_comm: Array  # gradient_comm in steps without an optimizer step
    extra_comm: Array
    rival_ms: Array  # the time on a core of other threads that compete for the GIL
    received_bytes: Array  # in the exchanges between experts
    saving_steps: Array  # the steps that overlapped a background checkpoint write
    stages: Stages = NO_STAGES

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: slice | Array) -> "Rounds":
        return replace(self, **{name: values[part] for name, values in self._arrays()})

    def _arrays(self) -> list[tuple[str, Any]]:
        return [(one.name, getattr(self, one.name)) for one in fields(self) if one.name != "stages"]

    def of_ranks(self, ranks: list[int]) -> "Rounds":
        """Some of the ranks as a job of their own."""
        by_rank = {name: values[:, ranks] for name, values in self._arrays() if values.ndim > 1}
        return replace(self, stages=NO_STAGES, **by_rank)

    @cached_property
    def over_peers(self) -> Array:
        """Each rank's own time above its peers' pace."""
        return self.stages.each(excess, self.own)

    @cached_property
    def filling_ms(self) -> Array:
        """By round, how long a pipeline of stages like its quickest takes to fill and drain."""
        return self.stages.fill * self.of([FORWARD, BACKWARD]).min(axis=1)  # type: ignore[no-any-return]

    @cached_property
    def own(self) -> Array:
        """Each rank's time outside comm and wait."""
        return self.of(OWN)

    @cached_property
    def training_ms(self) -> Array:
        """By round, the wall time without validation and checkpoints, which come and go by design."""
        return self.wall_ms - self.of([VALIDATION, CHECKPOINT]).max(axis=1)  # type: ignore[no-any-return]

    @cached_property
    def step_ms(self) -> float:
        return float(self.per_step(self.wall_ms))

    @cached_property
    def means(self) -> Array:
        """The mean per step, as [rank, phase]."""
        return self.per_step(self.phases)

    @cached_property
    def total_steps(self) -> float:
        """How many steps of the run these rounds stand for."""
        return float(self.weight @ self.steps)

    @cached_property
    def stretches(self) -> list[slice]:
        edges = [0, *(np.flatnonzero(np.diff(self.stretch)) + 1).tolist(), len(self)]
        return [slice(start, stop) for start, stop in pairwise(edges)]

    @cached_property
    def quickest_step_ms(self) -> float:
        """The step time of the quickest stretch.

        A fault is measured against it, so later faults cannot hide it.
        """
        return min(float(self.per_step(self.wall_ms, part)) for part in self.stretches)

    @cached_property
    def present(self) -> slice:
        """The rounds of the last seconds.

        A fault that hits too few rounds to form a stretch still shows in them.
        """
        left_ms = np.cumsum((self.wall_ms * self.weight)[::-1])
        return slice(
            max(min(int((left_ms >= PRESENT_MS).sum()) - 1, len(self) - PRESENT_ROUNDS), 0), len(self)
        )

    @cached_property
    def parts(self) -> list[slice]:
        """Where a fault may show: the whole run, each stretch, and the present."""
        parts = slice(0, len(self)), *self.stretches, self.present
        return [slice(*ends) for ends in dict.fromkeys((part.start, part.stop) for part in parts)]

    def of(self, phases: list[int]) -> Array:
        chosen = np.zeros(self.phases.shape[2], self.phases.dtype)
        chosen[phases] = 1
        return np.einsum("nrp,p->nr", self.phases, chosen)  # type: ignore[no-any-return]

    def per_step(self, values: Array, part: slice = slice(None)) -> Array:
        """The mean per step of `values`, whose first axis is the round."""
        weight = (self.weight[part] / (self.weight[part] @ self.steps[part])).astype(np.float32)
        return np.einsum("n,n...->...", weight, values[part].astype(np.float32, copy=False))  # type: ignore[no-any-return]

    def share(self, ms: Array, part: slice = slice(None)) -> float:
        """The share of wall time that `ms`, an array by round, adds up to."""
        return float(self.weight[part] @ ms[part] / max(self.weight[part] @ self.wall_ms[part], 1e-9))

    def gain_ms(self, removed: Array, in_turns: bool = False, wait: Array | None = None) -> Array:
        """How much shorter each round gets if each rank has `removed` ms less to do.

        A rank can finish earlier by what it is spared plus what it spent waiting, and the round ends with
        the last rank. So nothing is gained from a rank that nobody was seen to wait for. With `in_turns`
        the ranks are spared their time on different steps of the round, so the savings may add up. `wait`
        stands in for the measured waiting after an earlier replay. In a pipeline every stage waits
        while it fills and drains, and would do so after any fix, so that much is no slack.
        """
        wait = self.phases[..., WAIT] if wait is None else wait
        slack, most = (wait + removed).min(axis=1), removed.max(axis=1)
        if self.stages:
            slack = np.maximum(slack - np.maximum(wait.min(axis=1), self.filling_ms), 0)
        if in_turns:
            most = np.minimum(removed.sum(axis=1), most * self.steps)
        return np.minimum(slack, most)  # type: ignore[no-any-return]

    def in_phases(self, removed: Array, phases: list[int]) -> dict[int, Array]:
        """Spread `removed` over `phases` in proportion to their time."""
        share = np.minimum(removed / np.maximum(self.of(phases), 1e-9), 1)
        return {phase: self.phases[..., phase] * share for phase in phases}

    def without(self, removed: ByPhase) -> "Rounds":
        """The rounds as they would be without `removed`."""
        phases, spared = self.phases.copy(), np.zeros_like(self.late)
        for phase, ms in removed.items():
            ms = np.minimum(ms, phases[..., phase])
            phases[..., phase] -= ms
            spared += ms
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


def lower_quartile(values: Array, axis: int = 0) -> Array:
    """The lower quartile along `axis`. Over ranks, it gives a healthy rank's pace even if most are slow."""
    at = (values.shape[axis] - 1) // 4
    return np.partition(values, at, axis=axis).take(at, axis=axis)  # type: ignore[no-any-return]
