"""One rank's part in one run: its meter on the training thread, and the worker that ticks beside it."""

import atexit
import dataclasses
import math
import multiprocessing.popen_fork
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import NoReturn

from msgspec.structs import replace

from ..autostart.environment import steps_to_stop_after
from ..autostart.marker import remove_marker
from ..background import Worker, left_until
from ..background.forks import after_the_jobs
from ..exchange.stores import choose_store
from ..measure.core.meter import Meter
from ..measure.core.packets import Packets
from ..measure.core.passive import attribute
from ..measure.core.wrapping import always
from ..measure.facts.job import find_job
from ..measure.facts.program import process_lineage, script_name
from ..measure.hangs.timeouts import shortest_timeout_s
from ..measure.loop import Loop, Setting
from ..measure.stacks.profiler import Profiler
from ..measure.stacks.startup import Startup
from ..measure.stacks.worker_stacks import WORKER_STACKS
from ..present.goodput import goodput_sentence
from ..present.terminal import print_report
from ..present.update import Sink
from ..records.launch import CUDA_ERROR
from ..records.meta import RunMeta
from ..records.packet import Packet
from ..records.report import Report
from ..records.steps import CORE_COLUMNS
from . import pace
from .alerts.webhook import Webhook
from .channel import Channel
from .coordinator import Coordinator
from .endings import how_it_ends
from .faults import Faults
from .hang_exit import exit_process
from .lookout import LOOKOUT
from .options import Options
from .reporter import Reporter
from .sink_outlet import Outlet, SinkOutlet
from .witness import Witness

# As the process ends, a sink that is still blocked gets this long to close.
LAST_CLOSE_S = 0.5
EXIT_PRIORITY = 100

# A process has one set of wrappers, so it runs one session at a time. The key is the process id.
_running: dict[int, "Session"] = {}
_inherited: list[Meter] = []  # the parent's meters, kept alive in a forked child
_has_run = False


def is_running() -> bool:
    return bool(_running)


def has_run() -> bool:
    return _has_run


