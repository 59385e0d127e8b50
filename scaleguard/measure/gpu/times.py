"""Puts a GPU's marks on the host's clock, and works out whose fault it is when the device stands idle.

The device's lag is how long after the host it reaches a mark. While there is a lag, the device has work and
hides whatever the host does. Where the lag is gone, the device runs at the host's pace.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ...records.phases import CALLBACKS, DATA, OTHER, TO_DEVICE
from ..core.tape import Entry, TapePart, phase_of
from .clock import Mark

# The two clocks drift apart by less than this share.
MAX_DRIFT = 1e-4
# The device has caught up when its lag is under a launch's latency, plus this share of the entry's time.
LAUNCH_LATENCY_S, NEGLIGIBLE_LAG = 0.0002, 0.05
HOST_PHASES = (DATA, TO_DEVICE, CALLBACKS, OTHER)


@dataclass(slots=True)
class Stretch:
    """One entry of the tape, on both clocks."""

    entry: Entry
    start_s: float  # when the device began it, on the host's clock
    end_s: float
    host_s: float  # how long the host was in it
    lag_s: float  # as the host began it
    starved_s: float = 0.0  # how much of the device's time in it went at the host's pace
    synced_s: float = 0.0  # how long the host waited in it for the device
    blamed: int | None = None  # an earlier slot that drained the device's queue, and so caused `starved_s`


class DeviceTimes:
    def __init__(self, reached: deque[Mark]) -> None:
        self._reached = reached
        self._offset_s = math.inf  # the device's clock less the host's
        self._marks: deque[tuple[float, float]] = (
            deque()
        )  # when the host made each, and the device reached it
        self._hidden_s: dict[int, float] = {}  # by slot: the host's time that has lately been hidden

    def covers(self, part: TapePart) -> bool:
        """Whether the device has come to the end of `part`."""
        while self._reached:
            mark = self._reached.popleft()
            host_s, device_s = self._marks[-1] if self._marks else (mark.host_s, -math.inf)
            # No mark is reached before it is made, or while it is still seen waiting. That bounds the offset.
            drifted_s = self._offset_s + MAX_DRIFT * (mark.host_s - host_s)
            self._offset_s = min(drifted_s, mark.device_s - mark.unreached_at_s)
            self._marks.append((mark.host_s, max(mark.device_s - self._offset_s, device_s)))
        return bool(self._marks) and self._marks[-1][0] >= part.times[-1]

    def stretches(self, part: TapePart) -> Iterator[Stretch]:
        times, reached = part.times, [self._reached_at(moment) for moment in part.times]
        for at, entry in enumerate(part.entries):
            stretch = Stretch(
                entry, reached[at], reached[at + 1], times[at + 1] - times[at], reached[at] - times[at]
            )
            self._account(stretch, reached[at + 1] - times[at + 1])
            yield stretch

    def _reached_at(self, moment: float) -> float:
        """The time at which the device finished the work that the host had launched by `moment`.

        Between two marks only the last entry launches work, so until then the device only drains its queue.
        """
        marks = self._marks
        while len(marks) > 1 and marks[1][0] <= moment:
            marks.popleft()
        return min(max(marks[0][1], moment), marks[1][1]) if len(marks) > 1 else max(marks[0][1], moment)

    def _account(self, stretch: Stretch, lag_after_s: float) -> None:
        device_s, hidden = stretch.end_s - stretch.start_s, self._hidden_s
        slot = (
            stretch.entry
            if isinstance(stretch.entry, int) and phase_of(stretch.entry) in HOST_PHASES
            else None
        )
        slack_s = LAUNCH_LATENCY_S + NEGLIGIBLE_LAG * stretch.host_s
        if lag_after_s > (slack_s if slot is None else LAUNCH_LATENCY_S):
            if slot is not None and stretch.host_s > device_s:
                hidden[slot] = hidden.get(slot, 0.0) + stretch.host_s - device_s
            elif device_s - stretch.host_s > sum(hidden.values()) / 2:
                hidden.clear()
            return
        stretch.starved_s = max(device_s - max(lag_after_s, 0.0), 0.0)
        if stretch.lag_s > slack_s and device_s < slack_s:
            # The host went on just as the device finished, which only a synchronisation brings about.
            stretch.synced_s = stretch.lag_s
            hidden.clear()
        elif slot is not None and hidden:
            worst = max(hidden, key=hidden.__getitem__)
            if hidden[worst] > max(stretch.host_s, stretch.starved_s):
                stretch.blamed = worst
                hidden[worst] -= stretch.starved_s
        elif slot is None:
            hidden.clear()
