"""What a rank sends to rank 0."""

from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, field

from .facts import Counters, RankFacts, Record
from .steps import CORE_COLUMNS, Column, row_type


class Status(Record, frozen=True):
    """Where a rank's training thread is right now."""

    step: int = 0  # counted from 1
    epoch: int = 0  # how many epochs the rank has run out of batches in
    phase: str = "other"
    collective: str | None = None
    group: int = 0
    enqueued: int | None = None  # equal on ranks that wait in the same collective
    runs_ahead: bool = False  # its host does not block in collectives, as on a GPU
    device_stuck: bool = False  # its GPU has work left, and is in no timed collective
    idle_s: float = 0.0
    limit_s: float = 0.0  # idling for longer than this is unusual for the rank
    stack: tuple[str, ...] = ()  # sent only past the limit; innermost frame last
    finished: bool = False
    failed: bool = False  # it finished with an exception


class Fingerprints(Record, frozen=True):
    """Checksums of a rank's first batches, of their samples, and of the dataset's contents."""

    batches: tuple[int, ...] = ()
    samples: tuple[int, ...] = ()
    dataset: int | None = None


class Packet(Record, frozen=True):
    number: int = 0
    first_step: int = 0
    columns: tuple[Column, ...] = ()  # those that the rows have after the core ones
    steps: bytes = b""  # the rows of consecutive steps
    calls: bytes = b""  # CALL rows
    labels: dict[int, str] = field(default_factory=dict)
    facts: RankFacts | None = None
    counters: Counters | None = None
    readings: dict[str, float] | None = None  # the latest of every sampler, by name
    fingerprints: Fingerprints | None = None
    status: Status = field(default_factory=Status)

    @property
    def row_type(self) -> np.dtype[Any]:
        return _row_type(self.columns)

    @property
    def step_count(self) -> int:
        return len(self.steps) // self.row_type.itemsize


class StalledRanks(Record, frozen=True):
    """Ranks that stand at the same place."""

    ranks: Annotated[tuple[int, ...], Meta(min_length=1)]
    status: Status


class Stall(Record, frozen=True):
    """Where the ranks were when the job had stood still for longer than is usual for it."""

    # These are the ranks that answered, and those that ended with an exception.
    groups: Annotated[tuple[StalledRanks, ...], Meta(min_length=1)]
    silent: tuple[int, ...] = ()  # those that answered once and no longer do
    absent: tuple[int, ...] = ()  # those that never answered
    alone: str = ""  # why only one rank could be seen, where that is so
    blames_rank_0: bool = False  # whether that reason makes rank 0 the culprit
    resumed_after_s: float | None = None


@lru_cache(maxsize=16)
def _row_type(further_columns: tuple[Column, ...]) -> np.dtype[Any]:
    return row_type(CORE_COLUMNS + further_columns)
