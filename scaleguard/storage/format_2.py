"""Reads the sync rows of formats 1 and 2, and what those versions inferred about wrong training."""

import numpy as np
from msgspec import Struct, field, structs

from ..records.meta import RunMeta
from ..records.steps import SYNC, Array, conform
from ..records.weights import Diverged, Place, Replicas

# These rows name no group, and count only the collectives that blocked.
SYNC_ROW = np.dtype([(name, SYNC[name]) for name in ("row", "label", "purpose", "calls", "bytes", "comm_ms")])


class _Unreduced(Struct):
    names: tuple[str, ...] = ()
    count: int = 0
    bytes: int = 0
    since_step: int = 0


class _Counters(Struct):
    unfrozen: _Unreduced | None = None
    unwrapped: _Unreduced | None = None


class _Loader(Struct):
    sampling: str = ""
    dataset_splits: bool = False


class _Facts(Struct):
    loader: _Loader = field(default_factory=_Loader)


class Inferred(Struct):
    """The parts of run.json that later formats do not have."""

    counters: dict[int, _Counters] = field(default_factory=dict)
    ranks: dict[int, _Facts] = field(default_factory=dict)


def upgrade(old: Array) -> Array:
    syncs = conform(old, SYNC)
    syncs["stalls"] = old["calls"]
    return syncs


def upgrade_meta(meta: RunMeta, old: Inferred) -> RunMeta:
    places: dict[Place, list[_Unreduced]] = {
        "unfrozen": [one.unfrozen for one in old.counters.values() if one.unfrozen],
        "outside": [one.unwrapped for one in old.counters.values() if one.unwrapped],
    }
    largest = {place: max(found, key=lambda one: one.count) for place, found in places.items() if found}
    diverged = tuple(
        Diverged(place, one.names, one.count, one.bytes, differs_at=step, equal_at=step)
        for place, one in largest.items()
        for step in [max(one.since_step - 1, 0)]
    )
    loader = old.ranks.get(0, _Facts()).loader
    own_sources = loader.dataset_splits and (loader.sampling == "stream" or meta.duplicates.distinct_datasets)
    duplicates = structs.replace(meta.duplicates, own_sources=own_sources)
    return structs.replace(meta, replicas=Replicas(diverged), duplicates=duplicates)
