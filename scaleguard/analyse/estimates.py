"""Estimates comm and wait in steps whose collectives were not timed, from the last steps where they were.

Such a step's phases include the time for which the rank was blocked. In a phase where the rank is known to
block, that is taken to be whatever exceeds its usual own time.
"""

from collections import deque

import numpy as np

from ..records.phases import ASIDE, CHECKPOINT, COMM, PHASES, VALIDATION, WAIT
from ..records.steps import SYNC, Array, Flag, has, is_estimated

# The median of this many steps shrugs off a hiccup, and still follows a change.
USUAL_STEPS = 5
_AT_THE_END = np.isin(np.arange(len(PHASES)), ASIDE)
_OF_COLLECTIVES = Flag.REDUCED | Flag.MET | Flag.SPLIT


class Estimates:
    def __init__(self, world_size: int) -> None:
        # Each is kept twice, since a step that only accumulates has other collectives than one that updates.
        self._blocks = np.zeros((2, world_size, len(PHASES)), bool)
        self._timed: list[deque[Array]] = [deque(maxlen=USUAL_STEPS) for _ in range(2)]
        self._syncs = [np.zeros(0, SYNC)] * 2

    def note_blocking(self, rows: Array, row: Array, rank: Array, phase: Array) -> None:
        self._blocks[_kinds(rows)[row], rank, phase] = True
        self._blocks[..., [VALIDATION, CHECKPOINT]] = False  # These come too seldom to have a usual time.

    def fill(self, rows: Array, syncs: Array) -> Array:
        """Complete the estimated steps among `rows`, and return `syncs` with theirs."""
        estimated, updates = is_estimated(rows), _kinds(rows)
        is_timed, all_syncs = ~estimated & has(rows, Flag.PRESENT).all(axis=1), [syncs]
        for kind, timed in enumerate(self._timed):
            if len(latest := np.flatnonzero(is_timed & (updates == kind))[-USUAL_STEPS:]):
                timed.extend(rows[at] for at in latest)
                self._syncs[kind] = syncs[syncs["row"] == latest[-1]]
            if timed and len(wanted := np.flatnonzero(estimated & (updates == kind))):
                rows[wanted] = _estimated(rows[wanted], np.stack(timed), self._blocks[kind])
                all_syncs.append(np.tile(self._syncs[kind], len(wanted)))
                all_syncs[-1]["row"] = wanted.repeat(len(self._syncs[kind]))
        return np.concatenate(all_syncs) if all_syncs[1:] else syncs


def _kinds(rows: Array) -> Array:
    return np.asarray(has(rows, Flag.UPDATED).any(axis=1), int)


def _estimated(rows: Array, timed: Array, blocks: Array) -> Array:
    usual, last, phases = np.median(timed["phases"], axis=0), timed[-1], rows["phases"]
    blocked = np.maximum(phases - usual, 0) * blocks
    phases -= blocked
    phases[..., COMM] = np.minimum(blocked.sum(axis=2), usual[:, COMM])
    phases[..., WAIT] = blocked.sum(axis=2) - phases[..., COMM]
    for column in ("gradient_comm", "extra_comm"):
        rows[column] = phases[..., COMM] * last[column] / np.maximum(last["phases"][:, COMM], 1e-9)
    # Where the timed step had no callbacks, validation or checkpoint, those come at the end.
    in_tail = np.where(last["phases"] > 0, last["tail"] / np.maximum(last["phases"], 1e-9), _AT_THE_END)
    rows["tail"] = phases * in_tail * has(last, Flag.MET)[:, None]
    rows["gc_phases"] = np.minimum(rows["gc_phases"], phases)
    known = last["flags"] & _OF_COLLECTIVES | Flag.ESTIMATED
    rows["flags"] = (rows["flags"] & ~np.uint32(_OF_COLLECTIVES) | known) * has(rows, Flag.PRESENT)
    return rows
