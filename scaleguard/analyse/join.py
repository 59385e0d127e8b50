"""Lines up the ranks' steps, which arrive at different times, into blocks that cover all ranks."""

from collections.abc import Collection, Iterator

import numpy as np
from msgspec.structs import replace

from ..records.packet import Packet
from ..records.steps import CALL, CORE_COLUMNS, Array, Block, Column, conform, row_type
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
        self._next = 0  # the first step not yet in a block
        self._reached = np.zeros(world_size, np.int64)  # by rank: the first step not yet received
        self._arrived: list[tuple[int, Packet]] = []
        # NumPy copies opaque rows much faster than structured ones.
        self._steps = _Waiting(np.dtype((np.void, self._row.itemsize)))
        self._calls = _Waiting(np.dtype((np.void, CALL.itemsize)))

    def add(self, rank: int, packet: Packet) -> None:
        if not packet.steps:
            return
        reached, stop = int(self._reached[rank]), packet.first_step + packet.step_count
        if stop <= reached:  # The sender could not tell whether it had arrived, and sent it again.
            return
        if packet.first_step < reached or packet.row_type != self._row:
            packet = self._from_step(packet, max(reached, packet.first_step))
        if (missed := max(packet.first_step, min(self._next, stop)) - reached) > 0:
            self.lost[rank] = self.lost.get(rank, 0) + missed
        self._arrived.append((rank, packet))
        self._reached[rank] = stop

    def owed(self, rank: int) -> int:
        """How many fewer steps `rank` has delivered than rank 0."""
        return max(int(self._reached[0] - self._reached[rank]), 0)

    def blocks(self, gone: Collection[int] = ()) -> Iterator[Block]:
        """Yield the steps that every rank has delivered, apart from the `gone` ranks."""
        self._unpack()
        furthest = int(self._reached.max())
        expected = np.delete(self._reached, list(gone))
        stop = max(int(expected.min()) if len(expected) else furthest, furthest - MAX_STEPS_AHEAD)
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
        ranks = np.array([rank for rank, _ in arrived])
        counts = np.array([len(packet.steps) // self._row.itemsize for _, packet in arrived])
        firsts = np.array([packet.first_step for _, packet in arrived])
        steps = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        self._steps.add(b"".join(packet.steps for _, packet in arrived), steps, np.repeat(ranks, counts))
        calls = b"".join(packet.calls for _, packet in arrived)
        counts = np.array([len(packet.calls) // CALL.itemsize for _, packet in arrived])
        self._calls.add(calls, np.frombuffer(calls, CALL)["step"], np.repeat(ranks, counts))

    def _block(self, first: int, stop: int) -> Block | None:
        recorded, step, rank = self._steps.take(first, stop)
        calls, call_step, call_rank = self._calls.take(first, stop)
        if not len(recorded):
            return None
        cells = np.zeros((stop - first, self._world_size), recorded.dtype)
        cells[step - first, rank] = recorded
        rows = cells.view(self._row)
        syncs = book_calls(rows, calls.view(CALL), call_step - first, call_rank)
        tidy(rows)
        return Block(first, rows, syncs, len(rows))


class _Waiting:
    """Rows that wait for their step's turn, each with its step and rank."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._dtype = dtype
        self._batches: list[tuple[Array, Array, Array]] = []

    def add(self, data: bytes, steps: Array, ranks: Array) -> None:
        if data:
            self._batches.append((np.frombuffer(data, self._dtype), steps.astype(np.int64), ranks))

    def take(self, first: int, stop: int) -> tuple[Array, Array, Array]:
        taken = [(np.zeros(0, self._dtype), np.zeros(0, np.int64), np.zeros(0, np.int64))]
        for rows, steps, ranks in self._batches:
            index = np.flatnonzero((steps >= first) & (steps < stop))
            taken.append((rows.take(index), steps[index], ranks[index]))
        self._batches = [batch for batch in self._batches if batch[1].max() >= stop]
        rows, steps, ranks = map(np.concatenate, zip(*taken, strict=True))
        return rows, steps, ranks
