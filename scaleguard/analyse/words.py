"""Checks and rounds STEP rows as plain 32-bit words, which is one quick pass over all their fields."""

import numpy as np

from ..records.phases import PHASES
from ..records.steps import STEP, Array

_ALL_BITS = np.uint32(0xFFFFFFFF)
# Clearing the low 8 bits of a float32 keeps 4.5 digits, and makes a record a quarter smaller on disk.
_PRECISION = np.uint32(0xFFFFFF00)
# No time or size comes near this. Read as words, negative and non-finite floats lie above it too.
_LARGEST = np.float32(1e13).view(np.uint32)

_FIELDS = np.array([name for name in STEP.names or () for _ in range(STEP[name].itemsize // 4)])
_IS_FLOAT = np.array([STEP[name].base.kind == "f" for name in _FIELDS.tolist()])
_KEPT_BITS = np.where(_IS_FLOAT & ~np.isin(_FIELDS, ["samples", "input_size"]), _PRECISION, _ALL_BITS)
_HIGHEST = np.where(
    _IS_FLOAT, _LARGEST, np.where(_FIELDS == "gc_phase", np.uint32(len(PHASES) - 1), _ALL_BITS)
)


def are_sound(rows: Array) -> bool:
    return not (_words(rows) > _HIGHEST).any()


def tidy(rows: Array) -> None:
    """Round the times, and clear impossible values: one bad clock reading must not spoil every mean."""
    words = _words(rows)
    words &= _KEPT_BITS
    if not are_sound(rows):
        words[words > _HIGHEST] = 0


def _words(rows: Array) -> Array:
    return rows.view(np.uint32).reshape(rows.size, len(_FIELDS))
