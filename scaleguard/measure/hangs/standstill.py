"""Says for how long a thread has stood still outside training, where no event tells of its progress."""

import contextlib
import math
import sys
from dataclasses import replace
from types import FrameType

from ...records.packet import Status
from ..stacks.frames import own_place, shown, stack_of
from .position import Position
from .progress import COMPILING_STRETCH, was_stopped
from .timeouts import shortest_timeout_s, timeout_of_wait, unfinished_collective
from .work import Work
from .yields import loop_counts

# A process that computes gets this many times as long.
BUSY_STRETCH = 4.0
MAX_PLACES = 256


class Standstill:
    def __init__(self, thread: int, timeout_s: float, now: float) -> None:
        self.thread, self.timeout_s = thread, timeout_s
        self._moved = self._looked = now
        self._places: set[object] = set()  # those seen since the counts last changed
        self._counts: tuple[int, ...] | None = None
        self._collectives = 0
        self._work: Work | None = None  # since early in the standstill

    def status(self, frames: list[FrameType], position: Position, has_trained: bool, now: float) -> Status:
        """A place that the thread has not been seen in is progress, so a loop that polls soon shows none."""
        place = stack_of(frames), position.stage, position.collective
        moved = place not in self._places or was_stopped(now - self._looked, self.timeout_s)
        if (collectives := _collectives_begun()) != self._collectives:
            self._collectives, moved = collectives, True
        if now - self._moved >= self.timeout_s / 4:
            before, self._counts = self._counts, loop_counts(frames)
            moved |= before is not None and before != self._counts
            self._work = self._work or Work()
        if moved:
            self._places = (self._places if len(self._places) < MAX_PLACES else set()) | {place}
            self._moved, self._counts, self._work = now, None, None
        self._looked, idle_s = now, now - self._moved
        is_long = idle_s >= min(self.timeout_s, min(shortest_timeout_s(), position.timeout_s or math.inf) / 2)
        unfinished = unfinished_collective(self.thread) if is_long else None
        if unfinished and not position.is_waiting and not (position.compiling or position.in_debugger):
            # The host has run past the collective, and spins as it waits for the result, as in `.item()`.
            position = replace(position, collective=unfinished.name)
        limit_s = self._limit_s(position, has_trained) if idle_s >= self.timeout_s else self.timeout_s
        return Status(
            stage=position.stage
            or ("the code after training" if has_trained else "the code before training"),
            collective=position.collective,
            enqueued=collectives,
            may_be_done=not (position.in_trainer or position.is_waiting),
            idle_s=idle_s,
            limit_s=limit_s,
            timeout_s=position.timeout_s
            or timeout_of_wait(unfinished, frames, is_long and bool(position.collective)),
            stack=shown(frames) if is_long else (),
            place=own_place(frames) if is_long else None,
        )

    def _limit_s(self, position: Position, has_trained: bool) -> float:
        if position.in_debugger:
            return math.inf
        if position.compiling:
            return COMPILING_STRETCH * self.timeout_s
        computes, moves_files = (
            self._work.since() if self._work and not position.is_waiting else (False, False)
        )
        if moves_files or not computes:
            return math.inf if moves_files else self.timeout_s
        return math.inf if has_trained and not position.in_trainer else BUSY_STRETCH * self.timeout_s


def _collectives_begun() -> int:
    distributed = sys.modules.get("torch.distributed")
    with contextlib.suppress(Exception):  # There is no process group, or its backend keeps no count.
        return int(distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return 0
