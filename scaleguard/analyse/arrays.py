"""Quick forms of the array operations that rank 0 does on every step of every rank."""

import numpy as np

from ..records.steps import Array


def packed(rows: Array, name: str) -> Array:
    """A contiguous copy of one column. Left in its rows, NumPy would loop over a few values at a time."""
    assert rows.dtype.fields
    column, offset = rows.dtype.fields[name][:2]
    opaque = rows.getfield(np.dtype((np.void, column.itemsize)), offset).copy()
    return opaque.view(column.base).reshape(rows.shape + column.shape)


def distinct(values: Array) -> Array:
    """The different values, in order."""
    ordered = np.sort(values, axis=None)
    is_new = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
    return ordered[is_new]


def grouped(high: Array, low: Array) -> tuple[Array, Array]:
    """Number the different pairs of two 32-bit keys in order.

    Returns the index at which each pair first occurs, and the number of the pair at each index. `np.unique`
    gives the same, but sorts the indices for it, which takes several times as long.
    """
    key = high.astype(np.uint64) << np.uint64(32) | low
    pairs = distinct(key)
    number, first = np.searchsorted(pairs, key), np.full(len(pairs), len(key))
    np.minimum.at(first, number, np.arange(len(key)))
    return first, number
