"""Sums up the phases of many steps at once. Very short steps come too quickly to be read one by one."""

from array import array
from functools import reduce
from operator import attrgetter, iadd

import numpy as np

from ...records.phases import BEFORE_FORWARD, CHECKPOINT, OTHER, PHASES, TO_DEVICE, VALIDATION
from ...records.steps import Array, Flag
from .tape import PHASE_MASK, UNMARKED_VALIDATION, TapePart

_FIELDS = "entries", "times", "flags", "values"


def plain_steps(parts: list[TapePart], pauses: list[float], named_ms: float) -> tuple[Array, Array, Array]:
    """For each part of a tape without collectives: whether it is plain, its flags, and its phases.

    A plain part is a whole step with nothing but phases to record. It has no checkpoint, none of the
    collector's `pauses` begins in it, and its named callbacks take less than `named_ms`.
    """
    entry_lists, time_lists, all_flags, values = (list(map(attrgetter(name), parts)) for name in _FIELDS)
    counts = np.fromiter(map(len, entry_lists), int)
    entries = np.asarray(array("q", reduce(iadd, entry_lists, [])))
    times = np.asarray(array("d", reduce(iadd, time_lists, [])))
    flags, is_last = np.array(all_flags, np.uint32), np.fromiter(map(bool, values), bool)
    step = np.arange(len(parts)).repeat(counts)
    ms = 1000 * np.diff(times)[np.arange(len(entries)) + step]  # Each part has one time more than entries.
    phase = entries & PHASE_MASK
    phase[phase == UNMARKED_VALIDATION] = VALIDATION
    early = phase == BEFORE_FORWARD
    phase[early] = np.where(flags[step[early]] & Flag.NO_FORWARD, OTHER, TO_DEVICE)
    phases = np.bincount(step * len(PHASES) + phase, ms, len(parts) * len(PHASES)).reshape(-1, len(PHASES))
    # The first part may continue a step whose beginning has been read already.
    is_plain = is_last & np.r_[False, is_last[:-1]]
    is_plain &= np.bincount(step, ms * (entries > PHASE_MASK), len(parts)) < named_ms
    is_plain[step[phase == CHECKPOINT]] = False
    paused = np.searchsorted(times[np.cumsum(counts + 1) - 1], pauses, "right")
    is_plain[paused[paused < len(parts)]] = False
    return is_plain, flags, phases
