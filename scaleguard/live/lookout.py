"""Samples the program's stack while no training step runs, to time its start-up and to detect hangs.

A process has one lookout. It begins when a callback or handler is made, and wraps nothing. In a single
process it ends when the trainer returns. With several ranks it stays for as long as their process group does.
"""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..background import Worker
from ..measure.facts.program import process_lineage
from ..measure.hangs.position import Position, position_of
from ..measure.hangs.timeouts import shortest_timeout_s
from ..measure.stacks.frames import frames_of
from ..measure.stacks.startup import Startup, runs_a_script
from ..records.packet import Status
from ..records.report import HANG
from . import pace
from .faults import Faults
from .meeting import find_meeting, formed_meeting
from .options import Options

if TYPE_CHECKING:
    from ..measure.hangs.watcher import Watcher
    from .outside import OutsideHangs

SHORTEST_PAUSE_S, LONGEST_PAUSE_S, AGE_PER_PAUSE = 0.05, 2.0, 50
# Within one `hang_timeout`, each rank writes its status to the store this many times.
TURNS = 5


class Lookout:
    def __init__(self) -> None:
        self.stays = False  # `scaleguard run` keeps it for the life of the process.
        self._reset()

    def _reset(self) -> None:
        self.training: Status | None = None  # the training thread's status, while a run is being measured
        self._options = Options()
        self._guards: weakref.WeakSet[Any] = weakref.WeakSet()
        self._worker: Worker | None = None
        self._starting = threading.RLock()
        self._thread = 0
        self._startup: Startup | None = None
        self._watcher: Watcher | None = None
        self._hangs: OutsideHangs | None = None
        self.has_trained = self._has_begun = self._has_failed = self._is_released = False
        self._since = self._turned_at = 0.0
        self._rendezvous_s = 0.0  # the timeout of the rendezvous that the program is in

    @property
    def is_explaining(self) -> bool:
        """Whether a rank that has not begun to train is reporting the hang, so that this one need not."""
        return self._hangs is not None and self._hangs.has_speaker

    def watch(self, options: Options, guard: object = None, is_new: bool = False) -> None:
        """Look at the calling thread from now on, for as long as `guard` lives or until `release`."""
        if self.training is not None:
            return
        self._options, self._thread = options, threading.get_ident()
        self._is_released = self._has_failed = False
        self._guards.update([] if guard is None else [guard])
        in_script = runs_a_script(frames_of(self._thread))
        if self._worker is None or (is_new and not in_script):
            self._startup = Startup(from_process_start=in_script and not self._has_begun)
            self._since, self._has_begun = time.monotonic(), True
        with self._starting:
            if self._worker is None:
                self._worker = worker = Worker("lookout", self._break_down)
                worker.repeat(lambda: self._look(worker))

    def run_begins(self, warming_up: Callable[[], bool]) -> Startup:
        startup = self._startup = self._startup or Startup(from_process_start=False)
        startup.run_begins(warming_up)
        self.training, self.has_trained = Status(), True
        return startup

    def run_ends(self) -> None:
        self._startup, self._watcher, self._since = (
            Startup(from_process_start=False),
            None,
            time.monotonic(),
        )
        self.training = None

    def release(self, at_once: bool = True, failed: bool = False) -> None:
        """The trainer is done. Without `at_once` it still has some of the user's code to run."""
        if self.training is None:
            self._is_released, self._has_failed = True, self._has_failed or failed
            if at_once and (worker := self._worker) and not self._is_needed():
                self._stop(worker)
                worker.close(time.monotonic() + 1)

    def leave_in_child(self) -> None:
        """Reset after a fork, which copies no threads. A child that will be a rank starts its own lookout."""
        options, guards, was_watching = self._options, list(self._guards), self._worker is not None
        self._reset()
        # A rank's own children, such as loader workers, still have the frames that started the rank.
        functions = [frame.f_code.co_name for frame in frames_of(threading.get_ident())]
        if was_watching and "start_processes" in itertools.takewhile(
            lambda name: name != "_bootstrap", functions
        ):
            self._guards.update(guards)
            self.watch(options)

    def _is_needed(self) -> bool:
        if self.stays or self.training is not None or (self._guards and not self._is_released):
            return True
        meeting = formed_meeting()
        return not self._has_failed and meeting is not None and meeting.world_size > 1

    def _stop(self, worker: Worker) -> None:
        if self._worker is worker:
            self._worker = self._startup = self._watcher = None
        worker.submit(self._leave_meeting)
        worker.stop()

    def _break_down(self, error: BaseException) -> None:
        Faults().warn("stopped watching for hangs outside training", error)
        if self._worker:
            self._worker.stop()

    def _look(self, worker: Worker) -> float:
        now = time.monotonic()
        timeout_s = pace.patience_s(self._options.hang_timeout, self._rendezvous_s or shortest_timeout_s())
        period_s, startup, status = max(timeout_s / TURNS, 0.1), self._startup, self.training
        is_sampling = startup is not None and not startup.is_over
        is_idle = status is not None and status.idle_s >= timeout_s / 2
        if status is not None and not (is_sampling or is_idle or self._hangs):
            return min(LONGEST_PAUSE_S, period_s)
        is_early = HANG in self._options.ignore or now - self._since < period_s
        watches = not is_early and (status is None or is_idle)
        position, seen = self._read_stack(startup if is_sampling else None, watches and status is None, now)
        self._rendezvous_s = position.timeout_s
        if not (position.in_trainer or self._is_needed()):
            self._stop(worker)
        elif watches and (known := seen or status):
            self._watch_for_hang(position, known, seen is None, period_s, now)
        else:
            self._leave_meeting()
        return min(max((now - self._since) / AGE_PER_PAUSE, SHORTEST_PAUSE_S), LONGEST_PAUSE_S, period_s / 2)

    def _read_stack(
        self, startup: Startup | None, for_status: bool, now: float
    ) -> tuple[Position, Status | None]:
        if for_status and (self._watcher is None or self._watcher.timeout_s != self._options.hang_timeout):
            from ..measure.hangs.watcher import Watcher

            self._watcher = Watcher(self._thread, self._options.hang_timeout, now)
        watcher, frames = self._watcher if for_status else None, frames_of(self._thread)
        position = position_of(frames)
        if startup:
            startup.sample(frames, position, now)
        return position, watcher.outside(frames, position, self.has_trained, now) if watcher else None

    def _watch_for_hang(
        self, position: Position, status: Status, training: bool, period_s: float, now: float
    ) -> None:
        if training and status.collective:  # The first step's longer limit is for its own work.
            status = replace(status, limit_s=self._options.hang_timeout)
        meeting = find_meeting(position)
        if self._hangs:
            self._hangs.notice_progress(now - status.idle_s)
            if self._hangs.meeting != meeting:
                self._leave_meeting()
        if now < self._turned_at + period_s:
            return
        self._turned_at = now
        if self._hangs is None and (meeting.world_size > 1 or (status.is_stuck and not status.may_be_done)):
            from .outside import OutsideHangs

            lineage = process_lineage(not self.has_trained, self._thread)
            self._hangs = OutsideHangs(meeting, self._options, period_s, lineage)
        if self._hangs:
            self._hangs.take_turn(status, training, now)

    def _leave_meeting(self) -> None:
        hangs, self._hangs = self._hangs, None
        if hangs:
            hangs.close()


LOOKOUT = Lookout()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOOKOUT.leave_in_child)
