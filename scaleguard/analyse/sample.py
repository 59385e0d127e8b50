"""Cuts steps into rounds and keeps a bounded sample of them, however long the run.

The sample is a priority sample: a round is kept with a chance in proportion to its duration and weighted
to match, so a rare long checkpoint is not missed. The chance comes from the step's number, which makes the
live analysis and a later one of the run folder agree.
"""

import numpy as np

from ..records.phases import ASIDE, DATA, PHASES, WAIT
from ..records.steps import Array, Block, Flag, has
from .rounds import Rounds

SAMPLE_CELLS = 65_536  # rounds times ranks: about 5 MB
MIN_ROUNDS, MAX_ROUNDS = 32, 1024
# Ranks that have not met for this many steps do not depend on each other: each step is then a round.
MAX_ROUND_STEPS = 256

_P = len(PHASES)
_GC, _GC_BY_PHASE, _FIRST_FETCH, _INPUT, _GRADIENT, _REDUNDANT, _EXTRA, _CHANNELS = range(_P, _P + 8)
_INFO = np.dtype(
    [("first_step", "i8"), ("steps", "i8"), ("weight", "f8"), ("wall", "f8"), ("priority", "f8")]
)


class RoundSample:
    def __init__(self, world_size: int) -> None:
        self._capacity = int(np.clip(SAMPLE_CELLS // world_size, MIN_ROUNDS, MAX_ROUNDS))
        self._info = np.zeros(0, _INFO)
        self._values = np.zeros((self._capacity, world_size, _CHANNELS), np.float32)
        self._threshold = 0.0  # the highest priority that was dropped
        self._open = np.zeros((world_size, _CHANNELS), np.float32)  # the round that has not ended yet
        self._open_steps = 0
        self._next_step = 0
        self._last_meeting = -MAX_ROUND_STEPS
        self._whole = False  # whether the open round was seen from its start

    def add(self, block: Block, keep: bool = True) -> None:
        """Take in a block. Without `keep` it is warm-up, and only says where the next round starts."""
        rows, steps = block.rows, block.first_step + np.arange(len(block.rows))
        if block.first_step != self._next_step:
            self._whole = False
        self._next_step = int(steps[-1]) + 1
        met = np.asarray((has(rows, Flag.MET) & has(rows, Flag.SPLIT)).all(axis=1))
        last_meeting = np.maximum.accumulate(np.where(met, steps, self._last_meeting))
        self._last_meeting = int(last_meeting[-1])
        complete = np.asarray(block.present.all(axis=1))
        ends = np.flatnonzero(met | (steps - last_meeting >= MAX_ROUND_STEPS) | ~complete)

        # Each step has two slots, before and after its meeting. Rounds are sums over runs of slots.
        head, tail = _channels(rows, met)
        head[0] += self._open
        head[1:] += tail[:-1]
        closed = int(ends[-1]) + 1 if len(ends) else 0
        self._open = head[closed:].sum(axis=0) + tail[-1]
        if not closed:
            self._open_steps += len(rows)
            self._whole &= keep
            return
        starts = np.r_[0, ends[:-1] + 1]
        values = head[:closed] if len(ends) == closed else np.add.reduceat(head[:closed], starts)
        lengths = ends + 1 - starts
        lengths[0] += self._open_steps
        usable = complete[ends] & np.r_[self._whole or steps[0] == 0, complete[ends[:-1]]]
        self._open_steps = len(rows) - closed
        self._whole = bool(complete[ends[-1]]) and (keep or not self._open_steps)
        if keep:
            self._keep(values, steps[ends] + 1 - lengths, lengths, usable, block.weight)

    def _keep(self, values: Array, first_step: Array, steps: Array, usable: Array, weight: float) -> None:
        new = np.zeros(len(values), _INFO)
        new["first_step"], new["steps"], new["weight"] = first_step, steps, weight
        new["wall"] = np.einsum("nrp->n", values[..., :_P]) / values.shape[1]
        new["priority"] = new["wall"] * weight / _uniform(first_step)
        candidates = np.flatnonzero(usable & (new["priority"] > self._threshold))
        held = len(self._info)
        priority = np.r_[self._info["priority"], new["priority"][candidates]]
        if len(priority) > self._capacity:
            self._threshold = float(np.sort(priority)[-self._capacity - 1])
        entering = candidates[priority[held:] > self._threshold]
        vacant = np.r_[np.flatnonzero(priority[:held] <= self._threshold), held : self._capacity]
        places = vacant[: len(entering)]
        self._info = np.resize(self._info, max(held, int(places.max(initial=-1)) + 1))
        self._info[places] = new[entering]
        self._values[places] = values[entering]

    def rounds(self) -> Rounds:
        order = np.argsort(self._info["first_step"])
        info, values = self._info[order], self._values[order]
        if len(info) and not self._threshold and self._whole:
            self._add_last_pause(info, values)
        return Rounds(
            first_step=info["first_step"],
            steps=info["steps"],
            weight=np.maximum(info["weight"], self._threshold / np.maximum(info["wall"], 1e-9)),
            wall_ms=info["wall"],
            phases=values[..., :_P],
            gc=values[..., _GC],
            gc_phase=np.rint(values[..., _GC_BY_PHASE] / np.maximum(values[..., _GC], 1e-9)).astype(np.int8),
            first_fetch=values[..., _FIRST_FETCH],
            input_size=values[..., _INPUT],
            gradient_comm=values[..., _GRADIENT],
            redundant_comm=values[..., _REDUNDANT],
            extra_comm=values[..., _EXTRA],
        )

    def _add_last_pause(self, info: Array, values: Array) -> None:
        """Add a checkpoint or validation after the last meeting to the last round, as if it were waited for.

        Epochs end in those, so a short run would otherwise lose a large part of them.
        """
        usual = np.sort(values[..., ASIDE] / info["steps"][:, None, None], axis=0)[(len(info) - 1) // 2]
        pause = np.maximum(self._open[:, ASIDE] - usual * (self._open_steps + 1), 0)
        own = pause.sum(axis=1)
        values[-1][:, ASIDE] += pause
        values[-1, :, WAIT] += own.max() - own
        info["wall"][-1] += own.max()


def _channels(rows: Array, met: Array) -> tuple[Array, Array]:
    """Each step's values before and after its meeting. A step without one lies wholly before the next."""
    head = np.empty((*rows.shape, _CHANNELS), np.float32)
    tail = np.zeros_like(head)
    tail[..., :_P] = rows["tail"]
    tail[..., _GC] = rows["gc_tail"]
    tail[~met] = 0
    np.maximum(rows["phases"] - tail[..., :_P], 0, out=head[..., :_P])
    head[..., _GC] = rows["gc"] - tail[..., _GC]
    for part in (head, tail):
        part[..., _GC_BY_PHASE] = part[..., _GC] * rows["gc_phase"]
    head[..., _FIRST_FETCH] = rows["phases"][..., DATA] * has(rows, Flag.EPOCH_START)
    head[..., _INPUT] = rows["input_size"]
    head[..., _GRADIENT] = rows["gradient_comm"]
    head[..., _REDUNDANT] = rows["gradient_comm"] * ~has(rows, Flag.UPDATED)
    head[..., _EXTRA] = rows["extra_comm"]
    return head, tail


def _uniform(steps: Array) -> Array:
    """A number in (0, 1] for each step that shares no rhythm with epochs or logging intervals."""
    bits = (steps.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return ((bits >> np.uint64(11)) + 1.0) / 2.0**53
