"""Checks and rounds step rows as plain 32-bit words, which is one quick pass over all their columns."""

from functools import lru_cache
from typing import Any

import numpy as np

from ..records.steps import Array

_ALL_BITS = np.uint32(0xFFFFFFFF)
# Clearing the low 8 bits of a float32 keeps 4.5 digits, and makes a record a quarter smaller on disk.
_PRECISION = np.uint32(0xFFFFFF00)
# No time or size comes near this. Read as words, negative and non-finite floats lie above it too.
_LARGEST = np.float32(1e13).view(np.uint32)
# The columns that hold times end in one of these. Counts are kept exact.
_TIMES = ("phases", "tail", "_ms", "_comm", "unsplit")


def are_sound(rows: Array) -> bool:
    return not (_words(rows) > _masks(rows.dtype)[1]).any()


def tidy(rows: Array) -> None:
    """Round the times, and clear impossible values, so that one bad clock reading cannot spoil a mean."""
    words, (kept_bits, highest) = _words(rows), _masks(rows.dtype)
    words &= kept_bits
    if not are_sound(rows):
        words[words > highest] = 0


@lru_cache(maxsize=16)
def _masks(row: np.dtype[Any]) -> tuple[Array, Array]:
    """For each word of a row, the bits to keep and the highest sound value."""
    names = [name for name in row.names or () for _ in range(row[name].itemsize // 4)]
    is_float = np.array([row[name].base.kind == "f" for name in names])
    is_time = is_float & np.array([name.endswith(_TIMES) for name in names])
    return np.where(is_time, _PRECISION, _ALL_BITS), np.where(is_float, _LARGEST, _ALL_BITS)


def _words(rows: Array) -> Array:
    return rows.view(np.uint32).reshape(rows.size, rows.dtype.itemsize // 4)
