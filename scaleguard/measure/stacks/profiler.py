"""Keeps a rank's stack samples by period, and makes its `Profile` of them. None of it is on the training
thread."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from ...records.packet import Status
from ...records.phases import BEFORE_FORWARD, CHECKPOINT, OTHER, TO_DEVICE
from ...records.stacks import RIVALS, WORKERS
from ...records.steps import Flag
from ..core.recorder import Recorder
from ..core.tape import phase_of
from ..step.saves import Saves
from .calm import Calm
from .frames import Line, as_record, frames_of, stack_of
from .rivals import RIVAL_THREADS
from .stack_sampler import INTERRUPTED, MS, SHORTEST_PAUSE_S, Seen, StackSampler, Table, add_to
from .worker_stacks import WORKER_STACKS, WorkerReport

LOADING = ("data", "validation")
MAX_PERIODS, MAX_STACKS_A_PERIOD = 6, 32
# Profiles go to rank 0 after pauses that grow with the run's age, and that are longer in a large job.
SHORTEST_SEND_S, LONGEST_SEND_S, AGE_PER_SEND = 0.2, 4.0, 4
LARGE_JOB, LARGE_JOB_SEND_S = 64, 30.0
SLOWER, RENEWED_AGE_S, RENEWED_AFTER_S = 0.8, 3.0, 30.0


@dataclass
class _Period:
    first_step: int
    steps: int
    table: Table


class Profiler:
    def __init__(
        self,
        recorder: Recorder,
        saves: Saves,
        warmup_steps: int,
        world_size: int,
        data: int,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """This runs on the training thread. `data` is the id of the training data set."""
        self.sampler = StackSampler(threading.get_ident(), threading.get_native_id(), 0.0)
        self.calm = Calm(recorder, wake)
        self._saves, self._workers_moved_at = saves, 0.0
        self._recorder, self._warmup_steps, self._data = recorder, warmup_steps, data
        self._longest_send_s = LARGE_JOB_SEND_S if world_size > LARGE_JOB else LONGEST_SEND_S
        self._periods: list[_Period] = []
        self._finished: Table = {}  # the samples of finished steps that are in no period yet
        self._open_step, self._keeping = 0, threading.RLock()
        self._is_unsent = False  # whether a period has been closed since the last profile
        self._from_workers: dict[bool, Table] = {}  # by whether they are known to load the training data
        self._stuck: dict[int, tuple[float, WorkerReport]] = {}  # by process, with the time of the report
        self._steps_per_s = self._period_began = 0.0  # of the latest period, and of the open one
        self._first_step, self._due = warmup_steps + 1, 0.0

    def sample(self) -> float:
        """Takes a sample once warm-up is over, and returns the pause until the next one."""
        if self._recorder.steps <= self._warmup_steps:
            return 4 * SHORTEST_PAUSE_S
        self.sampler.born = self.sampler.born or time.monotonic()
        self._keep_finished_steps()
        self.sampler.is_calm = self.calm.holds(time.perf_counter())
        # Ticks are far apart while the run is calm, and a slowdown is compared with whole periods before it.
        if self.sampler.is_calm and (now := time.monotonic()) >= self._due:
            self.hear_workers(now)
            with self._keeping:
                self._close_period(now)
        return self.sampler.sample(self._look)

    def hear_workers(self, now: float) -> None:
        with self._keeping:
            stuck = {process: one for process, one in self._stuck.items() if now - one[0] < 10}
            for report in WORKER_STACKS.reports():
                self._workers_moved_at = now if report.has_moved else self._workers_moved_at
                stuck.pop(report.process, None)
                if report.stuck_stack:
                    stuck[report.process] = now, report
                if self.sampler.born:
                    table = self._from_workers.setdefault(report.data == self._data, {})
                    add_to(table, {(WORKERS, stack): numbers for stack, numbers in report.stacks})
            self._stuck = stuck

    def with_the_workers(self, status: Status, now: float) -> Status:
        """`status`, corrected so that a rank that waits for its loader is stuck only if its workers are."""
        if status.phase not in LOADING or status.collective:
            return status
        if (idle_s := min(status.idle_s, now - self._workers_moved_at)) < status.limit_s:
            return replace(status, idle_s=idle_s, stack=(), place=None)
        stuck = next((report for _, report in self._stuck.values()), None)
        return (
            replace(status, worker_stack=stuck.stuck_stack, worker_place=stuck.stuck_at) if stuck else status
        )

    def profile(self, now: float, last: bool, failed: bool = False) -> bytes | None:
        """The encoded profile, when it is time to send one."""
        with self._keeping:
            if last or now >= self._due:
                self._close_period(now, also_the_open_step=last and not failed)
            is_new, self._is_unsent = self._is_unsent, False
            return self._encoded() if is_new else None

    def _close_period(self, now: float, also_the_open_step: bool = False) -> None:
        born, step = self.sampler.born, self._recorder.steps + also_the_open_step
        if not born or step <= self._first_step:
            return
        self._due = now + min(max((now - born) / AGE_PER_SEND, SHORTEST_SEND_S), self._longest_send_s)
        self._notice_a_change((step - self._first_step) / (now - (self._period_began or born) or 1), now)
        self._keep_finished_steps(also_the_open_step)
        self.sampler.asked.clear()
        table = self._finished | (self._from_workers.get(True) or self._from_workers.get(False, {}))
        self._periods.append(_Period(self._first_step, step - self._first_step, _largest(table)))
        self._first_step, self._finished, self._from_workers, self._is_unsent = step, {}, {}, True
        if len(self._periods) > MAX_PERIODS:
            self._merge_two(step)

    def _keep_finished_steps(self, also_the_open_one: bool = False) -> None:
        """The open step's samples are held back, or a hang would be charged to the steps before it."""
        with self._keeping:
            if self._recorder.steps != self._open_step or also_the_open_one:
                table, self.sampler.table, self._open_step = self.sampler.table, {}, self._recorder.steps
                add_to(self._finished, dict(table))

    def _notice_a_change(self, steps_per_s: float, now: float) -> None:
        """Samples as often as early in a run again once steps slow down, to find the slow function soon."""
        before, self._steps_per_s, self._period_began = self._steps_per_s, steps_per_s, now
        if steps_per_s < SLOWER * before and now - self.sampler.born > RENEWED_AFTER_S:
            self.sampler.born = now - RENEWED_AGE_S

    def _look(self, ago_s: float) -> Seen:
        recorder = self._recorder
        entry = recorder.current
        # Time in a collective is measured separately, so it is not sampled.
        then, now = (self._phase(e) if type(e) is int else None for e in (recorder.entry_at(ago_s), entry))
        is_held = ago_s >= sys.getswitchinterval() and recorder.thread is not None
        if is_held and (rival := RIVAL_THREADS.holder(recorder.thread, recorder.backward_thread)):
            return (RIVALS, RIVALS), rival
        if now is None or recorder.thread is None:
            return (then, None), ()
        # On a GPU, autograd's own thread runs backward.
        in_backward = recorder.backward_thread if recorder.backward_depth else None
        stack = stack_of(frames_of(in_backward, recorder.thread))
        # This thread may have lost the GIL meanwhile, and the stack would then be another phase's.
        if recorder.current != entry:
            return (then, None), ()
        return (then, CHECKPOINT if now == OTHER and self._saves.is_saving(stack) else now), stack

    def _phase(self, slot: int) -> int:
        """The phase of `slot`.

        Time before the model's call goes to the same phase as in the previous step.
        """
        is_transfer = slot == BEFORE_FORWARD and not self._recorder.last_flags & Flag.NO_FORWARD
        return TO_DEVICE if is_transfer else phase_of(slot)

    def _merge_two(self, step: int) -> None:
        """Join the neighbours that are shortest for their age."""
        periods = self._periods
        at = min(
            range(len(periods) - 1),
            key=lambda at: (
                (periods[at].steps + periods[at + 1].steps)
                / (step - periods[at + 1].first_step - periods[at + 1].steps + periods[-1].steps)
            ),
        )
        earlier, later = periods[at], periods.pop(at + 1)
        add_to(earlier.table, later.table)
        earlier.steps, earlier.table = earlier.steps + later.steps, _largest(earlier.table)

    def _encoded(self) -> bytes:
        """This is a `Profile`, written from plain values because that is several times quicker."""
        lines: dict[Line, int] = {}
        periods = [
            (
                period.first_step,
                period.steps,
                [
                    (
                        phase,
                        [lines.setdefault(line, len(lines)) for line in stack],
                        round(ms, 1),
                        *map(int, counts),
                    )
                    for (phase, stack), (ms, *counts) in period.table.items()
                ],
            )
            for period in self._periods
        ]
        return msgspec.msgpack.encode({"periods": periods, "frames": list(map(as_record, lines))})


def _largest(table: Table) -> Table:
    """The stacks with the most time. One seen holding the GIL counts double, as it gets missed time too."""
    ordered = sorted(table.items(), key=lambda item: -item[1][MS] * (1 + bool(item[1][INTERRUPTED])))
    return dict(ordered[:MAX_STACKS_A_PERIOD])
