"""Reads the sync rows of formats 1 and 2, which name no group and count only collectives that blocked."""

import numpy as np

from ..records.steps import SYNC, Array, conform

SYNC_ROW = np.dtype([(name, SYNC[name]) for name in ("row", "label", "purpose", "calls", "bytes", "comm_ms")])


def upgrade(old: Array) -> Array:
    syncs = conform(old, SYNC)
    syncs["stalls"] = old["calls"]
    return syncs
