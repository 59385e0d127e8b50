"""Turns a `Look` (one reading of the weights) into checksums, to compare over time and across ranks."""

import math
import operator
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...records.steps import Array
from ...records.weights import CHECKSUM, NOT_FINITE, Look, Moment, Weight
from .replicas import Holders
from .stillness import Progress, Stillness
from .values import VALUES

# Devices of different kinds round differently, which moves replicas apart by less than this share.
ROUNDING = 1e-4
# The checksum is a weighted sum, so that it also shows how far apart two sets of values are.
_FACTORS = list(map(math.cos, range(VALUES)))
# The checksum of larger values might not fit into its 32 bits.
MAX_SIZE = 1e30
MAX_UNSENT = 256

# A look reads a few values of the next parameters, the same ones again, or the sums of the next ones whole.
Kind = Literal["next", "again", "whole"]


@dataclass(frozen=True)
class Read:
    key: str
    id: int
    precision: float
    is_optimized: bool
    holders: Holders | None
    weight: Weight | None


@dataclass(frozen=True)
class Asked:
    kind: Kind
    moment: Moment
    reductions: int
    progress: Progress
    reads: list[Read]
    without_values: dict[str, bool | None]  # as for `Stillness.add`


class Checksums:
    def __init__(self) -> None:
        self.unsent: deque[Look] = deque(maxlen=MAX_UNSENT)  # for the background thread
        self.stillness = Stillness()
        self._sums: dict[int, float] = {}
        self._trained: set[int] = set()
        self._described: dict[int, Weight] = {}
        self._compared: dict[str, set[tuple[int, int]]] = {}  # by key: the groups and ids that were described

    def add(self, asked: Asked, values: list[Array]) -> None:
        moved = dict(asked.without_values)
        by_group: dict[int, list[tuple[Read, float, float]]] = {}
        for read, own in zip(asked.reads, values, strict=True):
            plain = own.tolist()
            if (size := math.hypot(*plain)) < MAX_SIZE:
                checksum = sum(map(operator.mul, plain, _FACTORS))
                if read.id in self._sums:
                    moved[read.key] = self._sums[read.id] != checksum
                if asked.kind != "again":
                    self._sums[read.id] = checksum
            else:
                checksum, size, moved[read.key] = NOT_FINITE, 0.0, None
            if read.holders:
                slack = size * max(ROUNDING, read.precision)
                by_group.setdefault(read.holders.group, []).append((read, checksum, slack))
        if asked.kind != "again":
            self.stillness.add(asked.progress, moved, are_whole=asked.kind == "whole")
        self.unsent += (self._record(asked, group, rows, moved) for group, rows in by_group.items())

    def withdraw(self, keys: Iterable[str], moment: Moment, step: int) -> None:
        """Take back the differences that these parameters have shown."""
        by_group: dict[int, list[int]] = {}
        for group, label in (one for key in keys for one in self._compared.pop(key, ())):
            by_group.setdefault(group, []).append(label)
        self.unsent += (
            Look(moment, step, group, b"", withdrawn=tuple(ids)) for group, ids in by_group.items()
        )

    def _record(
        self, asked: Asked, group: int, rows: list[tuple[Read, float, float]], moved: dict[str, bool | None]
    ) -> Look:
        reads = [read for read, _, _ in rows]
        trained = {read.id for read in reads if read.is_optimized and moved.get(read.key)} - self._trained
        described = {
            read.id: read.weight
            for read in reads
            if read.weight and read.holders and read.holders.is_first
            if self._described.get(read.id) != read.weight
        }
        self._trained |= trained
        self._described |= described
        for read in (read for read in reads if read.id in described):
            self._compared.setdefault(read.key, set()).add((group, read.id))
        checksums = np.array([(read.id, checksum, slack) for read, checksum, slack in rows], CHECKSUM)
        step, rate = asked.progress.step, asked.progress.rate
        return Look(
            asked.moment, step, group, checksums.tobytes(), tuple(trained), described, rate, asked.reductions
        )
