"""Watches the training thread from outside: where it is, and for how long it has not moved."""

import sys
import traceback
from collections.abc import Callable, Iterable

from ..records.packet import Status
from ..records.phases import PHASES
from ..records.wording import printable
from .recorder import Recorder
from .tape import Call, phase_of

# A stall is unusual once it is this many times longer than any normal one in the same place.
STRETCH = 2.0
# The first step starts workers, tunes kernels and opens connections.
FIRST_STEP_STRETCH = 2.0
COMPILING_STRETCH = 10.0
COMPILER = ("torch._inductor", "torch._dynamo.convert_frame", "torch._functorch.aot_autograd", "triton")
MAX_FRAMES = 24


class Progress:
    def __init__(
        self, recorder: Recorder, timeout_s: float, started: Callable[[], int | None], now: float
    ) -> None:
        self._recorder, self._timeout_s, self._started = recorder, timeout_s, started
        self._thread = recorder.thread or 0
        self._seen = recorder.progress
        self._moved = self._looked = now
        self._place = (0, False)
        self._normal_s: dict[tuple[int, bool], float] = {}
        self._unusual_s: dict[tuple[int, bool], float] = {}

    def status(self, now: float) -> Status:
        recorder = self._recorder
        progress, entry = recorder.progress, recorder.current
        # If this thread could not run either, the whole process was stopped, and only now goes on.
        stopped = now - self._looked > max(self._timeout_s, 5.0)
        if progress != self._seen or stopped or recorder.thread is None:
            self._learn(self._looked - self._moved)
            self._seen, self._moved = progress, now
        self._looked, self._place = now, (phase_of(entry), isinstance(entry, Call))
        idle_s, limit_s = now - self._moved, self._limit_s()
        stack: tuple[str, ...] = ()
        step, unreached, busy = recorder.steps + recorder.between_batches, None, False
        if idle_s >= limit_s:
            # On a GPU, autograd's own thread runs backward, and compiles it.
            in_backward = recorder.backward_thread if recorder.backward_depth else None
            stack, compiling = _stack_of(dict.fromkeys(filter(None, [in_backward, self._thread])))
            if compiling:
                limit_s = max(limit_s, self._timeout_s * COMPILING_STRETCH)
            # A host runs on past a collective, so the rank stands wherever its device does.
            elif recorder.device and (unreached := recorder.device.first_unreached()):
                entry, step = unreached.entry, unreached.step
            elif recorder.device:
                busy = recorder.device.is_busy()
        call = entry if isinstance(entry, Call) and (entry.blocked or not unreached) else None
        return Status(
            step=step,
            epoch=max(recorder.epochs - 1, 0) + recorder.out_of_batches,
            phase=PHASES[phase_of(entry)],
            collective=call.name if call else None,
            group=call.group if call else 0,
            enqueued=(call.sequence if call else None) if recorder.device else self._started(),
            runs_ahead=recorder.device is not None,
            device_stuck=(unreached is not None or busy) and call is None,
            idle_s=idle_s,
            limit_s=limit_s,
            stack=stack,
        )

    def _limit_s(self) -> float:
        first = FIRST_STEP_STRETCH if self._recorder.steps <= 1 else 1
        return max(self._timeout_s * first, STRETCH * self._normal_s.get(self._place, 0))

    def _learn(self, idle_s: float) -> None:
        """A stall within the limit is normal. One past it is so only when it has come twice."""
        place = self._place
        if idle_s >= max(self._timeout_s, STRETCH * self._normal_s.get(place, 0)):
            idle_s, self._unusual_s[place] = min(idle_s, self._unusual_s.get(place, 0)), idle_s
        self._normal_s[place] = max(self._normal_s.get(place, 0), idle_s)


def _stack_of(threads: Iterable[int]) -> tuple[tuple[str, ...], bool]:
    """The frames of `threads`, the innermost thread given first, and whether any of them is compiling.

    Our own frames are left out. No variable or source line is read.
    """
    tops = filter(None, map(sys._current_frames().get, threads))
    frames = [
        (str(frame.f_globals.get("__name__")), frame.f_code, line)
        for top in tops
        for frame, line in traceback.walk_stack(top)
    ]
    lines = [
        printable(f"{code.co_filename}:{line} in {code.co_name}")
        for module, code, line in frames
        if not module.startswith("scaleguard.")
    ]
    return tuple(reversed(lines[:MAX_FRAMES])), any(module.startswith(COMPILER) for module, _, _ in frames)
