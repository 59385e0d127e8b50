"""The records of steps and of collectives.

They are NumPy rows with named columns, so that rank 0 handles a thousand ranks without a Python loop.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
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
    ESTIMATED = 512  # its collectives were not timed, so comm and wait are estimated from other steps
    SAVING = 1024  # a checkpoint was being written in the background
    BRIEF = 2048  # its batch was not read, so its samples and tokens are estimated from other steps
    COUNT = 12


class Shape:
    """Who needs whom in a collective."""

    SYMMETRIC = 0  # all-reduce, all-gather, reduce-scatter, all-to-all, barrier
    ROOTED = 1  # broadcast, reduce, gather, scatter
    PAIR = 2  # send, recv


class Purpose:
    """What a collective is for, which decides the rule that reports its cost."""

    GRADIENTS = 0
    PARAMETERS = 1  # gathering sharded weights
    TRAINER = 2  # the trainer's own bookkeeping, which a user cannot remove
    EXTRA = 3
    # These three are part of a model that is split over ranks.
    ACTIVATIONS = 4  # within a layer, as under tensor parallelism
    STAGES = 5  # sends and receives
    EXPERTS = 6  # all-to-all
    OF_A_SPLIT_MODEL = (ACTIVATIONS, STAGES, EXPERTS)
    SAVING = 7  # The time in these is part of the checkpoint.


class Column(Struct, frozen=True, gc=False):
    """A named part of a step's row, made of `width` values of four bytes each. No value is negative."""

    name: Annotated[str, Meta(min_length=1)]
    type: Literal["f4", "u4"] = "f4"
    width: Annotated[int, Meta(ge=1, le=64)] = 1


# Every step of every rank has these columns. Times are in milliseconds.
CORE_COLUMNS = (
    Column("flags", "u4"),
    Column("trainer_step", "u4"),  # the trainer's own count, once this step is done
    Column("samples"),  # 0 where the batch size is unknown
    Column("input_size"),  # elements in the batch's tensors
    Column("phases", width=len(PHASES)),
    # This is the part of `phases` after the step's last symmetric collective. Peers wait for it a step later.
    Column("tail", width=len(PHASES)),
    Column("gc_phases", width=len(PHASES)),  # the part of `phases` that went into garbage collection
    Column("gc_tail"),  # the part of that which lies in the tail
    Column("span_labels", "u4", 2),  # the two slowest named callbacks, loggers or handlers
    Column("span_ms", width=2),
    Column("gradient_comm"),  # the part of comm that moved gradients
    Column("extra_comm"),  # the part of comm with Purpose.EXTRA
    Column("unsplit"),  # time in collectives that stays in the phases around them
)
# This further column has the CPU time of other threads that have been seen to hold the GIL.
RIVAL_MS = "rival_ms"
# A job of several ranks has these columns too.
RECEIVED_BYTES, SAVE_WAIT = "received_bytes", "save_wait"
CALL_COLUMNS = (
    Column(RECEIVED_BYTES),  # in collectives with Purpose.EXPERTS
    Column(SAVE_WAIT),  # the part of `checkpoint` in which the rank waited for the others
)
# On a GPU, `phases` is the device's time, and a step has these columns too.
DEVICE_COLUMNS = (
    Column("host_phases", width=len(PHASES)),  # the same phases on the host's clock
    Column("starved_phases", width=len(PHASES)),  # the part of `phases` that went at the host's pace
    Column(
        "exposed_phases", width=len(PHASES)
    ),  # the part of `phases` in which the device may have been idle
    Column("synced_phases", width=len(PHASES)),  # the part of `host_phases` spent waiting for the device
    # This is time spent waiting in a collective that the GPU would otherwise have spent waiting for its own
    # host. A rank sends an upper bound, and rank 0 adds the real part to `starved_phases`.
    Column("covered_phases", width=len(PHASES)),
)


@lru_cache(maxsize=16)
def row_type(columns: tuple[Column, ...]) -> np.dtype[Any]:
    return np.dtype([(c.name, f"<{c.type}", (c.width,) if c.width > 1 else ()) for c in columns])


def conform(rows: Array, wanted: np.dtype[Any]) -> Array:
    """`rows` with the columns of `wanted`, matched by name. A column that they lack holds zeros."""
    if rows.dtype == wanted:
        return rows
    result = np.zeros(rows.shape, wanted)
    for name in wanted.names or ():
        if name in (rows.dtype.names or ()) and rows.dtype[name] == wanted[name]:
            result[name] = rows[name]
    return result


STEP = row_type(CORE_COLUMNS)

# One rank's part in one collective. Calls travel to rank 0, which adds them up into STEP and SYNC rows.
CALL = np.dtype(
    [
        ("step", "<u4"),
        ("group", "<u4"),
        ("sequence", "<u4"),
        ("members", "<u4"),  # 0 in a row that only counts collectives that never blocked
        ("label", "<u4"),
        ("calls", "<f4"),  # One row of each source in a step has the number and the bytes of them all.
        ("bytes", "<f4"),
        ("ms", "<f4"),  # for which the rank was blocked
        ("batch_ms", "<f4"),  # the same for the batch that it was launched in, if there was one
        ("arrival_ms", "<f4"),  # since the group's last symmetric collective ended; NaN before the first
        ("shape", "u1"),
        ("purpose", "u1"),
        ("phase", "u1"),  # the phase around it
        ("in_tail", "u1"),
    ]
)

# The collectives of one source in one group and step, as means over all ranks that recorded the step.
SYNC = np.dtype(
    [
        ("row", "<u4"),  # index of the step in its block
        ("label", "<u4"),
        ("purpose", "<u4"),
        ("calls", "<f4"),
        ("bytes", "<f4"),
        ("comm_ms", "<f4"),
        ("group", "<u4"),
        ("stalls", "<f4"),  # how many of them blocked a rank; DDP's buckets do so together, once
        ("wait_ms", "<f4"),
    ]
)


def label_of(name: str) -> int:
    """A number that stands for `name` in rows, equal on all ranks without their agreeing on it."""
    return zlib.crc32(name.encode()) or 1


@dataclass(frozen=True)
class Block:
    """Consecutive steps of all ranks, with comm and wait split."""

    first_step: int  # counted from 0
    rows: Array  # shaped [step, rank], with the core columns and any others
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


def merged(blocks: Sequence[Block]) -> Block:
    """A new block with the steps of all. Joining bytes is much faster than joining structured rows."""
    first = blocks[0]
    syncs = np.frombuffer(bytearray().join(block.syncs.tobytes() for block in blocks), SYNC)
    offsets = np.cumsum([0, *(len(block.rows) for block in blocks[:-1])], dtype=np.uint32)
    syncs["row"] += offsets.repeat([len(block.syncs) for block in blocks])
    rows = np.frombuffer(b"".join(block.rows.tobytes() for block in blocks), first.rows.dtype)
    stands_for = sum(block.stands_for for block in blocks)
    return Block(first.first_step, rows.reshape(-1, first.rows.shape[1]), syncs, stands_for)


def has(rows: Array, flag: int) -> Array:
    return np.not_equal(rows["flags"] & flag, 0)  # type: ignore[no-any-return]


def is_estimated(rows: Array) -> Array:
    """For each step, whether any rank did not time its collectives."""
    return np.asarray(has(rows, Flag.ESTIMATED).any(axis=1))
