"""Splits the time that ranks spent in a collective into `comm` and `wait`, from durations alone."""

import numpy as np

from ..records.phases import COMM, WAIT
from ..records.steps import SYNC, Array, Flag, Purpose, Shape, has


def split_calls(calls: Array) -> tuple[Array, Array]:
    """Return, for each CALL row, whether all its group's members recorded it, and its `wait`.

    In a symmetric collective the last rank to arrive waits for nobody, so the shortest duration is the
    transfer. In a rooted one some ranks leave early, so a rank waits until the last one has arrived.
    """
    key = calls["group"].astype(np.uint64) << np.uint64(32) | calls["sequence"]
    order = np.argsort(key, kind="stable")
    key = key[order]
    starts = np.flatnonzero(np.r_[True, key[1:] != key[:-1]])
    counts = np.diff(np.r_[starts, len(key)])
    collective = np.empty(len(key), np.intp)
    collective[order] = np.repeat(np.arange(len(starts)), counts)

    def over_members(reduce: np.ufunc, field: str) -> Array:
        return reduce.reduceat(calls[field][order], starts)[collective]

    shape, ms = calls["shape"], calls["ms"]
    matched = (counts[collective] == calls["members"]) & (shape != Shape.PAIR)
    matched &= over_members(np.minimum, "shape") == over_members(np.maximum, "shape")
    until_last = over_members(np.maximum, "arrival_ms") - calls["arrival_ms"]
    by_arrival = (shape == Shape.ROOTED) & ~np.isnan(until_last)
    wait = np.where(by_arrival, np.minimum(until_last, ms), ms - over_members(np.minimum, "ms"))
    return matched, np.where(matched, wait, 0)


def book_calls(rows: Array, calls: Array, row: Array, rank: Array) -> Array:
    """Add each call's time to `rows[row, rank]`, and return the SYNC rows.

    A call that could not be matched goes back into the phase around it.
    """
    if not len(calls):
        return np.zeros(0, SYNC)
    matched, wait = split_calls(calls)
    comm = np.where(matched, calls["ms"] - wait, 0)
    cell = row * rows.shape[1] + rank

    def by_cell(values: Array) -> Array:
        return np.bincount(cell, values, rows.size).reshape(rows.shape)

    in_tail = calls["in_tail"] != 0
    for phase, values in ((COMM, comm), (WAIT, wait)):
        rows["phases"][..., phase] = by_cell(values)
        rows["tail"][..., phase] = by_cell(values * in_tail)
    rows["gradient_comm"] = by_cell(comm * (calls["purpose"] == Purpose.GRADIENTS))
    rows["extra_comm"] = by_cell(comm * (calls["purpose"] == Purpose.EXTRA))
    rows["flags"][by_cell(matched) > 0] |= Flag.SPLIT
    if not matched.all():
        unsplit = calls["ms"] * ~matched
        rows["unsplit"] = by_cell(unsplit)
        np.add.at(rows["phases"], (row, rank, calls["phase"]), unsplit)
        np.add.at(rows["tail"], (row, rank, calls["phase"]), unsplit * in_tail)
    if "covered_phases" in (rows.dtype.names or ()):
        _uncover(rows)
    return _by_source(calls, comm, row, has(rows, Flag.PRESENT).sum(axis=1))


def _uncover(rows: Array) -> None:
    """Move the waiting that only hid a GPU's own slow host to the phases in which that host is slow."""
    phases, covered = rows["phases"], rows["covered_phases"]
    most = covered.sum(axis=2)
    moved = np.clip(most - phases[..., COMM], 0, phases[..., WAIT] - rows["tail"][..., WAIT]).clip(0)
    covered *= (moved / np.maximum(most, 1e-9))[..., None]
    phases += covered
    phases[..., WAIT] -= moved
    rows["starved_phases"] += covered


def _by_source(calls: Array, comm: Array, row: Array, ranks_by_row: Array) -> Array:
    key = row.astype(np.uint64) << np.uint64(32) | calls["label"]
    _, first, source = np.unique(key, return_index=True, return_inverse=True)
    syncs = np.zeros(len(first), SYNC)
    syncs["row"] = row[first]
    syncs["label"] = calls["label"][first]
    syncs["purpose"] = calls["purpose"][first]
    for field, values in (("calls", None), ("bytes", calls["bytes"]), ("comm_ms", comm)):
        syncs[field] = np.nan_to_num(np.bincount(source, values), posinf=0, neginf=0) / np.maximum(
            ranks_by_row[row[first]], 1
        )
    return syncs
