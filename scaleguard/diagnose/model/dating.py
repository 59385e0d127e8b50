"""Works out in which rounds a fault shows. It goes by the fault's own size, which no other fault changes."""

import numpy as np

from ...analyse.rounds import MIN_ROUNDS, Rounds
from ...records.steps import Array
from .interval import RARE

# A fault is absent where it takes less than this share of the time, and of what it takes at its worst.
ABSENT, OF_ITS_PEAK = 0.05, 1 / 3
# An intermittent fault counts as absent only after a pause this many times as long as its longest one.
LONGER_THAN_PAUSES = 3.0
# A fault has got worse if it takes this many times as long as before.
WORSE = 1.5
# A few rounds are stalls if they are this many times as long as any other.
STALL = 4.0


def shown_in(rounds: Rounds, size_ms: Array, recurs: bool) -> Array:
    """For each round, whether the fault was there at that time. One that `recurs` by design is there in the
    pauses between its episodes too."""
    shown, peak_ms = (
        np.zeros(len(rounds), bool),
        max(rounds.per_step(size_ms, part) for part in rounds.stretches),
    )
    for part in rounds.stretches:
        shown[part] = not _is_absent(rounds, size_ms, part, peak_ms)
    if not len(hits := np.flatnonzero(shown)[_hits(rounds[shown], size_ms[shown])]):
        return np.ones(len(rounds), bool)
    start, stop, gaps = hits[0], hits[-1] + 1, np.diff(rounds.first_step[hits])
    if recurs or rounds[hits].total_steps < RARE * rounds[shown].total_steps:
        shown[:] = True  # Its pauses may be as long as a stretch.
    else:
        gaps = gaps[np.diff(np.cumsum(~shown)[hits]) == 0]
    inside_ms, pause = rounds.per_step(size_ms, slice(start, stop)), LONGER_THAN_PAUSES * gaps.max(initial=0)
    # A fault that is milder before or after its worst part reaches as far as the stretches that show it.
    first, last = np.flatnonzero(shown)[[0, -1]].tolist()
    for parts in ((slice(start), slice(first)), (slice(stop, None), slice(last + 1, None))):
        shown[parts[0]] = True
        for part in parts:
            is_long = len(outside := rounds[part]) >= MIN_ROUNDS and outside.total_steps > pause
            if is_long and _is_absent(rounds, size_ms, part, inside_ms):
                shown[part] = False
                break
    return shown


def worse_ends(rounds: Rounds, size_ms: Array, first: int) -> list[slice]:
    """The final parts of the run in which a fault that began in round `first` is worse than before."""
    found = []
    for start in sorted({part.start for part in rounds.parts if part.start >= first + MIN_ROUNDS}):
        before, after = slice(first, start), slice(start, None)
        if rounds.per_step(size_ms, after) > WORSE * rounds.per_step(size_ms, before):
            found.append(slice(start + int(_hits(rounds[after], size_ms[after]).argmax()), len(rounds)))
    return found


def stall_ceiling(rounds: Rounds, size_ms: Array, most: int = MIN_ROUNDS - 1) -> Array:
    """`size_ms`, with up to `most` rounds that dwarf all the others cut down to the next largest."""
    ordered = np.sort(size_ms / rounds.steps)[::-1]
    for count in range(min(most, len(rounds) - MIN_ROUNDS), 0, -1):
        if ordered[count - 1] > STALL * ordered[count]:
            return np.minimum(size_ms, ordered[count] * rounds.steps)  # type: ignore[no-any-return]
    return size_ms


def _hits(rounds: Rounds, size_ms: Array) -> Array:
    """Whether the fault takes at least half of its mean in a round."""
    return size_ms > rounds.per_step(size_ms) / 2 * rounds.steps


def _is_absent(rounds: Rounds, size_ms: Array, part: slice, peak_ms: Array) -> bool:
    least_ms = min(ABSENT * rounds.quickest_step_ms, OF_ITS_PEAK * float(peak_ms))
    return bool(rounds.per_step(size_ms, part) < least_ms)
