"""Follows the passes over the training loader: whether their order repeats, and which samples they reach."""

import random
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ...records.facts import Passes
from ..batches.lengths import length_of
from ..core.passive import attribute, is_a
from ..facts.loader import chooses_by_hand, describe_sampling, samplers_in, whole_number
from .fingerprints import batch_checksum

# The first batches of each pass are compared. Fewer indices than this may come in the same order by chance.
ORDER_BATCHES, MIN_INDICES = 8, 8
# This many indices are tracked, which gives the share of the data set that is seen to about 2 points.
PROBES = 512
MAX_PROBED_PASSES = 3
# A sampler that stores one of these is meant to give each epoch another order.
_SEEDS = "seed", "epoch", "generator", "rng"
_INTEGERS = {int, np.int64, np.int32}


class Order:
    """Counts the passes in a row that begin alike."""

    def __init__(self) -> None:
        self.matches = False  # The current pass has begun as the last did, and is not counted yet.
        self._passes = self._alike = self._matched = 0
        self._before: dict[int, int] = {}  # checksums, by the batch's place in its pass
        self._now: dict[int, int] = {}

    @property
    def repeats(self) -> int:
        """The passes in a row that began alike, or 0 if too few.

        Two are enough only if they are the first two.
        """
        return self._alike if self._alike >= max(min(self._passes - 1, 3), 2) else 0

    def pass_begins(self) -> None:
        self._passes += 1
        self._before, self._now, self._matched, self.matches = self._now, {}, 0, False

    def count(self) -> None:
        self._alike, self.matches = max(self._alike, 1) + 1, False

    def wants(self, place: int) -> bool:
        # The workers may have been sent their first batches before measuring began.
        return len(self._now) < ORDER_BATCHES or place in self._before

    def is_done(self, place: int) -> bool:
        return not self.matches and len(self._now) >= ORDER_BATCHES and place >= max(self._before, default=0)

    def add(self, place: int, checksum: int, indices: int) -> None:
        self._now[place] = checksum
        if place not in self._before:
            return
        if self._before[place] != checksum:
            self._alike, self._before = 0, {}
            return
        self._matched += indices
        if (
            self._matched >= MIN_INDICES
            and len({self._now[at] for at in self._now.keys() & self._before}) > 1
        ):
            self.matches, self._before = True, {}


