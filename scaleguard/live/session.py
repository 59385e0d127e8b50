"""One rank's part in one run: its meter on the training thread, and the worker that ticks beside it."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone

from msgspec.structs import replace

from ..background import Worker, between_jobs
from ..exchange.stores import choose_store
from ..measure.job import find_job
from ..measure.loop import Loop, Setting
from ..measure.meter import Meter
from ..measure.packets import Packets
from ..present.console import Console
from ..present.terminal import print_report
from ..present.update import Sink
from ..records.meta import RunMeta
from ..records.report import Report
from ..records.steps import CORE_COLUMNS
from ..records.wording import printable
from ..scaling.forecast import summary_line
from . import pace
from .channel import Channel
from .coordinator import Coordinator
from .faults import Faults
from .options import Options
from .outlets import SinkOutlet
from .reporter import Reporter

# As the process ends, a sink that is still blocked gets this long to close.
LAST_CLOSE_S = 0.5

# A process has one set of wrappers, so it runs one session at a time. The key is the process id.
_running: dict[int, "Session"] = {}
_inherited: list[Meter] = []  # by a forked child


class Session:
    def __init__(self, options: Options, token: str) -> None:
        self._job, self._options = find_job(), options
        self.faults = Faults(self._job.rank)
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._started = datetime.now(timezone.utc)
        self._name = f"{self._started:%Y%m%d-%H%M%S}-{self._started.microsecond // 1000:03d}{token}"
        self._meter: Meter | None = None
        self._worker: Worker | None = None
        self._role: Coordinator | Reporter | None = None
        self._sinks: list[SinkOutlet] = []
        self._finalizer: multiprocessing.util.Finalize[None] | None = None
        self._broken = self._stopped = False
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
        """Call `finish` afterwards, even if this raises."""
        job, options = self._job, self._options
        # A process that multiprocessing started runs its own finalizers, and no atexit handler.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)
        atexit.register(self._at_exit)
        for sink in sinks() if job.rank == 0 else ():
            self._sinks.append(SinkOutlet(sink, self.faults))
        self._worker = worker = Worker("watch", self._break_down)
        self._meter = meter = Meter(job, describe(), options.batch_size, self.faults.warn, worker.wake)
        watch(Loop(meter))
        meter.start()
        meter.patches.wrap(os, "fork", between_jobs)
        self._packets = Packets(meter, options.warmup_steps, options.hang_timeout, self.faults.warn)
        store = choose_store(options.store, options.output_dir) if job.world_size > 1 else None
        self._born = time.monotonic()
        worker.submit(lambda: self._take_role(store))
        worker.repeat(self._tick)

    def stop(self, failed: bool) -> None:
        """Remove every wrapper, and have the run ended. After an interrupt, a second call does what is
        left."""
        if self._stopped or not self.is_in_this_process:
            return
        self._ended_at = began = self._ended_at or time.monotonic()
        try:
            if self._meter:
                self._meter.stop(failed)
        finally:
            _running.pop(self._process, None)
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
            and publisher
            and publisher.report
            and publisher.run
        ):
            try:
                line = summary_line(publisher.run)
                print_report(Console(sys.stderr), publisher.report, [line] if line else [])
            except Exception as error:
                self.faults.warn("could not print its summary", error)

    def _wait(self, began: float) -> bool:
        """Returns whether every sink has been closed."""
        deadline = began + pace.END_WAIT_S
        if self._worker and not self._worker.close(deadline + 0.3):
            self.faults.warn("did not finish its report in time; a rule of your own may be blocking")
        for sink in self._sinks:
            sink.close_soon()
        closed = [sink.wait(deadline) for sink in self._sinks]
        return all(closed)

    def _at_exit(self) -> None:
        """Runs only where the run never ended, a Ctrl-C cut its end short, or a sink still blocks."""
        if self.is_in_this_process:
            self.finish(failed=True)
            if not self._wait(self._ended_at or 0.0):
                for sink in self._sinks:
                    sink.close_now(LAST_CLOSE_S)

    def _take_role(self, store: object) -> None:
        job, options = self._job, self._options
        channel = Channel(store, job.rank, self.faults) if job.world_size > 1 else None
        if channel and job.rank:
            self._role = Reporter(self._name, job, options, channel, self.faults)
            return
        meta = RunMeta(
            world_size=job.world_size,
            script=_script(),
            started=self._started.isoformat(timespec="seconds"),
            warmup_steps=options.warmup_steps,
            ignore=options.ignore,
            thresholds=dict(options.thresholds),
            columns=CORE_COLUMNS + self._packets.columns,
        )
        self._role = Coordinator(self._name, meta, options, channel, self._sinks, self.faults)

    def _tick(self) -> float:
        """Returns the pause until the next tick."""
        now = time.monotonic()
        if self._first_step_at is None and self._meter and self._meter.recorder.steps > 1:
            self._born = self._first_step_at = now
        if self._role and not self._broken:
            self._role.tick(self._packets.next(now), now, now - (self._first_step_at or now))
        return pace.tick_s(now - self._born, self._options.hang_timeout)

    def _end(self, began: float, failed: bool) -> None:
        try:
            if self._role and not self._broken:
                last = self._packets.next(time.monotonic(), last=True)
                self._role.end(
                    replace(last, status=replace(last.status, finished=True, failed=failed)), began
                )
        finally:
            for sink in self._sinks:
                sink.close_soon()

    def _break_down(self, error: BaseException) -> None:
        if self._meter:
            self._meter.recorder.thread = None
        self.faults.warn("stopped measuring", error)
        self._broken = True
        if self._role:
            self._role.close(time.monotonic() + 1, failed=False)


def _script() -> str:
    path = sys.argv[0] if sys.argv else ""
    folder, name = os.path.split(path)
    return printable(os.path.basename(folder) if name == "__main__.py" else name)


def _leave_in_child() -> None:
    """A forked child inherits the wrappers, and the training thread's identity with them."""
    while _running:
        if meter := _running.popitem()[1]._meter:
            meter.recorder.thread = None
            # The child must never free the meter: destroying a CUDA event there would abort it.
            _inherited.append(meter)
            meter.patches.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