class Session:
    def __init__(self, options: Options, token: str) -> None:
        self._job, self._options = find_job(), options
        self.faults = Faults(self._job.rank)
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._started, self._began = datetime.now(timezone.utc), time.monotonic()
        self._name = f"{self._started:%Y%m%d-%H%M%S}-{self._started.microsecond // 1000:03d}{token}"
        self._meter: Meter | None = None
        self._worker: Worker | None = None
        self._stacks: Worker | None = None
        self._role: Coordinator | Reporter | None = None
        self._witness: Witness | None = None
        self._sinks: list[Outlet] = []
        self._finalizer: multiprocessing.util.Finalize[None] | None = None
        self._give_way: Callable[[], object] | None = None
        self._ending = ""
        self._startup: Startup | None = None
        self._broken = self._stopped = self._has_ended = False
        self._next_readings = self._began_at = 0.0
        self._ended_at: float | None = None
        self._first_step_at: float | None = None

    @property
    def report(self) -> Report | None:
        return self._role.publisher.report if isinstance(self._role, Coordinator) else None

    @property
    def is_in_this_process(self) -> bool:
        """This is False in a forked child, which inherits the object but none of its threads."""
        return self._process == os.getpid()

    def claim(self) -> bool:
        """Become this process's session. Returns False where another one is running."""
        global _has_run
        _has_run = True
        if (other := _running.get(self._process)) and other._give_way and other._thread == self._thread:
            other._give_way()
        other = _running.setdefault(self._process, self)
        if other._thread != self._thread:
            other.faults.warn("measures one trainer at a time, and leaves out those in other threads")
        return other is self

    def start(
        self,
        describe: Callable[[], Setting],
        watch: Callable[[Loop], None],
        sinks: Callable[[], Sequence[Sink]],
    ) -> None:
        """Start measuring, and start the background workers.

        Call `finish` afterwards, even if this raises.
        """
        job, options = self._job, self._options
        remove_marker()
        # A process that multiprocessing started runs its own finalizers, and no atexit handler.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=EXIT_PRIORITY)
        atexit.register(self._at_exit)
        self._worker = worker = Worker("watch", self._break_down)
        setting = describe()
        for sink in sinks() if job.rank == 0 else ():
            self._sinks.append(SinkOutlet(sink, self.faults))
        if options.webhook and job.rank == 0:
            self._sinks.append(Webhook(options, self.faults))
        lineage = process_lineage(is_first_run=not LOOKOUT.has_trained) if job.rank == 0 else None
        self._began, self._began_at = time.monotonic(), time.time()
        self._meter = meter = Meter(
            job, setting, options.batch_size, options.warmup_steps, self.faults.warn, worker.wake, lineage
        )
        self._give_way = setting.give_way
        watch(Loop(meter))
        meter.start()
        recorder = meter.recorder
        meter.patches.on_undo(LOOKOUT.run_ends)
        self._startup = LOOKOUT.run_begins(lambda: recorder.steps <= options.warmup_steps)
        meter.patches.wrap(multiprocessing.popen_fork.Popen, "_launch", after_the_jobs, always)
        self._packets = Packets(meter, options.warmup_steps, options.hang_timeout, self.faults.warn)
        data = id(attribute(setting.loader, "dataset"))
        self._profiler = profiler = Profiler(
            recorder, meter.saves, options.warmup_steps, job.world_size, data, worker.wake
        )
        self._stacks = stacks = Worker(
            "stacks", lambda error: self.faults.warn("stopped sampling stacks", error)
        )
        for undo in (WORKER_STACKS.remove, stacks.stop, profiler.sampler.stop):
            meter.patches.on_undo(undo)
        WORKER_STACKS.install()
        stacks.repeat(profiler.sample)
        store = choose_store(options.store, options.output_dir) if job.world_size > 1 else None
        self._born = time.monotonic()
        self._patience_s = pace.patience_s(options.hang_timeout, shortest_timeout_s())
        worker.submit(lambda: self._take_role(store))
        worker.repeat(self._tick)

    def stop(self, failed: bool) -> None:
        """Remove every wrapper, and ask the worker to end the run.

        If interrupted, a second call does the rest.
        """
        if self._stopped or not self.is_in_this_process:
            return
        self._ended_at = began = self._ended_at or time.monotonic()
        try:
            self._ending = self._ending or (how_it_ends() if failed else "")
            if self._meter:
                self._meter.stop(failed)
        finally:
            _running.pop(self._process, None)
            if self._meter and self._meter.recorder.device_has_failed:
                failed, self._ending = True, self._ending or CUDA_ERROR
            if self._worker:
                self._worker.submit(lambda: self._end(began, failed))
                self._worker.stop()
        self._stopped = True

    def finish(self, failed: bool) -> None:
        """Stop, and wait a bounded time for the last results. Does nothing a second time."""
        if self._stopped or not self.is_in_this_process:
            return
        self.stop(failed)
        if self._wait(self._ended_at or 0.0):
            atexit.unregister(self._at_exit)
            if self._finalizer:
                self._finalizer.cancel()

    def print_summary(self) -> None:
        publisher = self._role.publisher if isinstance(self._role, Coordinator) else None
        if (
            self._options.summary
            and self.is_in_this_process
            and not self._broken  # The last report would be from the middle of the run.
            and publisher
            and publisher.report
            and publisher.run
        ):
            try:
                from ..present.console import Console
                from ..scaling.forecast import summary_line

                lines = [
                    summary_line(publisher.run),
                    goodput_sentence(publisher.goodput) if publisher.goodput else None,
                ]
                print_report(Console(sys.stderr), publisher.run, publisher.report, list(filter(None, lines)))
            except Exception as error:
                self.faults.warn("could not print its summary", error)

    def _wait(self, began: float) -> bool:
        """Waits a bounded time for the workers and sinks, and returns whether every sink has been closed."""
        deadline = began + pace.END_WAIT_S
        if self._worker and not self._worker.close(deadline + 0.3):
            self.faults.warn("did not finish its report in time; a rule of your own may be blocking")
            if isinstance(self._role, Coordinator):
                self._role.publisher.folder.give_up(0.2)
        if self._stacks:
            self._stacks.close(deadline)
        return self._close_sinks(deadline)

    def _close_sinks(self, deadline: float) -> bool:
        for sink in self._sinks:
            sink.close_soon()
        closed = [sink.wait(deadline) for sink in self._sinks]
        return all(closed)

    def _at_exit(self) -> None:
        """Finishes the run at exit.

        It runs only if the run never ended, a Ctrl-C interrupted its ending, or a sink still blocks.
        """
        if self.is_in_this_process:
            self.finish(failed=True)
            if not self._wait(self._ended_at or 0.0):
                for sink in self._sinks:
                    sink.close_now(LAST_CLOSE_S)

    def _take_role(self, store: object) -> None:
        job, options = self._job, dataclasses.replace(self._options, hang_timeout=self._patience_s)
        channel = Channel(store, job.rank, self.faults) if job.world_size > 1 else None
        if channel and job.rank:
            self._role = Reporter(self._name, job, options, channel, self.faults)
            self._watch_peers(self._role)
            return
        meta = RunMeta(
            world_size=job.world_size,
            name=options.name,
            script=script_name(),
            started=self._started.isoformat(timespec="seconds"),
            began_at=round(self._began_at, 3),
            warmup_steps=options.warmup_steps,
            ignore=options.ignore,
            thresholds=dict(options.thresholds),
            flops_per_step=options.flops_per_step,
            peak_flops=options.peak_flops,
            columns=CORE_COLUMNS + self._packets.columns,
        )
        self._role = Coordinator(self._name, meta, options, channel, self._sinks, self.faults, self._began)
        if channel:
            witness = self._watch_peers(self._role)
            self._role.witnessed = lambda: witness.endings

    def _watch_peers(self, role: Coordinator | Reporter) -> Witness:
        assert self._meter
        recorder = self._meter.recorder
        self._witness = Witness(self._job.rank, lambda: role.folder, lambda: recorder.steps, self.faults)
        return self._witness

    def _tick(self) -> float:
        """Returns the pause until the next tick."""
        now = time.monotonic()
        if self._first_step_at is None and self._meter and self._meter.recorder.steps > 1:
            self._born = self._first_step_at = now
        if self._role and not (self._broken or self._has_ended):
            self._role.tick(self._packet(now), now, now - (self._first_step_at or now))
            if self._role.must_exit:
                self._exit_hung()
        age_s = now - self._born
        is_calm = age_s < pace.YOUNG_S and self._role is not None and self._role.is_calm
        is_calm = self._profiler.calm.hear(is_calm, time.perf_counter())
        # A program may shorten its timeouts once training has begun.
        patience_s = pace.patience_s(self._patience_s, shortest_timeout_s())
        if is_calm and isinstance(self._role, Coordinator) and not self._role.needs_readings:
            return pace.calm_tick_s(age_s, patience_s, self._job.world_size)
        return pace.tick_s(age_s, patience_s)

    def _exit_hung(self) -> NoReturn:
        began = time.monotonic()
        try:
            if isinstance(self._role, Coordinator):
                heard_at = self._role.end_hung(began)
                self._close_sinks(began + pace.END_WAIT_S)
                time.sleep(left_until(heard_at))
        finally:
            exit_process()

    def _packet(self, now: float, last: bool = False, failed: bool = False) -> Packet:
        self._profiler.hear_workers(now)
        packet, startup, launch = self._packets.next(now, last), self._startup, None
        if isinstance(self._role, Coordinator) and self._meter and self._meter.resumption:
            self._role.publisher.note_lineage(self._meter.resumption.lineage)
        status = self._profiler.with_the_workers(packet.status, now)
        if not last and LOOKOUT.training is not None:
            LOOKOUT.training = status
        if status.step <= 1 and LOOKOUT.is_explaining:
            status = replace(status, limit_s=math.inf, timeout_s=0.0, stack=())
        if packet.readings and now < self._next_readings and not last:
            packet = replace(packet, readings=None)
        elif packet.readings:
            self._next_readings = now + pace.reading_pause_s(self._job.world_size)
        if startup and (startup.is_over or last):
            self._startup, launch = None, startup.launch(cut_short=steps_to_stop_after() is not None)
        return replace(
            packet, status=status, launch=launch, profile=self._profiler.profile(now, last, failed)
        )

    def _end(self, began: float, failed: bool) -> None:
        try:
            if self._role and not (self._broken or self._has_ended):
                self._has_ended = True
                if self._witness:
                    self._witness.note_ending(self._ending)
                last = self._packet(time.monotonic(), last=True, failed=failed)
                status = replace(last.status, finished=True, failed=failed, ending=self._ending)
                self._role.end(replace(last, status=status), began)
        finally:
            for sink in self._sinks:
                sink.close_soon()
            if self._witness:
                self._witness.close(began + pace.END_WAIT_S)

    def _break_down(self, error: BaseException) -> None:
        if self._meter:
            self._meter.recorder.abandon()
        self.faults.warn("stopped measuring", error)
        self._broken = True
        if self._role:
            self._role.close(time.monotonic() + 1, failed=False)


def _leave_in_child() -> None:
    """Removes the wrappers in a forked child, which inherits them along with the training thread's id."""
    while _running:
        if meter := _running.popitem()[1]._meter:
            meter.recorder.abandon()
            # The child must never free the meter: destroying a CUDA event there would abort it.
            _inherited.append(meter)
            meter.patches.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
