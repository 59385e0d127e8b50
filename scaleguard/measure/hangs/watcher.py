"""Watches a program's thread from another one: where it is, and for how long it has made no progress."""

import math
from types import FrameType
from typing import TYPE_CHECKING, Any

from ...records.packet import SOME_COLLECTIVE, Status
from ...records.phases import BEFORE_FORWARD, FORWARD, OTHER, PHASES, VALIDATION
from ...records.steps import Flag
from ..core.tape import UNMARKED_VALIDATION, Call, phase_of
from ..stacks.frames import frames_of, own_place, shown, stack_of
from .position import Position, position_of
from .timeouts import (
    Unfinished,
    collectives_begun,
    has_flight_recorder,
    shortest_timeout_s,
    timeout_of_wait,
    unfinished_collective,
)
from .work import Work
from .yields import is_loading, loop_counts

if TYPE_CHECKING:
    from ..core.recorder import Recorder
    from .step_loop import StepLoop

# A stall is unusual once it is this many times longer than any normal one in the same place.
STRETCH = 2.0
# The first step starts workers, tunes kernels and opens connections.
FIRST_STEP_STRETCH = 2.0
COMPILING_STRETCH = 10.0
# Outside training, a process that computes gets this many times as long.
BUSY_STRETCH = 4.0
MAX_PLACES = 256
# A program that uses its model after training does not signal the end of training, and stays in these phases.
_AFTER_A_STEP = (OTHER, FORWARD, VALIDATION, UNMARKED_VALIDATION)
_TRAINED = Flag.BACKWARD | Flag.UPDATED


