"""Exact sums over every step after warm-up: the report's means come from here."""

import copy
from dataclasses import dataclass

import numpy as np

from ..records.phases import PHASES
from ..records.steps import STEP, Array, Block, Flag
from .arrays import distinct, grouped, packed
from .rounds import own_time

# Labels come from the user's code and could be new on every step, so their number is capped.
MAX_LABELS = 256
MAX_GROUPS = 16_384
GROUP_SUMS = ("calls", "bytes", "comm_ms", "wait_ms")


@dataclass(frozen=True)
class Source:
    """The collectives from one place in the code, summed over steps and averaged over ranks."""

    purpose: int
    calls: float = 0.0
    stalls: float = 0.0
    bytes: float = 0.0
    comm_ms: float = 0.0
    peak_bytes: float = 0.0  # in one step


class Totals:
    """The first axis of each array is the rank, unless its comment says otherwise."""

    def __init__(self, world_size: int) -> None:
        self.job_steps = 0.0
        self.phases_ms = np.zeros((world_size, len(PHASES)))
        self.samples = np.zeros(world_size)
        self.largest_batch = 0.0
        self.input_size = np.zeros(world_size)
        self.epoch_starts: tuple[int, ...] = ()  # the first and the last step that began an epoch
        self.unsplit_ms = np.zeros(world_size)
        self.spans_ms: dict[int, Array] = {}  # by label
        self.sources: dict[int, Source] = {}  # by label
        self._groups: Array = np.zeros((2, 0), np.uint32)  # labels and purposes
        self._group_sums: Array = np.zeros((len(GROUP_SUMS), 0))
        self.columns: dict[str, Array] = {}  # those beyond the core ones, by name
        # These two compare the ranks step by step, and are kept only where a round has several steps.
        self.late_by_phase = np.zeros(len(PHASES))  # the latest rank's time over the mean
        self.input_moments = np.zeros(3)  # for the correlation of input size with time
        self._flags = np.zeros((Flag.COUNT, world_size))

    @property
    def steps(self) -> Array:
        return self.count(Flag.PRESENT)

    @property
    def groups(self) -> dict[int, dict[int, Array]]:
        """By a group's label and a purpose, the sums that GROUP_SUMS names."""
        found: dict[int, dict[int, Array]] = {}
        for label, purpose, sums in zip(*self._groups.tolist(), self._group_sums.T, strict=True):
            found.setdefault(label, {})[purpose] = sums
        return found

    def count(self, flag: int) -> Array:
        """In how many steps each rank had `flag`."""
        return self._flags[flag.bit_length() - 1]  # type: ignore[no-any-return]

    def per_step(self, sums: Array) -> Array:
        """`sums` divided by each rank's steps."""
        return (sums.T / np.maximum(self.steps, 1)).T

    def add(self, block: Block, weights: Array | None = None) -> None:
        """`weights` say how many steps each row stands for, where that is not the same for all."""
        rows = block.rows
        weights = np.full(len(rows), block.weight) if weights is None else weights

        def summed(values: Array) -> Array:
            return np.einsum("s,s...->...", weights, values, dtype=np.float64)  # type: ignore[no-any-return]

        self.job_steps += float(weights.sum())
        self.phases_ms += summed(packed(rows, "phases"))
        self.samples += summed(samples := packed(rows, "samples"))
        self.largest_batch = max(self.largest_batch, float(samples.max()))
        flags = packed(rows, "flags")
        on_any, on_all = np.bitwise_or.reduce(flags, axis=1), np.bitwise_and.reduce(flags, axis=1)
        if len(starts := block.first_step + np.flatnonzero(on_any & Flag.EPOCH_START)):
            self.epoch_starts = (*self.epoch_starts, int(starts[0]))[0], int(starts[-1])
        self.input_size += summed(rows["input_size"])
        self.unsplit_ms += summed(rows["unsplit"])
        # Most steps have the same flags on every rank, and then one rank is counted for all.
        counted = flags[:, :1] if (on_any == on_all).all() else flags
        self._flags += summed(counted[:, None] >> np.arange(Flag.COUNT, dtype=np.uint32)[:, None] & 1)
        for name in rows.dtype.names or ():
            if name not in (STEP.names or ()):
                self.columns[name] = self.columns.get(name, 0) + summed(packed(rows, name))
        self._add_spans(rows, weights)
        self._add_sources(block.syncs, weights)
        self._add_groups(block.syncs, weights)
        if rows.shape[1] > 1 and not (on_all & Flag.MET).all():
            chosen = block.present.all(axis=1) & (on_any & Flag.ESTIMATED == 0)
            self._add_lateness(rows[chosen], weights[chosen])

    def snapshot(self) -> "Totals":
        frozen = copy.copy(self)
        # The dictionaries' values are replaced, never changed, so one level is enough.
        vars(frozen).update({name: copy.copy(value) for name, value in vars(self).items()})
        return frozen

    def _add_spans(self, rows: Array, weights: Array) -> None:
        labels, ranks = packed(rows, "span_labels").ravel(), rows.shape[1]
        if not labels.any():
            return
        ms = (packed(rows, "span_ms") * weights[:, None, None]).ravel()
        rank = np.tile(np.arange(ranks).repeat(rows["span_ms"].shape[2]), len(rows))
        for label in filter(None, distinct(labels).tolist()):
            if label in self.spans_ms or len(self.spans_ms) < MAX_LABELS:
                sums = np.bincount(rank, ms * (labels == label), ranks)
                self.spans_ms[label] = self.spans_ms.get(label, 0) + sums

    def _add_sources(self, syncs: Array, weights: Array) -> None:
        for label in set(syncs["label"].tolist()):
            if label in self.sources or len(self.sources) < MAX_LABELS:
                own = syncs[syncs["label"] == label]
                before, weight = self.sources.get(label, Source(0)), weights[own["row"]]
                self.sources[label] = Source(
                    purpose=int(own["purpose"][-1]),
                    calls=before.calls + float(own["calls"] @ weight),
                    stalls=before.stalls + float(own["stalls"] @ weight),
                    bytes=before.bytes + float(own["bytes"] @ weight),
                    comm_ms=before.comm_ms + float(own["comm_ms"] @ weight),
                    peak_bytes=max(before.peak_bytes, float(np.bincount(own["row"], own["bytes"]).max())),
                )

    def _add_groups(self, syncs: Array, weights: Array) -> None:
        if not len(syncs):
            return
        groups = np.concatenate([self._groups, [syncs["group"], syncs["purpose"]]], axis=1)
        added = np.array([syncs[name] for name in GROUP_SUMS]) * weights[syncs["row"]]
        first, number = grouped(*groups)
        sums = [np.bincount(number, values) for values in np.concatenate([self._group_sums, added], axis=1)]
        kept = np.argsort(first)[:MAX_GROUPS] if len(first) > MAX_GROUPS else slice(None)
        self._groups, self._group_sums = groups[:, first[kept]], np.array(sums)[:, kept]

    def _add_lateness(self, rows: Array, weights: Array) -> None:
        phases = rows["phases"]
        own = own_time(phases)
        self.late_by_phase += weights @ (
            phases[np.arange(len(rows)), own.argmax(axis=1)] - phases.mean(axis=1)
        )
        size, time = (x - x.mean(axis=1, keepdims=True, dtype=np.float64) for x in (rows["input_size"], own))
        self.input_moments += [weights @ product.sum(axis=1) for product in (size * time, size**2, time**2)]
