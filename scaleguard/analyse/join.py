"""Lines up the ranks' steps, which arrive at different times, into blocks that cover all ranks."""

from collections.abc import Collection, Iterator

import numpy as np

from ..records.packet import Packet
from ..records.steps import POINT, STEP, Array, Block
from .split import book_points
from .words import tidy

# Rank-steps in one block. Bounds the memory of a join and how long any one numpy call holds the GIL.
BLOCK_CELLS = 8192
# Steps that one rank may be ahead before the join goes on without the rest. Ranks drift this far apart
# only when nothing synchronises them.
MAX_LEAD_STEPS = 8192
_ROW = np.dtype((np.void, STEP.itemsize))  # numpy copies opaque rows much faster than structured ones


class Join:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._next = 0  # the first step not yet in a block
        self._reached = np.zeros(world_size, np.int64)  # per rank, the first step not yet received
        self._arrived: list[tuple[int, Packet]] = []
        self._steps = _Waiting(_ROW)
        self._points = _Waiting(np.dtype((np.void, POINT.itemsize)))

    def add(self, rank: int, packet: Packet) -> None:
        if packet.steps:
            self._arrived.append((rank, packet))
            self._reached[rank] = packet.first_step + len(packet.steps) // STEP.itemsize

    def behind(self, rank: int) -> bool:
        """Whether `rank` has delivered fewer steps than rank 0."""
        return bool(self._reached[rank] < self._reached[0])

    def blocks(self, gone: Collection[int] = ()) -> Iterator[Block]:
        """Yield the steps that every rank has delivered, apart from the `gone` ranks."""
        self._unpack()
        furthest = int(self._reached.max())
        expected = np.delete(self._reached, list(gone))
        stop = max(int(expected.min()) if len(expected) else furthest, furthest - MAX_LEAD_STEPS)
        while self._next < stop:
            first = self._next
            self._next = min(stop, first + max(1, BLOCK_CELLS // self._world_size))
            if block := self._block(first, self._next):
                yield block

    def _unpack(self) -> None:
        arrived, self._arrived = self._arrived, []
        if not arrived:
            return
        ranks = np.array([rank for rank, _ in arrived])
        counts = np.array([len(packet.steps) // STEP.itemsize for _, packet in arrived])
        firsts = np.array([packet.first_step for _, packet in arrived])
        steps = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        self._steps.add(b"".join(packet.steps for _, packet in arrived), steps, np.repeat(ranks, counts))
        points = b"".join(packet.points for _, packet in arrived)
        counts = np.array([len(packet.points) // POINT.itemsize for _, packet in arrived])
        self._points.add(points, np.frombuffer(points, POINT)["step"], np.repeat(ranks, counts))

    def _block(self, first: int, stop: int) -> Block | None:
        recorded, step, rank = self._steps.take(first, stop)
        points, point_step, point_rank = self._points.take(first, stop)
        if not len(recorded):
            return None
        cells = np.zeros((stop - first, self._world_size), _ROW)
        cells[step - first, rank] = recorded
        rows = cells.view(STEP)
        syncs = book_points(rows, points.view(POINT), point_step - first, point_rank)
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