class Coverage:
    """Notes which of some indices, the same on every rank, are drawn in passes that reach their end."""

    def __init__(self, length: int) -> None:
        chosen = random.Random(length).sample(range(length), min(length, PROBES))
        self._bits = {index: 1 << bit for bit, index in enumerate(chosen)}
        self.result = Passes()
        self.drawn: int | None = None  # in the current pass; None unless that was seen from its start
        self._seen = self._ever = self._batch_size = 0

    def pass_begins(self) -> None:
        self.drawn, self._seen = 0 if self.result.completed < MAX_PROBED_PASSES else None, 0

    def add(self, indices: list[int]) -> None:
        self.drawn = (self.drawn or 0) + len(indices)
        self._batch_size = max(self._batch_size, len(indices))
        for index in self._bits.keys() & indices:
            self._seen |= self._bits[index]

    def pass_ends(self) -> None:
        if self.drawn:
            self._ever |= self._seen
            before, seen = self.result, self._ever.to_bytes(PROBES // 8, "little")
            self.result = Passes(
                completed=before.completed + 1,
                drawn=before.drawn or self.drawn,
                batch_size=self._batch_size,
                probes=len(self._bits),
                seen_first=before.seen_first or seen,
                seen=seen,
            )
        self.drawn = None


class TrainingPasses:
    """Checks the order and the coverage of the training loader's passes. It runs on the training thread."""

    def __init__(self, runs_to_the_end: bool) -> None:
        """`runs_to_the_end` says that a pass is complete when the next begins, though none may be seen to
        end."""
        self.order = Order()
        self.coverage: Coverage | None = None
        self.is_looking = False  # whether the rest of this pass is still needed by a check
        self.is_whole = False  # whether the sampler gives this rank every sample
        self._runs_to_the_end = runs_to_the_end
        self.may_not_shuffle = self._shuffles = self._is_declared = self._is_stream = False
        self._drawn: list[int] = []  # the first indices that were seen
        self._length: int | None = None  # of a pass, in indices

    def begins(self, dataset: Any, sampler: Any, from_the_start: bool) -> None:
        self.order.pass_begins()
        self.is_looking = True
        self._is_stream = is_a(dataset, IterableDataset)
        samplers = samplers_in(sampler)
        settings = set(
            map(_shuffles, [dataset, attribute(dataset, "dataset")] if self._is_stream else samplers)
        )
        self._is_declared = True in settings
        is_open = False not in settings and (self._is_stream or _is_own_code(samplers))
        self._shuffles = self._is_declared or is_open
        has_seed = any(attribute(one, name) is not None for one in samplers for name in _SEEDS)
        self.may_not_shuffle = not (self._is_declared or has_seed)
        self.is_whole = not self._is_stream and describe_sampling(dataset, samplers).sampling == "whole"
        if self.coverage and self._runs_to_the_end:
            self.coverage.pass_ends()
        if not self._is_stream and chooses_by_hand(samplers) and (length := length_of(dataset)):
            self.coverage = self.coverage or Coverage(length)
            self._length = length_of(samplers[-1])
            if from_the_start:
                self.coverage.pass_begins()

    def drawn(self, place: int, indices: Any) -> None:
        coverage = self.coverage if self.coverage and self.coverage.drawn is not None else None
        ordering = self._shuffles and not self._is_stream and self.order.wants(place)
        if not (coverage or ordering):
            return
        indices = [indices] if whole_number(indices) is not None else indices
        if type(indices) is not list or not _INTEGERS.issuperset(map(type, indices)):
            self._shuffles, self.coverage = False, None
            return
        if ordering:
            self._drawn += indices[: MIN_INDICES - len(self._drawn)]
            self.order.add(place, hash(tuple(indices)), len(indices))
        if coverage:
            coverage.add(indices)
            if coverage.drawn == self._length:
                coverage.pass_ends()

    def fetched(self, place: int, batch: Any, steps: int) -> None:
        """Notes a fetched batch.

        `steps` have begun in this pass, and a pass without steps may only be an evaluation on the training
        data.
        """
        is_scrambled = self._drawn not in (sorted(self._drawn), sorted(self._drawn, reverse=True))
        if self.order.matches and steps > 1 and not (self._is_declared or self._is_stream or is_scrambled):
            self._shuffles = False
        elif self.order.matches and steps > 1:
            self.order.count()
        # A stream has no indices, so checksums of its batches are compared instead.
        if self._is_stream and self._shuffles and self.order.wants(place):
            if (checksum := batch_checksum(batch)) is None:
                self._shuffles = False
            else:
                self.order.add(place, checksum, MIN_INDICES // 2)
        probing = self.coverage is not None and self.coverage.drawn is not None
        self.is_looking = probing or (self._shuffles and not self.order.is_done(place))

    def ends(self) -> None:
        if self.coverage:
            self.coverage.pass_ends()


def _shuffles(value: Any) -> bool | None:
    """Whether a sampler or a stream is set to shuffle, or None where it does not say."""
    if type(setting := attribute(value, "shuffle")) is bool:
        return setting
    return is_a(value, RandomSampler, SubsetRandomSampler, WeightedRandomSampler) or None


def _is_own_code(samplers: list[Any]) -> bool:
    """Whether the user's own sampler picks the indices.

    A stored list does not count: it repeats by design.
    """
    return chooses_by_hand(samplers) and not is_a(samplers[-1], list, tuple, range, np.ndarray)
