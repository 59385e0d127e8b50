"""Works out in which rounds a fault shows."""

import numpy as np

from ...analyse.rounds import MIN_ROUNDS, Rounds
from ...records.steps import Array

# A fault is absent where it costs less than this share of the time, and of what it costs when it is there.
ABSENT, OF_ITS_PEAK = 0.05, 1 / 3
# A fault that comes and goes has pauses. It is absent only where it pauses this many times as long as ever.
LONGER_THAN_PAUSES = 3.0


def span_of(rounds: Rounds, lost_ms: Array) -> slice:
    """The rounds from the fault's beginning to its end."""
    shares = [rounds.share(lost_ms, part) for part in rounds.stretches]
    shown = [
        part
        for part, share in zip(rounds.stretches, shares, strict=True)
        if not _is_absent(share, max(shares))
    ]
    if not len(hits := hit_rounds(rounds, lost_ms, slice(shown[0].start, shown[-1].stop))):
        return slice(0, len(rounds))
    start, stop = int(hits[0]), int(hits[-1]) + 1
    inside = rounds.share(lost_ms, slice(start, stop))
    pause = LONGER_THAN_PAUSES * np.diff(rounds.first_step[hits]).max(initial=0)

    def is_without(part: slice) -> bool:
        outside = rounds[part]
        is_long = len(outside) >= MIN_ROUNDS and outside.total_steps > pause
        return bool(is_long and _is_absent(rounds.share(lost_ms, part), inside))

    return slice(
        start if is_without(slice(start)) else 0, stop if is_without(slice(stop, None)) else len(rounds)
    )


def hit_rounds(rounds: Rounds, lost_ms: Array, part: slice) -> Array:
    """The rounds of `part` in which the fault costs at least half of its mean there."""
    is_hit = lost_ms[part] > rounds.per_step(lost_ms, part) / 2 * rounds.steps[part]
    return np.flatnonzero(is_hit) + part.start  # type: ignore[no-any-return]


def has_returned(rounds: Rounds, lost_ms: Array, start: int) -> bool:
    """Whether the fault was absent just before the round `start`."""
    before = slice(
        max(part.start for part in rounds.stretches if part.start + MIN_ROUNDS <= max(start, MIN_ROUNDS)),
        start,
    )
    return _is_absent(rounds.share(lost_ms, before), rounds.share(lost_ms, slice(start, None)))


def _is_absent(share: float, peak: float) -> bool:
    return share < min(ABSENT, OF_ITS_PEAK * peak)
