"""Estimates comm and wait in steps whose collectives were not timed, from the last steps where they were.

Such a step's phases include the time for which the rank was blocked. In a phase where the rank usually
blocks, that is taken to be whatever exceeds its usual own time.
"""

from collections import deque

import numpy as np

from ..records.phases import ASIDE, COMM, OTHER, PHASES, WAIT
from ..records.steps import SYNC, Array, Flag, has, is_estimated

# The median of this many steps ignores a single outlier, and still follows a lasting change.
USUAL_STEPS = 5
_AT_THE_END = np.isin(np.arange(len(PHASES)), ASIDE)
_OF_COLLECTIVES = Flag.REDUCED | Flag.MET | Flag.SPLIT


class Estimates:
    def __init__(self) -> None:
        # Each is kept twice, since a step that only accumulates has other collectives than one that updates.
        self._timed: list[deque[tuple[Array, Array]]] = [deque(maxlen=USUAL_STEPS) for _ in range(2)]
        self._usual: dict[int, tuple[Array, Array, Array]] = {}  # by kind, as `_estimated` takes them
        self._syncs = [np.zeros(0, SYNC)] * 2

    def fill(self, rows: Array, syncs: Array, blocked: Array) -> Array:
        """Complete the estimated steps among `rows`, and return `syncs` with theirs.

        `blocked` is [step, rank, phase], and says where the timed steps were blocked.
        """
        estimated, updates = is_estimated(rows), has(rows, Flag.UPDATED).any(axis=1)
        is_timed, all_syncs = ~estimated & has(rows, Flag.PRESENT).all(axis=1), [syncs]
        for kind, timed in enumerate(self._timed):
            if len(latest := np.flatnonzero(is_timed & (updates == kind))[-USUAL_STEPS:]):
                timed.extend((rows[at], blocked[at]) for at in latest)
                self._usual.pop(kind, None)
                self._syncs[kind] = syncs[syncs["row"] == latest[-1]]
            if timed and len(wanted := np.flatnonzero(estimated & (updates == kind))):
                if kind not in self._usual:
                    self._usual[kind] = _usual(timed)
                rows[wanted] = _estimated(rows.take(wanted, axis=0), *self._usual[kind])
                all_syncs.append(np.tile(self._syncs[kind], len(wanted)))
                all_syncs[-1]["row"] = wanted.repeat(len(self._syncs[kind]))
        return np.concatenate(all_syncs) if all_syncs[1:] else syncs


def _usual(timed: deque[tuple[Array, Array]]) -> tuple[Array, Array, Array]:
    """By rank and phase, the median time and whether the rank usually blocks. Then the last step's rows."""
    phases = np.sort([rows["phases"] for rows, _ in timed], axis=0)
    median = (phases[len(timed) // 2] + phases[(len(timed) - 1) // 2]) / 2
    return median, 2 * np.sum([blocks for _, blocks in timed], axis=0) >= len(timed), timed[-1][0]


def _estimated(rows: Array, usual: Array, blocks: Array, last: Array) -> Array:
    phases = rows["phases"]
    excess = np.maximum(phases - usual, 0)
    blocked = excess * blocks
    # A barrier after a rare checkpoint may be in no timed step. So extra time in `other` counts as waiting,
    # as far as another rank spent longer in callbacks, validation or a checkpoint.
    aside = excess[..., ASIDE].sum(axis=2)
    in_barrier = np.minimum(
        excess[..., OTHER] - blocked[..., OTHER], aside.max(axis=1, keepdims=True) - aside
    )
    phases[..., OTHER] -= in_barrier
    phases -= blocked
    phases[..., COMM] = np.minimum(blocked.sum(axis=2), usual[:, COMM])
    phases[..., WAIT] = blocked.sum(axis=2) - phases[..., COMM]
    for column in ("gradient_comm", "extra_comm"):
        rows[column] = phases[..., COMM] * last[column] / np.maximum(last["phases"][:, COMM], 1e-9)
    # Where the timed step had no callbacks, validation or checkpoint, those come at the end.
    in_tail = np.where(last["phases"] > 0, last["tail"] / np.maximum(last["phases"], 1e-9), _AT_THE_END)
    rows["tail"] = phases * in_tail * has(last, Flag.MET)[:, None]
    phases[..., WAIT] += in_barrier
    rows["tail"][..., WAIT] += in_barrier * has(last, Flag.MET)
    rows["gc_phases"] = np.minimum(rows["gc_phases"], phases)
    known = last["flags"] & _OF_COLLECTIVES | Flag.ESTIMATED
    rows["flags"] = (rows["flags"] & ~np.uint32(_OF_COLLECTIVES) | known) * has(rows, Flag.PRESENT)
    return rows
