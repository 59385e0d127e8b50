"""The records of reading the weights. Their checksums go to rank 0, and are never stored."""

from typing import Literal

import numpy as np
from msgspec import field

from .base import Record

# This is a parameter's relation to DDP. Only "reduced" is in a bucket of a wrapper that is called.
Place = Literal["reduced", "unfrozen", "added", "uncalled", "outside", "no-wrapper"]
StaleCause = Literal[
    "not-held", "partly-held", "copies", "no-gradients", "zero-rate", "set-to-zero", "no-change"
]

# Two checksums of one parameter count as different where they are more than `slack` apart.
CHECKSUM = np.dtype([("id", "<u4"), ("sum", "<f4"), ("slack", "<f4")])
NOT_FINITE = 2.0**127  # the checksum of values that training has blown up
# A reading is identified by the updates so far, those before the epoch, and whether it is a regular one.
# Ranks are compared only where all three are equal.
Moment = tuple[int, int, bool]


class Weight(Record, frozen=True):
    name: str
    bytes: int
    place: Place


class Look(Record, frozen=True):
    """One rank's checksums of some parameters that one group of replicas holds."""

    moment: Moment
    step: int  # how many are done
    group: int
    checksums: bytes  # CHECKSUM rows
    trained: tuple[int, ...] = ()  # the ids of those that an optimizer has newly been seen to change
    described: dict[int, Weight] = field(default_factory=dict)  # by id; the group's first rank sends these
    rate: float | None = None  # the sum of the learning rates
    reductions: int = 0  # DDP's, so far
    withdrawn: tuple[int, ...] = ()  # the ids of those that have turned out to differ on purpose


class Diverged(Record, frozen=True):
    """Trained parameters that differ between replicas, and that have the same `Place`."""

    place: Place
    names: tuple[str, ...]  # the first few
    count: int
    bytes: int
    differs_at: int  # the step after which the first difference was seen
    equal_at: int | None = None  # the last step after which they were seen to be equal
    ranks: tuple[int, ...] = ()  # those that differ from a majority
    rates_differ: bool = False
    is_still_reduced: bool = True  # DDP has reduced gradients since the first difference.


class Replicas(Record, frozen=True):
    """What the comparison of the ranks' weights has shown."""

    diverged: tuple[Diverged, ...] = ()
    rejoin: bool = False  # Weights that differ become equal again now and then, as by an averaging.


class Stale(Record, frozen=True):
    """Trainable parameters that a rank's optimizers have not changed."""

    cause: StaleCause
    since_step: int
    updates: int  # that should have changed them
    names: tuple[str, ...] = ()  # the first few, where the rest of the model does change
    count: int = 0
