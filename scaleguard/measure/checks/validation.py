"""Follows the passes over one validation loader: what they hold, and how long they take."""

from typing import Any

from ...records.facts import Loader, ValidationLoader
from .fingerprints import batch_checksum, dataset_checksum

CHECKED_BATCHES, TIMED_BATCHES = 2, 256
# A batch that takes less than this share of the time of those that the rank works on was skipped.
SKIPPED = 0.2


class ValidationPasses:
    def __init__(self, dataset: Any, described: Loader, batch_size: int | None, world_size: int) -> None:
        self.checksums: tuple[int | None, int | None] = None, None
        self._described, self._batch_size, self._world_size = described, batch_size, world_size
        self._dataset = dataset_checksum(dataset) if described.sampling == "whole" else None
        self._first: list[int | None] = []
        self._work_s: list[float] = []  # from each of the first batches to the request for the next
        self._batches = self._fetched = self._intervals = 0
        self._seconds = 0.0
        self._given_at: float | None = None

    def begins(self) -> None:
        self._given_at = None

    def fetched(self, place: int, batch: Any, asked_at: float, now: float) -> None:
        if self._given_at is not None:
            self._seconds, self._intervals = self._seconds + now - self._given_at, self._intervals + 1
            if len(self._work_s) < TIMED_BATCHES:
                self._work_s.append(asked_at - self._given_at)
        self._given_at, self._fetched, self._batches = now, self._fetched + 1, max(self._batches, place + 1)
        if len(self._first) < CHECKED_BATCHES:
            self._first.append(batch_checksum(batch))
            # Constant inputs are the same on all ranks however they are split, and so prove nothing.
            if len(self._first) == CHECKED_BATCHES and None in self._first:
                self.checksums = None, self._dataset
            elif len(set(self._first)) == CHECKED_BATCHES:
                self.checksums = hash(tuple(self._first)) & 0xFFFFFFFF, self._dataset

    def result(self) -> ValidationLoader:
        """This may be called on any thread."""
        described = self._described
        length = described.dataset_length if described.sampling == "whole" else None
        limited = length and self._batch_size and self._batches < length // self._batch_size
        return ValidationLoader(
            sampler=described.sampler,
            batches=self._batches,
            seconds=round(self._seconds * self._fetched / max(self._intervals, 1), 3),
            whole=not limited and not self._skips(),
        )

    def _skips(self) -> bool:
        """Whether the loop seems to fetch every batch but work only on those of its own rank."""
        work_s = sorted(self._work_s)
        if not work_s:
            return False
        return work_s[len(work_s) // 4] < SKIPPED * work_s[-1 - len(work_s) // (2 * self._world_size)]
