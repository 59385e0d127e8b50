"""A sample of a run's latest steps. They are kept for what rounds lack, such as the names of callbacks."""

from dataclasses import dataclass

import numpy as np

from ..records.steps import SYNC, Array, Block
from .arrays import packed
from .sample import Sample


@dataclass(frozen=True)
class RecentSteps:
    steps: Array  # their numbers, in order
    weights: Array  # how many each stands for
    row_type: np.dtype[np.void]
    records: list[tuple[bytes, bytes]]  # of each, the rows of all ranks and the SYNC rows

    def between(self, first: int, stop: float) -> tuple[Block, Array] | None:
        """Those from `first` to `stop` as one block with their weights, or None if there are none."""
        start, end = np.searchsorted(self.steps, [first, stop]).tolist()
        if start >= end:
            return None
        rows, own_syncs = zip(*self.records[start:end], strict=True)
        syncs = np.frombuffer(bytearray().join(own_syncs), SYNC)
        syncs["row"] = np.arange(end - start).repeat([len(one) // SYNC.itemsize for one in own_syncs])
        joined = np.frombuffer(b"".join(rows), self.row_type).reshape(end - start, -1)
        return Block(int(self.steps[start]), joined, syncs, end - start), self.weights[start:end]


class RecentStepsBuilder:
    def __init__(self, capacity: int, reach_ms: float) -> None:
        self._sample, self._row_type = Sample(capacity, reach_ms), SYNC
        self._records = [(b"", b"")] * capacity

    def add(self, block: Block) -> None:
        rows, syncs, self._row_type = block.rows, block.syncs, block.rows.dtype
        steps = block.first_step + np.arange(len(rows))
        ms = np.einsum("srp->s", packed(rows, "phases")) / np.maximum(block.present.sum(axis=1), 1)
        kept, places = self._sample.add(steps, ms, np.full(len(ms), block.weight))
        for at, place in zip(kept.tolist(), places.tolist(), strict=True):
            own = syncs.compress(syncs["row"] == at).tobytes() if len(syncs) else b""
            self._records[place] = rows[at].tobytes(), own

    def recent(self) -> RecentSteps:
        places, weights = self._sample.items()
        records = [self._records[place] for place in places.tolist()]
        return RecentSteps(self._sample.steps_at(places), weights, self._row_type, records)
