"""Lines up the ranks' steps, which arrive at different times, into blocks that cover all ranks."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ..records.packet import Packet
from ..records.steps import CALL, CORE_COLUMNS, SYNC, Array, Block, Column, conform, row_type
from .estimates import Estimates
from .split import book_calls
from .words import tidy

# Rank-steps in one block. Bounds the memory of a join and how long any one numpy call holds the GIL.
BLOCK_CELLS = 8192
# Steps that one rank may be ahead before the join goes on without the rest. Ranks drift this far apart
# only when nothing synchronises them.
MAX_STEPS_AHEAD = 8192


class Join:
    def __init__(self, world_size: int, columns: tuple[Column, ...] = CORE_COLUMNS) -> None:
        self.lost: dict[int, int] = {}  # by rank: steps that never came, or that came too late
        self._world_size = world_size
        self._row = row_type(columns)
        self._further_columns = columns[len(CORE_COLUMNS) :]
        self._estimates = Estimates()
        self._next = 0  # the first step not yet in a block
        self._reached = [0] * world_size  # by rank: the first step not yet received
        # For each packet: its rank, its first step, its number of steps, and the rows of steps and of calls.
        self._arrived: list[tuple[int, int, int, bytes, bytes]] = []
        # NumPy copies opaque rows much faster than structured ones.
        self._steps = _Waiting(np.dtype((np.void, self._row.itemsize)))
        self._calls = _Waiting(np.dtype((np.void, CALL.itemsize)))

    def add(self, rank: int, packet: Packet) -> None:
        if not packet.steps:
            return
        is_usual = packet.columns == self._further_columns
        count = len(packet.steps) // self._row.itemsize if is_usual else packet.step_count
        reached, stop = self._reached[rank], packet.first_step + count
        if stop <= reached:  # This is a duplicate: the sender resends a packet if unsure that it arrived.
            return
        if packet.first_step < reached or not is_usual:
            packet = self._from_step(packet, max(reached, packet.first_step))
        is_in_order = packet.first_step == reached >= self._next
        if not is_in_order and (missed := max(packet.first_step, min(self._next, stop)) - reached) > 0:
            self.lost[rank] = self.lost.get(rank, 0) + missed
        self._arrived.append((rank, packet.first_step, stop - packet.first_step, packet.steps, packet.calls))
        self._reached[rank] = stop

    def owed(self, rank: int) -> int:
        """How many fewer steps `rank` has delivered than rank 0."""
        return max(self._reached[0] - self._reached[rank], 0)

    def blocks(self, gone: Collection[int] = ()) -> Iterator[Block]:
        """Yield the steps that every rank has delivered, apart from the `gone` ranks."""
        self._unpack()
        furthest = max(self._reached)
        expected = np.delete(self._reached, list(gone)).tolist() if gone else self._reached
        stop = max(min(expected, default=furthest), furthest - MAX_STEPS_AHEAD)
        while self._next < stop:
            first = self._next
            self._next = min(stop, first + max(1, BLOCK_CELLS // self._world_size))
            if block := self._block(first, self._next):
                yield block

    def _from_step(self, packet: Packet, first: int) -> Packet:
        """The packet without the steps before `first`, and with this run's columns."""
        rows = conform(np.frombuffer(packet.steps, packet.row_type)[first - packet.first_step :], self._row)
        calls = np.frombuffer(packet.calls, CALL)
        return replace(
            packet, first_step=first, steps=rows.tobytes(), calls=calls[calls["step"] >= first].tobytes()
        )

    def _unpack(self) -> None:
        arrived, self._arrived = self._arrived, []
        if not arrived:
            return
        *numbers, rows, calls = zip(*arrived, strict=True)
        ranks, firsts, counts = np.array(numbers)
        steps = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        self._steps.add(b"".join(rows), steps, np.repeat(ranks, counts))
        counts, joined = np.array(list(map(len, calls))) // CALL.itemsize, b"".join(calls)
        self._calls.add(joined, np.frombuffer(joined, CALL)["step"], np.repeat(ranks, counts))

    def _block(self, first: int, stop: int) -> Block | None:
        steps, calls = self._steps.take(first, stop), self._calls.take(first, stop)
        if not steps:
            return None
        rows = _laid_out(steps, stop - first, self._world_size).view(self._row)
        syncs, blocked = np.zeros(0, SYNC), np.zeros(rows["phases"].shape, bool)
        if calls:
            columns = zip(
                *((part.rows.take(part.places), part.row, part.rank) for part in calls), strict=True
            )
            records, row, rank = (np.concatenate(parts) if parts[1:] else parts[0] for parts in columns)
            records = records.view(CALL)
            syncs, stalled = book_calls(rows, records, row, rank), records["ms"] > 0
            blocked[row[stalled], rank[stalled], records["phase"][stalled]] = True
        syncs = self._estimates.fill(rows, syncs, blocked)
        tidy(rows)
        return Block(first, rows, syncs, len(rows))


class _Part(NamedTuple):
    """The rows at `places` belong to a block, each in its `row` and to its `rank`."""

    rows: Array
    places: Array
    row: Array
    rank: Array


class _Waiting:
    """Rows that are held until their step is joined, each with its step and rank."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._dtype = dtype
        self._batches: list[tuple[Array, Array, Array, int]] = []  # each with its last step

    def add(self, data: bytes, steps: Array, ranks: Array) -> None:
        if data:
            steps = steps.astype(np.int64)
            self._batches.append((np.frombuffer(data, self._dtype), steps, ranks, int(steps.max())))

    def take(self, first: int, stop: int) -> list[_Part]:
        parts = [
            _Part(rows, index, steps.take(index) - first, ranks.take(index))
            for rows, steps, ranks, _ in self._batches
            if len(index := np.flatnonzero((steps >= first) & (steps < stop)))
        ]
        self._batches = [batch for batch in self._batches if batch[3] >= stop]
        return parts


def _laid_out(parts: list[_Part], steps: int, world_size: int) -> Array:
    """The rows as [step, rank], with zeros for those that are missing. Most are copied only once."""
    largest, *others = sorted(parts, key=lambda part: -len(part.places))
    source = np.full(steps * world_size, -1)
    source[largest.row * world_size + largest.rank] = largest.places
    cells = largest.rows.take(source)
    cells.put(np.flatnonzero(source < 0), np.zeros(1, cells.dtype))
    for part in others:
        cells.put(part.row * world_size + part.rank, part.rows.take(part.places))
    return cells.reshape(steps, world_size)
