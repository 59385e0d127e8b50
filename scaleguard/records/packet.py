"""What a rank sends to rank 0."""

from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, field

from .base import Record
from .facts import Counters, RankFacts
from .launch import Launch
from .stacks import Frame
from .steps import CORE_COLUMNS, Column, row_type
from .weights import Look

RENDEZVOUS, AGENTS_RENDEZVOUS = "the rendezvous", "torchrun's rendezvous of the machines"
SOME_COLLECTIVE = "a collective"  # of which nothing more is known
# A wait is reported as a hang at the latest once it has lasted this share of its process group's timeout.
SHARE_OF_TIMEOUT = 2 / 3


class Status(Record, frozen=True):
    """Where a rank's training thread is right now."""

    step: int = 0  # counted from 1
    epoch: int = 0  # how many epochs the rank has run out of batches in
    phase: str = "other"
    stage: str = ""  # This names a place outside training, such as "the rendezvous" or "setup".
    collective: str | None = None
    group: int = 0
    enqueued: int | None = None  # equal on ranks that wait in the same collective
    runs_ahead: bool = False  # its host does not block in collectives, as on a GPU
    device_stuck: bool = False  # its GPU has work left, and is in no timed collective
    skipped: int = 0  # batches for which it ran no backward pass
    last_skipped: tuple[tuple[int, int], ...] = ()  # the epoch and the place in it, both counted from 0
    may_be_done: bool = False  # It is past a step, and nothing says whether another will come.
    is_working: bool = False  # While it may be done, it still computes or reads or writes files.
    idle_s: float = 0.0
    limit_s: float = 0.0  # idling for longer than this is unusual for the rank
    timeout_s: float = 0.0  # after which torch ends the collective that it waits for, if it does
    stack: tuple[str, ...] = ()  # as `frames.shown` gives it; sent only once the rank has been idle for long
    place: Frame | None = None  # the user's innermost frame
    worker_stack: tuple[str, ...] = ()  # of a loader worker that is stuck
    worker_place: Frame | None = None
    finished: bool = False
    failed: bool = False  # It was ended by an exception or a signal.
    ending: str = ""  # as in `Ending.how`

    @property
    def is_overdue(self) -> bool:
        """Whether torch will soon end the job, whatever the other ranks are busy with."""
        return 0 < SHARE_OF_TIMEOUT * self.timeout_s <= self.idle_s

    @property
    def is_stuck(self) -> bool:
        return self.idle_s >= self.limit_s or self.is_overdue


class Fingerprints(Record, frozen=True):
    """Checksums of a rank's first batches, of their samples, and of the dataset's contents."""

    batches: tuple[int, ...] = ()
    samples: tuple[int, ...] = ()
    dataset: int | None = None
    # These two are checksums of the data that a loader splits over the ranks. `source` covers its file names
    # or texts, or a stream's fields. `listing` covers all that it stores with one item for each sample.
    source: tuple[int, ...] = ()
    listing: int | None = None
    draws: tuple[int, ...] = ()  # of torch's generators, after the first steps that drew from them
    # For each validation loader: one checksum of its first batches, and one of its data set.
    validation: tuple[tuple[int | None, int | None], ...] = ()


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
    looks: tuple[Look, ...] = ()
    profile: bytes | None = None  # a `Profile`, which rank 0 decodes only if it needs this rank's
    launch: Launch | None = None
    status: Status = field(default_factory=Status)

    @property
    def row_type(self) -> np.dtype[Any]:
        return _row_type(self.columns)

    @property
    def step_count(self) -> int:
        return len(self.steps) // self.row_type.itemsize


class StalledRanks(Record, frozen=True):
    """Ranks that are stuck at the same place."""

    ranks: Annotated[tuple[int, ...], Meta(min_length=1)]
    status: Status


class Rendezvous(Record, frozen=True):
    """The settings of the rendezvous in which a rank waits for its process group to form."""

    rank: int
    world_size: int
    address: str = ""  # where the ranks meet, if that is a host and a port
    answers: bool = False  # whether a store listens there
    variables: dict[str, str] = field(default_factory=dict)  # the launcher's


class Stall(Record, frozen=True):
    """Where the ranks were when the job had made no progress for unusually long."""

    # These are the ranks that answered, and those that ended with an exception.
    groups: Annotated[tuple[StalledRanks, ...], Meta(min_length=1)]
    silent: tuple[int, ...] = ()  # those that answered once and no longer do
    absent: tuple[int, ...] = ()  # those that never answered
    alone: str = ""  # why only one rank could be seen, where that is so
    blames_rank_0: bool = False  # whether that reason makes rank 0 the culprit
    rendezvous: Rendezvous | None = None
    lasted_s: float = 0.0  # how long it had lasted when this record was written or read
    resumed_after_s: float | None = None


@lru_cache(maxsize=16)
def _row_type(further_columns: tuple[Column, ...]) -> np.dtype[Any]:
    return row_type(CORE_COLUMNS + further_columns)
