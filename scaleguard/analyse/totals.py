"""Exact sums over every step after warm-up: the report's means come from here."""

import copy
from dataclasses import dataclass

import numpy as np

from ..records.phases import PHASES
from ..records.steps import Array, Block, Flag

# Names are the user's, and could be new on every step.
MAX_LABELS = 256


@dataclass(frozen=True)
class Source:
    """The collectives from one place in the code, summed over steps and averaged over ranks."""

    purpose: int
    calls: float = 0.0
    bytes: float = 0.0
    comm_ms: float = 0.0
    peak_bytes: float = 0.0  # in one step


class Totals:
    """Arrays are by rank."""

    def __init__(self, world_size: int) -> None:
        self.job_steps = 0.0
        self.phases_ms = np.zeros((world_size, len(PHASES)))
        self.samples = np.zeros(world_size)
        self.largest_batch = 0.0
        self.input_size = np.zeros(world_size)
        self.unsplit_ms = np.zeros(world_size)
        self.spans_ms: dict[int, Array] = {}  # by label
        self.sources: dict[int, Source] = {}  # by label
        self._flags = np.zeros((Flag.COUNT, world_size))

    @property
    def steps(self) -> Array:
        return self.count(Flag.PRESENT)

    def count(self, flag: int) -> Array:
        """In how many steps each rank had `flag`."""
        return self._flags[flag.bit_length() - 1]  # type: ignore[no-any-return]

    def per_step(self, sums: Array) -> Array:
        """`sums` divided by each rank's steps."""
        return (sums.T / np.maximum(self.steps, 1)).T

    def add(self, block: Block) -> None:
        rows, weight = block.rows, block.weight
        self.job_steps += block.stands_for
        self.phases_ms += rows["phases"].sum(axis=0, dtype=np.float64) * weight
        self.samples += rows["samples"].sum(axis=0, dtype=np.float64) * weight
        self.largest_batch = max(self.largest_batch, float(rows["samples"].max()))
        self.input_size += rows["input_size"].sum(axis=0, dtype=np.float64) * weight
        self.unsplit_ms += rows["unsplit"].sum(axis=0, dtype=np.float64) * weight
        bits = np.arange(Flag.COUNT, dtype=np.uint32)[:, None, None]
        self._flags += (rows["flags"].copy() >> bits & 1).sum(axis=1) * weight
        self._add_spans(rows, weight)
        self._add_sources(block.syncs, weight)

    def snapshot(self) -> "Totals":
        frozen = copy.copy(self)
        # The dictionaries' values are replaced, never changed, so one level is enough.
        vars(frozen).update({name: copy.copy(value) for name, value in vars(self).items()})
        return frozen

    def _add_spans(self, rows: Array, weight: float) -> None:
        labels, ms, ranks = rows["span_labels"].ravel(), rows["span_ms"].ravel(), rows.shape[1]
        rank = np.tile(np.arange(ranks).repeat(rows["span_ms"].shape[2]), len(rows))
        ordered = np.sort(labels)
        distinct = ordered[np.r_[True, ordered[1:] != ordered[:-1]]].tolist()
        for label in filter(None, distinct):
            if label in self.spans_ms or len(self.spans_ms) < MAX_LABELS:
                sums = np.bincount(rank, ms * (labels == label), ranks) * weight
                self.spans_ms[label] = self.spans_ms.get(label, 0) + sums

    def _add_sources(self, syncs: Array, weight: float) -> None:
        for label in set(syncs["label"].tolist()):
            if label in self.sources or len(self.sources) < MAX_LABELS:
                own = syncs[syncs["label"] == label]
                before = self.sources.get(label, Source(0))
                self.sources[label] = Source(
                    purpose=int(own["purpose"][-1]),
                    calls=before.calls + float(own["calls"].sum(dtype=np.float64)) * weight,
                    bytes=before.bytes + float(own["bytes"].sum(dtype=np.float64)) * weight,
                    comm_ms=before.comm_ms + float(own["comm_ms"].sum(dtype=np.float64)) * weight,
                    peak_bytes=max(before.peak_bytes, float(own["bytes"].max())),
                )
