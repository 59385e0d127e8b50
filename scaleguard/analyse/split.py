"""Splits the time that ranks spent in a collective into `comm` and `wait`, from durations alone."""

import numpy as np

from ..records.phases import COMM, WAIT
from ..records.steps import SYNC, Array, Flag, Purpose, Shape, has
from .arrays import grouped


def split_calls(calls: Array) -> tuple[Array, Array]:
    """Return, for each CALL row, whether all its group's members recorded it, and its `wait`.

    In a symmetric collective the last rank to arrive waits for nobody, so the shortest duration is the
    transfer. In a rooted one some ranks leave early, so a rank waits until the last one has arrived.
    """
    first, collective = grouped(calls["group"], calls["sequence"])

    def over_members(reduce: np.ufunc, values: Array) -> Array:
        result = values[first]
        with np.errstate(invalid="ignore"):  # An arrival is NaN before the group's first meeting.
            reduce.at(result, collective, values)
        return result.take(collective)

    shape, ms = calls["shape"].copy(), calls["ms"].copy()
    matched = (np.bincount(collective).take(collective) == calls["members"]) & (shape != Shape.PAIR)
    wait = ms - over_members(np.minimum, ms)
    if (shape != Shape.SYMMETRIC).any():
        matched &= over_members(np.minimum, shape) == over_members(np.maximum, shape)
        until_last = over_members(np.maximum, calls["arrival_ms"]) - calls["arrival_ms"]
        wait = np.where((shape == Shape.ROOTED) & ~np.isnan(until_last), np.minimum(until_last, ms), wait)
    return matched, np.where(matched, wait, 0)


def book_calls(rows: Array, calls: Array, row: Array, rank: Array) -> Array:
    """Add each call's time to `rows[row, rank]`, and return the SYNC rows.

    A call that could not be matched goes back into the phase around it.
    """
    matched, wait = split_calls(calls)
    comm = np.where(matched, calls["ms"] - wait, 0)
    cell = row * rows.shape[1] + rank

    def by_cell(values: Array) -> Array:
        return np.bincount(cell, values, rows.size).reshape(rows.shape)

    in_tail = calls["in_tail"] != 0
    for phase, values in ((COMM, comm), (WAIT, wait)):
        rows["phases"][..., phase] = by_cell(values)
        rows["tail"][..., phase] = by_cell(values * in_tail) if in_tail.any() else 0
    for column, purpose in (("gradient_comm", Purpose.GRADIENTS), ("extra_comm", Purpose.EXTRA)):
        chosen = calls["purpose"] == purpose
        rows[column] = by_cell(comm * chosen) if chosen.any() else 0
    rows["flags"] |= (by_cell(matched) > 0) * np.uint32(Flag.SPLIT)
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
    first, source = grouped(row, calls["label"])
    syncs = np.zeros(len(first), SYNC)
    syncs["row"] = row[first]
    syncs["label"] = calls["label"][first]
    syncs["purpose"] = calls["purpose"][first]
    ranks = np.maximum(ranks_by_row[row[first]], 1)
    for field, values in (("calls", None), ("bytes", calls["bytes"]), ("comm_ms", comm)):
        sums = np.bincount(source, values)
        syncs[field] = np.where(np.isfinite(sums), sums, 0) / ranks
    return syncs
