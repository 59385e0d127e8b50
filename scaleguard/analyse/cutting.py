"""Cuts steps into rounds. A round's values are an array of [rank, channel], and the phases come first."""

import numpy as np

from ..records.phases import ASIDE, DATA, PHASES, WAIT
from ..records.steps import RECEIVED_BYTES, RIVAL_MS, Array, Block, Flag, has
from .arrays import packed
from .rounds import Rounds, excess, own_time
from .stages import NO_STAGES, Stages

# Ranks with no common collective for this many steps are independent. Each step is then a round.
MAX_ROUND_STEPS = 256

_P = len(PHASES)
_GC = slice(_P, 2 * _P)
_LATE, _FIRST_FETCH, _INPUT, _GRADIENT, _REDUNDANT, _EXTRA, _RIVAL, _RECEIVED, _SAVING, CHANNELS = range(
    2 * _P, 2 * _P + 10
)
INFO = np.dtype([("first_step", "i8"), ("steps", "i8"), ("weight", "f8"), ("wall", "f8")])


class RoundCutter:
    def __init__(self, world_size: int) -> None:
        self._open = np.zeros((world_size, CHANNELS), np.float32)  # the round that has not ended yet
        self._open_steps = 0
        self._is_whole = False  # whether the open round was seen from its start
        self._next_step = 0
        self._left_out: dict[int, float] = {}  # by length: the estimated rounds since the last timed one
        self._last_meeting = -MAX_ROUND_STEPS

    def cut(self, block: Block, stages: Stages = NO_STAGES, warming_up: bool = False) -> tuple[Array, Array]:
        """The INFO and the values of the rounds that end in `block` and were seen whole."""
        rows, steps = block.rows, block.first_step + np.arange(len(block.rows))
        if block.first_step != self._next_step:
            self._is_whole = False
        self._next_step = int(steps[-1]) + 1
        on_all = np.bitwise_and.reduce(rows["flags"], axis=1)
        met = (on_all & Flag.MET != 0) & (on_all & Flag.SPLIT != 0)
        last_meeting = np.maximum.accumulate(np.where(met, steps, self._last_meeting))
        self._last_meeting = int(last_meeting[-1])
        complete = on_all & Flag.PRESENT != 0
        ends = np.flatnonzero(met | (steps - last_meeting >= MAX_ROUND_STEPS) | ~complete)

        # Each step has two parts, before and after its meeting. Rounds are sums over runs of those.
        head, last_tail = _channels(rows, met)
        head[0] += self._open
        if len(ends) < len(rows) or self._open_steps:
            head[..., _LATE] += stages.each(excess, own_time(rows["phases"]))
        closed = int(ends[-1]) + 1 if len(ends) else 0
        self._open = head[closed:].sum(axis=0)
        self._open += last_tail
        if not closed:
            self._open_steps += len(rows)
            self._is_whole &= not warming_up
            return np.zeros(0, INFO), head[:0]
        starts = np.r_[0, ends[:-1] + 1]
        values = head[:closed] if len(ends) == closed else np.add.reduceat(head[:closed], starts)
        info = np.zeros(len(ends), INFO)
        info["steps"] = ends + 1 - starts
        info["steps"][0] += self._open_steps
        info["first_step"], info["weight"] = steps[ends] + 1 - info["steps"], block.weight
        info["wall"] = np.einsum("nrc->nc", values)[:, :_P].sum(axis=1) / values.shape[1]
        usable = complete[ends] & np.r_[self._is_whole or steps[0] == 0, complete[ends[:-1]]]
        self._open_steps = len(rows) - closed
        self._is_whole = bool(complete[ends[-1]]) and not (warming_up and self._open_steps)
        if (estimated := on_all[ends] & Flag.ESTIMATED != 0).any() or self._left_out:
            usable &= self._standing_for_others(info, values, estimated, usable)
        return (info, values) if usable.all() else (info[usable], values[usable])

    def _standing_for_others(self, info: Array, values: Array, estimated: Array, usable: Array) -> Array:
        """Returns which rounds to keep, and moves the weight of the others to those.

        An estimated round cannot show which rank was late, so it is dropped, and the next timed round of
        about the same length takes its weight. A round that is mostly loading, callbacks, validation or a
        checkpoint may be too rare for that. It is always kept, with only its own weight.
        """
        is_ordinary = usable & (values[..., [DATA, *ASIDE]].sum(axis=2).max(axis=1) < info["wall"] / 2)
        lengths = np.log2(np.maximum(info["wall"], 1e-3)).astype(int)
        for length in set(lengths[is_ordinary].tolist()):
            alike = is_ordinary & (lengths == length)
            left_out = self._left_out.pop(length, 0) + np.cumsum(info["weight"] * (alike & estimated))
            timed = np.flatnonzero(alike & ~estimated)
            info["weight"][timed] += np.diff(left_out[timed], prepend=0)
            if rest := float(left_out[-1] - left_out[timed].max(initial=0)):
                self._left_out[length] = rest
        return ~(is_ordinary & estimated)  # type: ignore[no-any-return]

    def add_last_pause(self, info: Array, values: Array) -> None:
        """Add a checkpoint or validation after the last meeting to the last round, as if it were waited for.

        Epochs end in those, so a short run would otherwise lose a large part of them.
        """
        if len(info) and self._is_whole:
            usual = np.sort(values[..., ASIDE] / info["steps"][:, None, None], axis=0)[(len(info) - 1) // 2]
            pause = np.maximum(self._open[:, ASIDE] - usual * (self._open_steps + 1), 0)
            own = pause.sum(axis=1)
            values[-1][:, ASIDE] += pause
            values[-1, :, WAIT] += own.max() - own
            info["wall"][-1] += own.max()


def as_rounds(info: Array, values: Array, stages: Stages) -> Rounds:
    return Rounds(
        first_step=info["first_step"],
        steps=info["steps"],
        weight=info["weight"],
        wall_ms=info["wall"],
        stretch=np.zeros(len(info), int),
        phases=values[..., :_P],
        gc_phases=values[..., _GC],
        # In a round of one step, the phases give the same.
        late=values[..., _LATE] * (info["steps"] > 1)[:, None],
        first_fetch=values[..., _FIRST_FETCH],
        input_size=values[..., _INPUT],
        gradient_comm=values[..., _GRADIENT],
        redundant_comm=values[..., _REDUNDANT],
        extra_comm=values[..., _EXTRA],
        rival_ms=values[..., _RIVAL],
        received_bytes=values[..., _RECEIVED],
        saving_steps=values[..., _SAVING],
        stages=stages,
    )


def _channels(rows: Array, met: Array) -> tuple[Array, Array]:
    """Returns each step's values from the previous meeting of the ranks to its own, and those after the last.

    All of a step without a meeting counts as before the next meeting.
    """
    head = np.zeros((*rows.shape, CHANNELS), np.float32)
    last_tail = np.zeros(head.shape[1:], np.float32)

    def put(channels: slice, before: Array, after: Array) -> None:
        before[1:] += after[:-1]
        head[..., channels], last_tail[:, channels] = before, after[-1]

    phases, tail, gc = (packed(rows, name) for name in ("phases", "tail", "gc_phases"))
    tail[~met] = 0
    phases -= tail
    put(slice(_P), np.maximum(phases, 0, out=phases), tail)
    if gc.any():
        fits = np.minimum(gc, tail)
        fits *= np.minimum(rows["gc_tail"] / np.maximum(np.einsum("srp->sr", fits), 1e-9), 1)[..., None]
        put(_GC, gc - fits, fits)
    head[..., _FIRST_FETCH] = rows["phases"][..., DATA] * has(rows, Flag.EPOCH_START)
    head[..., _INPUT] = rows["input_size"]
    head[..., _GRADIENT] = rows["gradient_comm"]
    head[..., _REDUNDANT] = rows["gradient_comm"] * ~has(rows, Flag.UPDATED)
    head[..., _EXTRA] = rows["extra_comm"]
    head[..., _SAVING] = has(rows, Flag.SAVING)
    for channel, name in ((_RIVAL, RIVAL_MS), (_RECEIVED, RECEIVED_BYTES)):
        if name in (rows.dtype.names or ()):
            head[..., channel] = rows[name]
    return head, last_tail
