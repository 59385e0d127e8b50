"""Splits the time that ranks spent in a collective into `comm` and `wait`, from durations alone."""

import numpy as np

from ..records.phases import CHECKPOINT, COMM, WAIT
from ..records.steps import SAVE_WAIT, SYNC, Array, Flag, Purpose, Shape, has, is_estimated
from .arrays import grouped


def split_calls(calls: Array) -> tuple[Array, Array]:
    """Return, for each CALL row, whether all who take part recorded it, and its `wait` if so.

    In a symmetric collective, and between a send and its receive, the last rank to arrive waits for nobody.
    So the shortest duration is the transfer. In a rooted one some ranks leave early, so a rank waits until
    the last one has arrived.
    """
    first, collective = grouped(calls["group"], calls["sequence"])

    def over_members(reduce: np.ufunc, values: Array) -> Array:
        result = values[first]
        with np.errstate(invalid="ignore"):  # An arrival is NaN before the group's first meeting.
            reduce.at(result, collective, values)
        return result.take(collective)

    shape, ms = calls["shape"].copy(), calls["ms"].copy()
    recorded = np.bincount(collective).take(collective)
    # One side of a pair has a second row if it waits only in a later step.
    matched = np.where(shape == Shape.PAIR, recorded >= calls["members"], recorded == calls["members"])
    wait = np.maximum(ms - over_members(np.minimum, np.maximum(ms, calls["batch_ms"])), 0)
    if (shape == Shape.ROOTED).any():
        until_last = over_members(np.maximum, calls["arrival_ms"]) - calls["arrival_ms"]
        wait = np.where((shape == Shape.ROOTED) & ~np.isnan(until_last), np.minimum(until_last, ms), wait)
    return matched, wait


def book_calls(rows: Array, calls: Array, row: Array, rank: Array) -> Array:
    """Add each call's time to `rows[row, rank]`, and return the SYNC rows.

    A call goes back into the phase around it if it has no match, or if some rank did not time its step.
    """
    is_timed = ~is_estimated(rows)
    matched, wait = split_calls(calls)
    matched &= is_timed[row]
    wait *= matched
    cell = row * rows.shape[1] + rank

    def by_cell(values: Array) -> Array:
        return np.bincount(cell, values, rows.size).reshape(rows.shape)

    in_tail, ms = calls["in_tail"] != 0, calls["ms"]
    if (is_saving := calls["purpose"] == Purpose.SAVING).any():
        rows["phases"][..., CHECKPOINT] += by_cell(ms * is_saving)
        rows["tail"][..., CHECKPOINT] += by_cell(ms * is_saving * in_tail)
        rows[SAVE_WAIT] = by_cell(wait * is_saving)
        ms, wait, matched = ms * ~is_saving, wait * ~is_saving, matched & ~is_saving
    comm = np.where(matched, ms - wait, 0)
    for phase, values in ((COMM, comm), (WAIT, wait)):
        rows["phases"][..., phase] = by_cell(values)
        rows["tail"][..., phase] = by_cell(values * in_tail) if in_tail.any() else 0
    for column, purpose in (("gradient_comm", Purpose.GRADIENTS), ("extra_comm", Purpose.EXTRA)):
        chosen = calls["purpose"] == purpose
        rows[column] = by_cell(comm * chosen) if chosen.any() else 0
    rows["flags"] |= (by_cell(matched) > 0) * np.uint32(Flag.SPLIT)
    if (unsplit := ms * ~matched).any():
        rows["unsplit"] = by_cell(unsplit * is_timed[row])
        np.add.at(rows["phases"], (row, rank, calls["phase"]), unsplit)
        np.add.at(rows["tail"], (row, rank, calls["phase"]), unsplit * in_tail)
    if "covered_phases" in (rows.dtype.names or ()):
        _uncover(rows)
    sums = {"calls": calls["calls"], "bytes": calls["bytes"], "stalls": calls["ms"] > 0}
    syncs = _by_source(
        calls, row, sums | {"comm_ms": comm, "wait_ms": wait}, has(rows, Flag.PRESENT).sum(axis=1)
    )
    return syncs.compress(is_timed[syncs["row"]])


def _uncover(rows: Array) -> None:
    """Moves waiting that only hid a GPU's slow host to the phases in which that host is slow."""
    phases, covered = rows["phases"], rows["covered_phases"]
    most = covered.sum(axis=2)
    moved = np.clip(most - phases[..., COMM], 0, phases[..., WAIT] - rows["tail"][..., WAIT]).clip(0)
    covered *= (moved / np.maximum(most, 1e-9))[..., None]
    phases += covered
    phases[..., WAIT] -= moved
    rows["starved_phases"] += covered


def _by_source(calls: Array, row: Array, values: dict[str, Array], ranks_by_row: Array) -> Array:
    first, source = grouped(row, calls["label"] + calls["group"] * np.uint32(0x9E3779B1))
    syncs = np.zeros(len(first), SYNC)
    syncs["row"] = row[first]
    for field in ("label", "purpose", "group"):
        syncs[field] = calls[field][first]
    ranks = np.maximum(ranks_by_row[row[first]], 1)
    for field, by_call in values.items():
        sums = np.bincount(source, by_call)
        syncs[field] = np.where(np.isfinite(sums), sums, 0) / ranks
    return syncs
