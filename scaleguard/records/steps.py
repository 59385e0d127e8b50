"""Per-step records, as fixed-width rows so that rank 0 handles a thousand ranks without a Python loop."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .phases import PHASES

Array = NDArray[Any]


class Flag:
    """Bits of a step's `flags`."""

    PRESENT = 1  # the rank recorded this step
    EPOCH_START = 2
    BACKWARD = 4
    REDUCED = 8  # gradients were reduced
    UPDATED = 16  # an optimizer stepped
    MET = 32  # the step held a collective in which every member needs every other
    UNOBSERVED = 64  # a group ran collectives that could not be timed
    NO_FORWARD = 128  # the trainer's adapter never saw the model being called
    SPLIT = 256  # at least one collective was split into comm and wait
    COUNT = 9


class Shape:
    """Who needs whom in a collective."""

    SYMMETRIC = 0  # all-reduce, all-gather, reduce-scatter, all-to-all, barrier
    ROOTED = 1  # broadcast, reduce, gather, scatter
    PAIR = 2  # send, recv


class Purpose:
    """What a collective is for, which decides the rule that answers for its cost."""

    GRADIENTS = 0
    PARAMETERS = 1  # gathering sharded weights
    TRAINER = 2  # the trainer's own bookkeeping, which a user cannot remove
    EXTRA = 3


# One step of one rank. Times are milliseconds. Every field is four bytes wide.
STEP = np.dtype(
    [
        ("flags", "<u4"),
        ("samples", "<f4"),  # 0 where the batch size is unknown
        ("input_size", "<f4"),  # elements in the batch's tensors
        ("phases", "<f4", (len(PHASES),)),
        # The part of `phases` after the step's last symmetric collective. Peers wait for it a step later.
        ("tail", "<f4", (len(PHASES),)),
        ("gc", "<f4"),
        ("gc_tail", "<f4"),
        ("gc_phase", "<u4"),
        ("span_labels", "<u4", (2,)),  # the two slowest named callbacks, loggers or handlers
        ("span_ms", "<f4", (2,)),
        ("gradient_comm", "<f4"),  # the part of comm that moved gradients
        ("extra_comm", "<f4"),  # the part of comm with Purpose.EXTRA
        ("unsplit", "<f4"),  # time in collectives that stays in the phases around them
    ]
)

# One rank's part in one collective. Points travel to rank 0, which folds them into STEP and SYNC rows.
POINT = np.dtype(
    [
        ("step", "<u4"),
        ("group", "<u4"),
        ("sequence", "<u4"),
        ("members", "<u4"),
        ("label", "<u4"),
        ("bytes", "<f4"),
        ("ms", "<f4"),
        ("arrival_ms", "<f4"),  # since the group's last symmetric collective ended; NaN before the first
        ("shape", "u1"),
        ("purpose", "u1"),
        ("phase", "u1"),  # the phase around it
        ("in_tail", "u1"),
    ]
)

# The collectives of one source in one step, as means over the ranks that recorded the step.
SYNC = np.dtype(
    [
        ("row", "<u4"),  # index of the step in its block
        ("label", "<u4"),
        ("purpose", "<u4"),
        ("calls", "<f4"),
        ("bytes", "<f4"),
        ("comm_ms", "<f4"),
    ]
)


def label_of(name: str) -> int:
    """A number that stands for `name` in rows, equal on all ranks without their agreeing on it."""
    return zlib.crc32(name.encode(errors="replace")) or 1


@dataclass(frozen=True)
class Block:
    """Consecutive steps of all ranks, with comm and wait split."""

    first_step: int  # counted from 0
    rows: Array  # STEP, shaped [step, rank]
    syncs: Array  # SYNC
    stands_for: int  # how many steps it represents: more than it holds once old records are thinned

    @property
    def present(self) -> Array:
        return has(self.rows, Flag.PRESENT)

    @property
    def weight(self) -> float:
        return self.stands_for / len(self.rows)

    def part(self, start: int, stop: int) -> "Block":
        """Rows `start` to `stop` as a block of their own."""
        stop = min(stop, len(self.rows))
        syncs = self.syncs[(self.syncs["row"] >= start) & (self.syncs["row"] < stop)]
        syncs["row"] -= start
        return Block(
            self.first_step + start, self.rows[start:stop], syncs, round((stop - start) * self.weight)
        )


def has(rows: Array, flag: int) -> Array:
    return np.not_equal(rows["flags"] & flag, 0)  # type: ignore[no-any-return]