class Watcher:
    """Tracks a thread's progress, which is any state that has not been seen before.

    In training the state comes from the recorder. Outside training it comes from the stack, so a loop that
    only polls soon stops counting as progress.
    """

    def __init__(self, thread: int, timeout_s: float, now: float) -> None:
        self.thread, self.timeout_s = thread, timeout_s
        self._moved = self._looked = now
        self._signs: set[object] = set()
        self._counts: tuple[int, ...] | None = None  # of the libraries' loops
        self._work: Work | None = None  # measures CPU use and file I/O from early in the stall
        self._place = (0, False)  # the phase, and whether in a collective
        self._normal_s: dict[tuple[int, bool], float] = {}
        self._unusual_s: dict[tuple[int, bool], float] = {}

    def in_training(self, recorder: "Recorder", now: float, step_loop: "StepLoop | None" = None) -> Status:
        entry, is_estimated = recorder.current, bool(recorder.flags & Flag.ESTIMATED)
        sign = recorder.progress, is_estimated and collectives_begun(), recorder.thread is None and now
        idle_s = self._idle_s(sign, now)
        self._place = phase_of(entry), isinstance(entry, Call)
        first = FIRST_STEP_STRETCH if recorder.steps <= 1 else 1
        limit_s = max(self.timeout_s * first, STRETCH * self._normal_s.get(self._place, 0))
        step = recorder.steps + recorder.between_batches
        frames, unfinished, unreached, is_busy = [], None, None, False
        if idle_s >= limit_s or (idle_s and idle_s >= shortest_timeout_s() / 2):
            unfinished = unfinished_collective(self.thread)
            # On a GPU, autograd's own thread runs backward, and compiles it.
            frames = frames_of(recorder.backward_thread if recorder.backward_depth else None, self.thread)
        position = position_of(frames)
        if position.compiling:
            limit_s = max(limit_s, self.timeout_s * COMPILING_STRETCH)
        elif frames and recorder.device:
            # The host does not block in a collective, so the rank's position is that of its device.
            unreached, is_busy = recorder.device.standing()
            entry, step = (unreached.entry, unreached.step) if unreached else (entry, step)
        call = entry if isinstance(entry, Call) else None
        collective = call.name if call else None if unreached else position.collective
        # A loop may also end just after a fetch. A rank that is idle inside a loader is always stuck.
        after_a_step = entry == BEFORE_FORWARD or (entry in _AFTER_A_STEP and recorder.flags & _TRAINED)
        may_be_done = bool(recorder.open_ended and after_a_step and not is_loading(frames))
        if not collective and not position.compiling and (may_be_done or is_estimated):
            # The recorder shows no waits here. The host may also wait for its device, as in `.item()`.
            is_blocked = is_estimated and not (recorder.device or may_be_done) and _seems_blocked(position)
            collective = unfinished.name if unfinished else SOME_COLLECTIVE if is_blocked else None
        may_be_done &= not (collective or unreached)
        is_working = bool(may_be_done and frames and self._work and any(self._work.since()))
        if may_be_done and frames and step_loop and not (is_working or position.in_debugger):
            may_be_done = not step_loop.holds(frames)
        return self._status(
            frames,
            timeout_of_wait(unfinished, frames, bool(frames and (collective or unreached))),
            step=step,
            epoch=max(recorder.epochs - 1, 0) + recorder.out_of_batches,
            phase=PHASES[phase_of(entry)],
            collective=collective,
            group=call.group if call else 0,
            enqueued=call.sequence if call else None,
            runs_ahead=recorder.device is not None,
            device_stuck=(unreached is not None or is_busy) and collective is None,
            may_be_done=may_be_done,
            is_working=is_working,
            limit_s=limit_s,
        )

    def outside(self, frames: list[FrameType], position: Position, has_trained: bool, now: float) -> Status:
        begun, collective = collectives_begun(), position.collective
        idle_s = self._idle_s((stack_of(frames), position.stage, collective, begun), now)
        is_long = idle_s >= min(self.timeout_s, min(shortest_timeout_s(), position.timeout_s or math.inf) / 2)
        unfinished: Unfinished | None = unfinished_collective(self.thread) if is_long else None
        if unfinished and not (position.is_waiting or position.compiling or position.in_debugger):
            collective = unfinished.name  # The host has run past it, and waits for its result.
        is_waiting = position.is_waiting or collective is not None
        return self._status(
            frames if is_long else [],
            position.timeout_s or timeout_of_wait(unfinished, frames, is_long and bool(collective)),
            stage=position.stage or f"the code {'after' if has_trained else 'before'} training",
            collective=collective,
            enqueued=begun,
            may_be_done=not (position.in_trainer or is_waiting),
            limit_s=self.timeout_s * self._stretch(position, is_waiting, has_trained),
        )

    def _idle_s(self, sign: object, now: float) -> float:
        # If this thread could not run either, the whole process was stopped, and only now goes on.
        has_moved = sign not in self._signs or now - self._looked > max(self.timeout_s, 5.0)
        if not has_moved and now - self._moved >= self.timeout_s / 4:
            # A slow loader may have come to another sample, or to another batch that is skipped.
            before, self._counts = self._counts, loop_counts(frames_of(self.thread))
            has_moved = before is not None and before != self._counts
            self._work = self._work or Work()
        if has_moved:
            self._learn(self._looked - self._moved)
            self._signs = (self._signs if len(self._signs) < MAX_PLACES else set()) | {sign}
            self._moved, self._counts, self._work = now, None, None
        self._looked = now
        return now - self._moved

    def _status(self, frames: list[FrameType], timeout_s: float, **fields: Any) -> Status:
        idle_s = self._looked - self._moved
        return Status(
            idle_s=idle_s, timeout_s=timeout_s, stack=shown(frames), place=own_place(frames), **fields
        )

    def _stretch(self, position: Position, is_waiting: bool, has_trained: bool) -> float:
        if self._looked - self._moved < self.timeout_s:
            return 1
        if position.in_debugger or position.compiling:
            return math.inf if position.in_debugger else COMPILING_STRETCH
        computes, moves_files = self._work.since() if self._work and not is_waiting else (False, False)
        if moves_files or (computes and has_trained and not position.in_trainer):
            return math.inf
        return BUSY_STRETCH if computes else 1

    def _learn(self, idle_s: float) -> None:
        """Update the longest normal pause at this place. A pause past the limit counts only if it recurs."""
        place = self._place
        if idle_s >= max(self.timeout_s, STRETCH * self._normal_s.get(place, 0)):
            idle_s, self._unusual_s[place] = min(idle_s, self._unusual_s.get(place, 0)), idle_s
        self._normal_s[place] = max(self._normal_s.get(place, 0), idle_s)


def _seems_blocked(position: Position) -> bool:
    """Whether the stack suggests a wait for a collective.

    An innermost frame of ScaleGuard's is its wrapper around a wait. Backward and operators may also be
    computing, so they count only where the flight recorder cannot tell.
    """
    module = position.innermost_module
    return module.startswith("scaleguard.") or (
        module.startswith(("torch.autograd", "torch._ops")) and not has_flight_recorder()
    )
