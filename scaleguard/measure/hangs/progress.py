"""Watches the training thread from outside: where it is, and for how long it has not moved."""

from collections.abc import Callable

from ...jobs_errors import is_kernel_fault
from ...records.packet import Status
from ...records.phases import BEFORE_FORWARD, FORWARD, OTHER, PHASES, VALIDATION
from ...records.steps import Flag
from ..core.recorder import Recorder
from ..core.tape import UNMARKED_VALIDATION, Call, phase_of
from ..gpu.clock import DeviceClock, Mark
from ..stacks.frames import frames_of, is_compiling, own_place, shown
from .timeouts import shortest_timeout_s, timeout_of_wait, unfinished_collective
from .work import Work
from .yields import is_loading, loop_counts

# A stall is unusual once it is this many times longer than any normal one in the same place.
STRETCH = 2.0
# The first step starts workers, tunes kernels and opens connections.
FIRST_STEP_STRETCH = 2.0
COMPILING_STRETCH = 10.0
# A program that uses its model after training shows no end of that, so it stays in these.
_AFTER_A_STEP = (OTHER, FORWARD, VALIDATION, UNMARKED_VALIDATION)
_TRAINED = Flag.BACKWARD | Flag.UPDATED


def was_stopped(unwatched_s: float, timeout_s: float) -> bool:
    """If the watching thread could not run either, the whole process was stopped, and only now goes on."""
    return unwatched_s > max(timeout_s, 5.0)


def _where_it_stands(device: DeviceClock) -> tuple[Mark | None, bool]:
    """The first mark that the device has not reached, or else whether it has work left."""
    try:
        unreached = device.first_unreached()
        return unreached, unreached is None and device.is_busy()
    except RuntimeError as error:
        if not is_kernel_fault(error):
            raise
        return None, False  # The training thread gets the same error from its next call.


class Progress:
    def __init__(
        self, recorder: Recorder, timeout_s: float, started: Callable[[], int | None], now: float
    ) -> None:
        self._recorder, self._timeout_s, self._started = recorder, timeout_s, started
        self._thread = recorder.thread or 0
        self._seen = recorder.progress
        self._moved = self._looked = now
        self._place = (0, False)
        self._yielded: tuple[int, ...] | None = None
        self._work: Work | None = None
        self._normal_s: dict[tuple[int, bool], float] = {}
        self._unusual_s: dict[tuple[int, bool], float] = {}

    def status(self, now: float) -> Status:
        recorder = self._recorder
        progress, entry = recorder.progress, recorder.current
        stopped = was_stopped(now - self._looked, self._timeout_s)
        if progress != self._seen or stopped or recorder.thread is None or self._loader_yields(now):
            self._learn(self._looked - self._moved)
            self._seen, self._moved, self._yielded, self._work = progress, now, None, None
        self._looked, self._place = now, (phase_of(entry), isinstance(entry, Call))
        idle_s, limit_s = now - self._moved, self._limit_s()
        frames = []
        step, unreached, busy = recorder.steps + recorder.between_batches, None, False
        unfinished = None
        if idle_s >= limit_s or (idle_s and idle_s >= shortest_timeout_s() / 2):
            unfinished = unfinished_collective(self._thread)
            # On a GPU, autograd's own thread runs backward, and compiles it.
            in_backward = recorder.backward_thread if recorder.backward_depth else None
            frames = frames_of(in_backward, self._thread)
            if is_compiling(frames):
                limit_s = max(limit_s, self._timeout_s * COMPILING_STRETCH)
            # A host runs on past a collective, so the rank stands wherever its device does.
            elif recorder.device:
                unreached, busy = _where_it_stands(recorder.device)
                entry, step = (unreached.entry, unreached.step) if unreached else (entry, step)
        call = entry if isinstance(entry, Call) and (entry.blocked or not unreached) else None
        # A loop may also be left after a fetch. A loader that stands still is stuck, wherever it is.
        after_a_step = entry == BEFORE_FORWARD or (entry in _AFTER_A_STEP and recorder.flags & _TRAINED)
        may_be_done = bool(recorder.open_ended and after_a_step and not is_loading(frames))
        collective, device_stuck = (
            call.name if call else None,
            (unreached is not None or busy) and call is None,
        )
        if may_be_done and (unfinished or unreached):  # The host may wait for its device, as in `.item()`.
            may_be_done, collective = False, unfinished.name if unfinished else None
        if may_be_done and self._work is None and idle_s >= self._timeout_s / 4:
            self._work = Work()
        return Status(
            step=step,
            epoch=max(recorder.epochs - 1, 0) + recorder.out_of_batches,
            phase=PHASES[phase_of(entry)],
            collective=collective,
            group=call.group if call else 0,
            enqueued=(call.sequence if call else None) if recorder.device else self._started(),
            runs_ahead=recorder.device is not None,
            device_stuck=device_stuck and collective is None,
            may_be_done=may_be_done,
            is_working=bool(may_be_done and frames and self._work and any(self._work.since())),
            idle_s=idle_s,
            limit_s=limit_s,
            timeout_s=timeout_of_wait(unfinished, frames, bool(frames and (call or unreached))),
            stack=shown(frames),
            place=own_place(frames),
        )

    def _loader_yields(self, now: float) -> bool:
        """Whether a loader that takes long has come to another sample, or to another batch that is
        skipped."""
        if now - self._moved < self._timeout_s / 4:
            return False
        before, self._yielded = self._yielded, loop_counts(frames_of(self._thread))
        return before is not None and before != self._yielded

    def _limit_s(self) -> float:
        first = FIRST_STEP_STRETCH if self._recorder.steps <= 1 else 1
        return max(self._timeout_s * first, STRETCH * self._normal_s.get(self._place, 0))

    def _learn(self, idle_s: float) -> None:
        """A stall within the limit is normal. One past it is so only when it has come twice."""
        place = self._place
        if idle_s >= max(self._timeout_s, STRETCH * self._normal_s.get(place, 0)):
            idle_s, self._unusual_s[place] = min(idle_s, self._unusual_s.get(place, 0)), idle_s
        self._normal_s[place] = max(self._normal_s.get(place, 0), idle_s)
